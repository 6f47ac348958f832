"""Reads a whole column of encoded values into Arrow, with no Python function called for each.

A reader gives what `types/values.py` would. On anything odd it raises, and the values are read one at a time.
"""

from binascii import a2b_base64
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.rows.arrow import arrow_type
from pipeline.types.postgres import PgType
from pipeline.types.temporal import Calendar
from pipeline.types.wire import DECIMAL, Wire

Reader = Callable[[list[Any]], pa.Array]

_UUID = pc.MatchSubstringOptions("^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = {10**3: "us", 10**6: "ms"}  # by their nanoseconds
_WHOLE = pa.decimal128(38, 0)
# The values that need no reading, by Postgres type.
_NATIVE = {
    "text": str,
    "json": str,
    "boolean": bool,
    "double precision": float,
    **dict.fromkeys(("smallint", "integer", "bigint"), int),
}


def readers(source: PgType, wire: Wire, calendar: Calendar, *, key: bool) -> dict[type, Reader]:
    """By the type that all values but NULL have."""
    own, unit = arrow_type(source), _UNITS.get(wire.nanoseconds or 0)
    if source.array or source.name == "timestamp_ns" or wire.kind == "float":
        return {}
    if source.name in _NATIVE:
        return {_NATIVE[source.name]: partial(pa.array, type=own)}
    within = partial(within_calendar, calendar=calendar, key=key)
    match source.family:
        case "uuid":
            return {str: lambda values: uuids(pa.array(values, own))}
        case "date":
            return {int: lambda values: within(pa.array(values, own))}
        case "timestamp":
            found: dict[type, Reader] = {str: lambda values: within(pa.array(values, pa.string()).cast(own))}
            if unit:
                found[int] = lambda values: within(cast(pa.array(values, pa.timestamp(unit, "UTC")), own))
            return found
        case "time" if unit:
            return {int: partial(_times_of_day, kind=pa.time64(unit) if unit == "us" else pa.time32(unit))}
        case "interval" if unit == "us":
            return {int: partial(pa.array, type=own)}
        case "numeric" if pa.types.is_decimal128(own) and source.scale >= 0:
            if wire.name == DECIMAL and wire.scale == own.scale:
                return {str: partial(_base64_decimals, kind=own), bytes: partial(_decimals, kind=own)}
            if wire.kind == "string" and own.precision > own.scale:
                return {str: partial(_printed_decimals, kind=own)}
    return {}


def cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Even a cast that changes nothing takes as long as reading a few hundred values."""
    return values if values.type == kind else values.cast(kind)


def uuids(texts: pa.Array) -> pa.Array:
    _require(not pc.match_substring_regex(texts, options=_UUID).false_count)
    return texts


def within_calendar(moments: pa.Array, calendar: Calendar, *, key: bool) -> pa.Array:
    """In a key, an end of the calendar may stand for an infinity."""
    days = moments.type == pa.date32()
    extremes = pc.min_max(moments).values()
    first, last = (
        _EPOCH + (timedelta(each.value) if days else timedelta(0, 0, each.value)) for each in extremes
    )
    _require(calendar.first <= first and last <= calendar.last)
    _require(not key or (first != calendar.first and last.date() != calendar.last.date()))
    return moments


def _times_of_day(values: list[Any], kind: pa.DataType) -> pa.Array:
    times = pa.array(values, kind)
    times.validate(full=True)  # that they lie within a day
    return cast(times, pa.time64("us")).cast(pa.string())


def _base64_decimals(values: list[Any], kind: pa.DataType) -> pa.Array:
    return _decimals([each and a2b_base64(each, strict_mode=True) for each in values], kind)


def _decimals(values: list[Any], kind: pa.DataType) -> pa.Array:
    _require(max(map(len, filter(None, values))) <= _WHOLE.byte_width)
    number = int.from_bytes  # an empty value stays as it is, and Arrow refuses it
    units = pa.array([each and number(each, signed=True) for each in values], pa.int64())
    decimals = units.cast(_WHOLE).view(kind)
    decimals.validate(full=True)  # that they have no more digits than the type
    return decimals


def _printed_decimals(values: list[Any], kind: pa.DataType) -> pa.Array:
    texts, fraction = pa.array(values, pa.string()), rf"(\.[0-9]{{1,{kind.scale}}})?" if kind.scale else ""
    fitting = pc.match_substring_regex(texts, rf"^-?[0-9]{{1,{kind.precision - kind.scale}}}{fraction}$")
    _require(not fitting.false_count)
    return texts.cast(kind)


def _require(ordinary: object) -> None:
    if not ordinary:
        raise ValueError("these must be read one at a time")
