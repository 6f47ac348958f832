"""The types of a MySQL or Oracle table, where its events' own encoding would mislead."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pipeline.errors import BadUsage
from pipeline.types.wire import Wire, is_unsigned

Declared = dict[str, dict[str, Any]]  # Debezium's description of each column, by its name
MYSQL = ("mysql", "mariadb")

_NANOSECONDS = re.compile(r"\.\d{7}")
_CHECK = "With connect.url and connect.name set, `brew-cdc check` names the settings that help."


def declared_columns(changes: Iterable[Any], source: Mapping[str, Any]) -> Declared:
    """From the events of the connector's schema change topic, oldest first. Empty if they lack the table."""
    wanted = f'"{source.get("db")}"."{source.get("table")}"'
    declared: Declared = {}
    for event in changes:
        for change in _objects(event, "tableChanges"):
            if change.get("id") == wanted:
                declared = {
                    str(column.get("name")): column for column in _objects(change.get("table"), "columns")
                }
    return declared


def mysql_types(
    topic: str, drafted: dict[str, str], wires: Mapping[str, Wire], declared: Declared
) -> dict[str, str]:
    """Corrects the types that were `drafted`. A BIGINT and a BIGINT UNSIGNED arrive alike, so one must be told."""
    types, doubtful = dict(drafted), []
    for name, spelled in drafted.items():
        wire = wires.get(name)
        source_type = str(declared.get(name, {}).get("typeName") or (wire.source_type if wire else ""))
        if is_unsigned(source_type):
            types[name] = "bigint unsigned"
        elif source_type == "TIME" or spelled in ("time", "time(3)"):  # it runs from -838 to 838 hours
            types[name] = "interval"
        elif not source_type and spelled == "bigint":
            doubtful.append(name)
    if doubtful:
        raise BadUsage(
            f"{topic} cannot be drafted: its events do not say whether {', '.join(doubtful)} is BIGINT UNSIGNED, "
            "whose large values arrive as negative ones, and the connector's schema change topic does not "
            "either. Set the connector's column.propagate.source.type to .* with schemas on, and wait for an event."
        )
    return types


def with_nanoseconds(drafted: dict[str, str], values: Callable[[str], list[Any]]) -> dict[str, str]:
    """No schema tells how many digits a timestamp with a time zone has, so its values must."""
    finer = (
        name
        for name, spelled in drafted.items()
        if spelled == "timestamptz" and any(_NANOSECONDS.search(str(value)) for value in values(name))
    )
    spelled = {name: "timestamp(9)" if kind == "timestamp_ns" else kind for name, kind in drafted.items()}
    return spelled | dict.fromkeys(finer, "timestamp(9) with time zone")


def notes(connector: str, types: dict[str, str], declared: Declared) -> Iterator[str]:
    """What the connector may garble, by column."""

    def having(test: Callable[[str], object]) -> str:
        return ", ".join(filter(test, types))

    def kind(name: str) -> str:
        return str(declared.get(name, {}).get("typeName"))

    if connector in MYSQL:
        if dates := having(
            lambda name: _is_date(types[name]) or kind(name) in ("DATE", "DATETIME", "TIMESTAMP")
        ):
            yield (
                f"The connector can send another date for a zero date, or for one before 1583, in {dates}. {_CHECK}"
            )
        if years := having(lambda name: kind(name) == "YEAR"):
            yield f"The connector sends the year 0000 in {years} as 1900 or 2000."
        if enums := having(
            lambda name: "," in "".join(map(str, declared.get(name, {}).get("enumValues") or ()))
        ):
            yield f"In a change, but not in a snapshot, the connector puts a backslash before each comma of {enums}."
    if connector == "oracle" and (finer := having(lambda name: types[name] == "timestamp(9)")):
        yield f"At its defaults the connector sends NULL for a year before 1677 or after 2262 in {finer}. {_CHECK}"


def _is_date(spelled: str) -> bool:
    return spelled.startswith(("date", "timestamp"))


def _objects(parent: Any, name: str) -> list[dict[str, Any]]:
    found = parent.get(name) if isinstance(parent, dict) else None
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []
