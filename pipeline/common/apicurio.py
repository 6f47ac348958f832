"""Apicurio Registry has an API of its own beside Confluent's."""

import re

_CONFLUENTS = re.compile(r"/apis/ccompat/v\d+$")


def apicurio_url(url: str) -> str | None:
    """Its own API's address, given that of Confluent's. None for another registry."""
    own, found = _CONFLUENTS.subn("/apis/registry/v2", url)
    return own if found else None
