"""What the service and its client agree on, beside the messages of a store."""

import ipaddress
from typing import Literal

from .store import Message

TOKEN_VARIABLE = "KILN_STUDIES_TOKEN"


class Problem(Message):
    kind: Literal["invalid", "unknown_study", "unreachable", "refused"]
    message: str


def check_token(token: str) -> None:
    if not (token.isascii() and token.isprintable() and " " not in token):
        raise ValueError("A token is made of ASCII letters, digits and punctuation, with no spaces.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
