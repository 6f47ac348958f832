"""Compares a view with Postgres's own `to_jsonb` of the source table, using none of the product's code."""

import json
import re
import struct
from datetime import UTC, datetime, timedelta
from decimal import Decimal

_INTERVAL = re.compile(
    r"(?:([-+]?\d+) years? ?)?(?:([-+]?\d+) mons? ?)?(?:([-+]?\d+) days? ?)?(?:([-+]?)(\d+):(\d+):([\d.]+))?"
)
_FLOATS = {"nan": "NaN", "-nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def differences(site, table, source_rows, types, key=("id",)):
    """{(key, column)} where they differ; the column is "missing" or "extra" for a whole row.

    `types` is {column: Postgres type}. Numbers in `source_rows` must be int or Decimal.
    """

    def keyed(rows, plain):
        found = {}
        for row in rows:
            values = {name: _value(row.get(name), kind.lower(), plain) for name, kind in types.items()}
            identity = tuple(values[name] for name in key)
            assert identity not in found
            found[identity[0] if len(key) == 1 else identity] = values
        return found

    stored = site.sql(f"SELECT * FROM $db.`{table}`")
    assert all(row.keys() == types.keys() for row in stored)
    wanted, found = keyed(source_rows, _from_postgres), keyed(stored, _from_clickhouse)
    return (
        {(row, "missing") for row in wanted.keys() - found.keys()}
        | {(row, "extra") for row in found.keys() - wanted.keys()}
        | {
            (row, name)
            for row in wanted.keys() & found.keys()
            for name in types
            if wanted[row][name] != found[row][name]
        }
    )


def _value(value, kind, plain):
    if kind.endswith("[]"):
        return [_value(item, kind[:-2], plain) for item in value or []]
    if value is None or (type(value) is list and not kind.startswith("json")):
        return value
    name = re.sub(r"\(.*\)", "", kind)
    value = plain(value, name, kind)
    if name in ("real", "double precision", "numeric") and value in ("NaN", "Infinity", "-Infinity"):
        return value
    if name == "real":
        return struct.pack("f", float(value))
    if name == "double precision":
        return float(value)
    return Decimal(value) if name in ("numeric", "money") else value


def _from_postgres(value, name, kind):
    match name:
        case "money":
            return re.sub("[$,]", "", value)
        case "bytea":
            return bytes.fromhex(value[2:])
        case "bit" if kind in ("bit", "bit(1)"):
            return value == "1"
        case "date":
            return _moment(value)[:10]
        case "timestamp" | "timestamptz":
            return _moment(value)
        case "time" | "timetz":
            return "24:00:00.000000" if value == "24:00:00" else _moment(f"2000-01-02T{value}")[11:]
        case "interval":
            years, months, days, sign, hours, minutes, seconds = _INTERVAL.fullmatch(value).groups("0")
            clock = (int(hours) * 3600 + int(minutes) * 60 + Decimal(seconds)) * (-1 if sign == "-" else 1)
            return int(
                (((int(years) * 12 + int(months)) * Decimal("30.4375") + int(days)) * 86400 + clock) * 10**6
            )
    return value


def _from_clickhouse(value, name, kind):
    match name:
        case "bytea":
            return value.encode(errors="surrogateescape")
        case "json" | "jsonb" | "hstore":
            return json.loads(value, parse_float=Decimal)
        case "real" | "double precision":
            return _FLOATS.get(value, value)
    return value


def _moment(text):
    """In UTC, with the documented rule for dates beyond the years 1 to 9999."""
    if text == "-infinity" or text.endswith("BC"):
        return "0001-01-01 00:00:00.000000"
    if text == "infinity" or re.match(r"\d{5}", text):
        return "9999-12-31 23:59:59.999999"
    moment = datetime.fromisoformat(text)
    offset = moment.utcoffset() or timedelta()
    return (moment.replace(tzinfo=UTC) - offset).isoformat(" ", "microseconds").removesuffix("+00:00")
