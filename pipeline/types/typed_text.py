"""Reads a value that a person typed, as the worker would read it from an event."""

from typing import Any

from pipeline.types.postgres import PgType
from pipeline.types.temporal import Calendar
from pipeline.types.values import reader
from pipeline.types.wire import Modes, Wire

_BOOLEANS = {"t": True, "true": True, "f": False, "false": False}
_EXAMPLES = {
    "integer": "42",
    "numeric": "19.90",
    "date": "2026-01-31",
    "timestamp": "2026-01-31 12:00:00+00",
    "time": "12:00:00",
    "boolean": "true",
    "bytea": "\\xdeadbeef",
    "uuid": "6f1c2a9e-3b4d-4e5f-8a7b-0c1d2e3f4a5b",
}


def read_text(text: str, target: PgType) -> Any:
    """Text is taken as it is; other types as psql prints them. The ValueError's message quotes no value."""
    family = target.family
    if family in ("text", "json", "bit"):
        return text
    try:
        plain = text.strip()
        parsers = {"integer": int, "float": float, "boolean": lambda word: _BOOLEANS[word.lower()]}
        given = parsers[family](plain) if family in parsers else plain.removeprefix("\\x")  # type: ignore[operator]
        return reader(Wire("string"), target.element, Modes(binary="hex"), Calendar())(given)
    except Exception:
        example = f", such as {_EXAMPLES[family]}" if family in _EXAMPLES else ""
        raise ValueError(f"not a value of the type {target.element}{example}") from None
