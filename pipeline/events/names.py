"""Finds the configured columns among an event's fields."""

import re
from collections.abc import Collection

from pipeline.config.tables import TableSettings
from pipeline.events.envelope import Schema


def match_columns(
    table: TableSettings, fields: Collection[str], schema: Schema | None = None
) -> dict[str, str]:
    """{configured column: its field}: by name, else by `was`, else by an Avro alias, else by a loose spelling."""
    found = {name: name for name in table.columns if name in fields}
    aliases = schema.aliases if schema else {}
    for spelled in (str, _loosely):
        free: dict[str, list[str]] = {}
        for field in set(fields) - set(found.values()):
            for spelling in {spelled(name) for name in (field, *aliases.get(field, ()))}:
                free.setdefault(spelling, []).append(field)
        for name, column in table.columns.items():
            for spelling in (name, *column.was):
                fitting = free.get(spelled(spelling), ())
                if name not in found and len(fitting) == 1 and fitting[0] not in found.values():
                    found[name] = fitting[0]
    return found


def _loosely(name: str) -> str:
    """Oracle sends names in upper case, and field.name.adjustment.mode=avro replaces what Avro forbids."""
    return re.sub(r"[^a-z0-9_]", "_", name.lower()) if re.search("[a-zA-Z]", name) else name
