"""${VAR} and ${VAR:-default} in the config's strings."""

import os
import re
from typing import Any

from pipeline.errors import BadUsage

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")


def expanded(value: Any, setting: str) -> Any:
    """`$${` stands for a literal `${`."""

    def lookup(found: re.Match[str]) -> str:
        escaped, name, default = found.groups()
        if escaped:
            return found[0][1:]
        text = os.environ.get(name) or default
        if text is None and name not in os.environ:
            raise BadUsage(
                f"{setting}: the environment variable {name} is not set. Export it, then try again."
            )
        return text or ""

    if isinstance(value, dict):
        return {name: expanded(item, f"{setting}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [expanded(item, setting) for item in value]
    return _VARIABLE.sub(lookup, value) if isinstance(value, str) else value
