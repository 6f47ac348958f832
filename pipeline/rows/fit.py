"""Finds the rows that a view could not show under its declared types, a column at a time.

clickhouse/design.py has the same test in SQL, for rows that are stored already.
"""

import json
import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import Unusable
from pipeline.events.partition import Partition
from pipeline.rows.layout import Layout
from pipeline.types.declared import Declared, own_type, parse_declared

REASONS = ("does_not_fit", "null_value")

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# Only the one spelling that ClickHouse prints.
_SPELLINGS = {"UUID": "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", "IPv4": rf"^{_OCTET}(\.{_OCTET}){{3}}$"}
_WIDEST = Declared("Decimal", 76)
_MAX_JSON_DEPTH = 200


class Misfit(Unusable):
    """The value could be stored, but not shown as the config declares it."""


def note_misfits(
    layout: Layout,
    arrays: Mapping[str, pa.Array],
    unknown: Mapping[int, list[str]],
    failures: dict[int, Unusable],
) -> None:
    """Adds to `failures`. `arrays` has the columns that the events hold, and `unknown` their unchanged large values."""
    design = layout.design
    for column in layout.columns if design.types or design.not_null else ():
        values, name = arrays.get(column.physical), column.physical
        if values is None:
            continue
        if values.null_count and name in design.not_null:
            for index in pc.indices_nonzero(values.is_null()).to_pylist():
                if name not in unknown.get(index, ()):
                    failures.setdefault(index, Misfit("null_value", column.name))
        if name in design.types:
            own = own_type(column.output_type, key=name in layout.key)
            for index in misfits(values, own, parse_declared(design.types[name])):
                failures.setdefault(index, Misfit("does_not_fit", column.name))


def was_replaced(layout: Layout, partition: Partition, offset: int, failure: Unusable) -> bool:
    """The event was stored before the types were declared, and all stored rows fit them. So it holds an old value."""
    return isinstance(failure, Misfit) and offset < layout.fitted_to.get(partition.in_catalog, 0)


def misfits(values: pa.Array, own: Declared, declared: Declared) -> list[int]:
    """The indexes of the values that `declared` cannot hold exactly."""
    if declared.holds(own):
        return []
    flat = pc.list_flatten(values) if declared.array else values
    found = pc.indices_nonzero(pc.invert(_fitting(flat, own, declared)))
    indexes: list[int] = (pc.list_parent_indices(values).take(found) if declared.array else found).to_pylist()
    return indexes


def _fitting(values: pa.Array, own: Declared, declared: Declared) -> pa.Array:
    match declared.kind:
        case "Decimal" if own.kind == "String":
            return pc.match_substring_regex(values, declared.pattern)
        case "Int" if own.kind == "String":
            whole = pc.match_substring_regex(values, _WIDEST.pattern)
            digits = pc.replace_substring_regex(pc.if_else(whole, values, "0"), r"\.0*$", "")
            return pc.and_(whole, _numbers_fitting(digits.cast(pa.decimal256(76)), _WIDEST, declared))
        case "Decimal" | "Int":
            return _numbers_fitting(values, own, declared)
        case "FixedString":
            return pc.equal(pc.binary_length(values), declared.size)
        case "Enum":
            return pc.is_in(values, pa.array([*dict(declared.members), None], pa.string()))
        case "JSON":
            return pa.array(
                [text is None or _is_json_object(text) for text in values.to_pylist()], pa.bool_()
            )
        case "Date":
            return _between(values.cast(pa.int32()), 0, 2**16 - 1)
        case "DateTime" | "DateTime64":
            moments, unit = values.cast(pa.int64()), 10 ** (6 - declared.scale)
            exact = pc.equal(pc.multiply(pc.divide(moments, unit), unit), moments)
            return (
                exact
                if declared.kind == "DateTime64"
                else pc.and_(exact, _between(moments, 0, 2**32 * unit - 1))
            )
    return pc.match_substring_regex(values, _SPELLINGS[declared.kind])


def _is_json_object(text: str) -> bool:
    """Whether ClickHouse's JSON takes it: an object with each key and path once, whose numbers a double can hold."""
    try:
        document = json.loads(text, object_pairs_hook=tuple)
        _check_paths(document, 0)
    except (ValueError, OverflowError, RecursionError):
        return False
    return type(document) is tuple


def _check_paths(value: Any, depth: int) -> None:
    paths = list(_paths(value, (), depth))
    if len(set(paths)) < len(paths):
        raise ValueError


def _paths(value: Any, path: tuple[str, ...], depth: int) -> Iterator[tuple[str, ...]]:
    """Yields the path of each leaf, and raises for a bad one. An object is a tuple of pairs. A dot in a key nests."""
    if depth > _MAX_JSON_DEPTH or (type(value) in (int, float) and not math.isfinite(value)):
        raise ValueError
    if type(value) is tuple:
        if len(dict(value)) < len(value):
            raise ValueError
        for key, inner in value:
            key.encode()  # which refuses half of a surrogate pair
            yield from _paths(inner, (*path, *filter(None, key.split("."))), depth + 1)
        return
    if type(value) is str:
        value.encode()
    for element in value if type(value) is list else ():
        _check_paths(element, depth + 1)
    yield path


def _numbers_fitting(values: pa.Array, own: Declared, declared: Declared) -> pa.Array:
    # Bounds that the stored type can hold, in units of its last digit.
    low, high = (abs(bound) * 10**own.scale // 10**declared.scale for bound in declared.bounds)
    low, high = max(-low, own.bounds[0]), min(high, own.bounds[1])
    if own.kind == "Int":
        return _between(values, low, high)
    within = _between(values, Decimal(f"{low}e-{own.scale}"), Decimal(f"{high}e-{own.scale}"))
    if declared.scale >= own.scale:
        return within
    cut = values.cast(pa.decimal256(76, declared.scale), safe=False).cast(values.type, safe=False)
    return pc.and_(within, pc.equal(cut, values))


def _between(values: pa.Array, low: int | Decimal, high: int | Decimal) -> pa.Array:
    lowest, highest = (pa.scalar(bound, values.type) for bound in (low, high))
    return pc.and_(pc.greater_equal(values, lowest), pc.less_equal(values, highest))
