"""Keyed hashes. Users store pseudonyms and compute them elsewhere, so they never change."""

import hashlib
from collections.abc import Callable

Pseudonymizer = Callable[[str], str]

_BLOCK = 64


def pseudonymizer(secret: str) -> Pseudonymizer:
    """The first 32 hex digits of HMAC-SHA-256. Hashing the two pads once makes it twice as fast as `hmac`."""
    key = secret.encode()
    key = (hashlib.sha256(key).digest() if len(key) > _BLOCK else key).ljust(_BLOCK, b"\0")
    new_inner = hashlib.sha256(bytes(byte ^ 0x36 for byte in key)).copy
    new_outer = hashlib.sha256(bytes(byte ^ 0x5C for byte in key)).copy

    def pseudonym(text: str) -> str:
        inner = new_inner()
        inner.update(text.encode())
        outer = new_outer()
        outer.update(inner.digest())
        return outer.hexdigest()[:32]

    return pseudonym


def fingerprint(pseudonym: Pseudonymizer) -> str:
    """Tells one secret from another, and nothing more. No Postgres text holds a NUL, so it is no pseudonym."""
    return pseudonym("\0fingerprint")[:12]
