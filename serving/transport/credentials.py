"""The certificates by which the members of a cluster know each other. No private key leaves its machine."""

import hashlib
import ssl
import tempfile
from datetime import datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_PEM = serialization.Encoding.PEM
_AUTHORITY, _MEMBER = (x509.Name.from_rfc4514_string(f"CN=torchkiln {each}") for each in ("cluster", "member"))
_ALWAYS = datetime(2000, 1, 1), datetime(9999, 12, 31)  # A cluster's clocks may differ, and it may run for years.


class KeyPair(NamedTuple):
    private: bytes
    public: bytes

    @classmethod
    def generate(cls) -> "KeyPair":
        key = Ed25519PrivateKey.generate()
        private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return cls(private, key.public_key().public_bytes_raw())


class Credentials(NamedTuple):
    private_key: bytes
    certificate: bytes
    authority: bytes

    def context(self, is_server: bool) -> ssl.SSLContext:
        """Each side must show a certificate of this cluster's authority. Which member it is makes no difference."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.authority.decode())
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # Python reads a key only from a file.
            file.write(self.private_key + self.certificate)
            context.load_cert_chain(file.name)
        return context


class Authority:
    """Its key follows from the cluster's secret, so each master and each router that joins arrives at the same one."""

    def __init__(self, secret: str) -> None:
        # Whoever connects sees a certificate, and could test guesses against it. scrypt makes each guess slow.
        seed = hashlib.scrypt(secret.encode(), salt=b"torchkiln cluster", n=1 << 14, r=8, p=1, dklen=32)
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.certificate = self._sign(_AUTHORITY, self._key.public_key())

    def issue(self, public_key: bytes) -> bytes:
        return self._sign(_MEMBER, Ed25519PublicKey.from_public_bytes(public_key))

    def new_credentials(self) -> Credentials:
        pair = KeyPair.generate()
        return Credentials(pair.private, self.issue(pair.public), self.certificate)

    def _sign(self, subject: x509.Name, key: Ed25519PublicKey) -> bytes:
        builder = x509.CertificateBuilder(_AUTHORITY, subject, key, x509.random_serial_number(), *_ALWAYS)
        builder = builder.add_extension(x509.BasicConstraints(subject == _AUTHORITY, None), critical=True)
        return builder.sign(self._key, None).public_bytes(_PEM)
