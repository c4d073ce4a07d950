"""The service's certificate follows from its token, so a worker that has the token knows the true service by it."""

import functools
import hashlib
import os
import ssl
import tempfile
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_MIN_TOKEN_LENGTH = 16
_PEM = serialization.Encoding.PEM
_ISSUER, _SERVICE = (x509.Name.from_rfc4514_string(f"CN=torchkiln {each}") for each in ("token", "studies"))
_ALWAYS = datetime(2000, 1, 1), datetime(9999, 12, 31)


def service_context(token: str) -> ssl.SSLContext:
    if len(token) < _MIN_TOKEN_LENGTH:
        raise ValueError(
            f"Beyond loopback the token needs at least {_MIN_TOKEN_LENGTH} characters, and should be random: "
            "anyone who reaches the port can test guesses against its certificate."
        )
    key, context = ec.generate_private_key(ec.SECP256R1()), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    with tempfile.NamedTemporaryFile(delete=False) as file:  # Python reads a key only from a file.
        file.write(private + _certificate(token, _SERVICE, key))
    try:
        context.load_cert_chain(file.name)
    finally:
        os.unlink(file.name)
    return context


def worker_context(token: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # Under whichever name it is reached, it has shown that it knows the token.
    context.load_verify_locations(cadata=_certificate(token, _ISSUER, _issuer_key(token)).decode())
    return context


@functools.lru_cache(1)
def _issuer_key(token: str) -> ec.EllipticCurvePrivateKey:
    """P-256, which browsers take. Anyone may test guesses against a certificate, so scrypt makes each one slow."""
    seed = hashlib.scrypt(token.encode(), salt=b"torchkiln studies", n=1 << 14, r=8, p=1, dklen=31)
    return ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())


def _certificate(token: str, subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> bytes:
    builder = x509.CertificateBuilder(_ISSUER, subject, key.public_key(), x509.random_serial_number(), *_ALWAYS)
    builder = builder.add_extension(x509.BasicConstraints(subject == _ISSUER, None), critical=True)
    return builder.sign(_issuer_key(token), hashes.SHA256()).public_bytes(_PEM)
