"""Fills the columns that Postgres did not resend because they were large and unchanged.

The work is on indexes into one table of anonymized rows, so a stored pseudonym is copied, not hashed again.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.events.changes import NEW_KEY
from pipeline.rows.arrow import VERSION, tuples
from pipeline.rows.layout import Layout

# The _op of a looked-up row: a key's current row, or values on their way to it.
STORED, MOVED = "stored", "moved"

Sources = dict[str, int | None]  # {column: the row that has its value, or None if none is known}

_CELL_BYTES = 100  # what tracing takes for each value, as Python objects
COPIES = 4  # of a large value, on its way from ClickHouse and back


class TooMuch(Exception):
    """Filling these rows would take too much memory. Fill and store their `halves` in turn."""


class Filled(NamedTuple):
    rows: pa.Table  # `_unknown` now lists only what could not be known
    moved: pa.Table  # by new key, the values of rows whose key is changing


def fill(
    rows: pa.Table, layout: Layout, look_up: Callable[[pa.Table], pa.Table], most_bytes: float = math.inf
) -> Filled:
    """`look_up` is called at most once, with the keys whose stored rows may be needed.

    Unless the table has history, a change that a later one replaces may be left out.
    """
    announces = pc.equal(rows["_op"], NEW_KEY)
    moving = pc.any(announces).as_py()
    if rows["_unknown"].null_count == len(rows) and not moving:
        return Filled(rows, rows[:0])
    wanted = pc.is_valid(rows["_unknown"])
    if moving:
        wanted = pc.or_(wanted, pc.is_in(rows["_lsn"], rows["_lsn"].filter(announces)))
    keys = rows.filter(wanted).select(layout.key)
    # Tracing is slow, and needs only these keys' rows. A key's first column sets most others aside.
    traced = pc.is_in(rows[layout.key[0]], keys[0].combine_chunks())
    if pc.sum(traced).as_py() * rows.num_columns * _CELL_BYTES > most_bytes:
        raise TooMuch
    every = pa.concat_tables([look_up(keys), rows.filter(traced)]).combine_chunks()
    columns = [column.physical for column in layout.columns if column.physical not in layout.key]
    changes, moves = _trace(every, layout, columns)
    moved = _gathered(every, moves, columns, most_bytes)
    live = pa.repeat(pa.scalar(0, pa.uint8()), len(moved))
    moved = moved.set_column(moved.column_names.index("_deleted"), "_deleted", live)
    filled = _gathered(every, changes, columns, most_bytes)
    return Filled(pa.concat_tables([filled, rows.filter(pc.invert(traced))]), moved)


def halves(rows: pa.Table, key: tuple[str, ...]) -> list[pa.Table]:
    """In an order in which they can be stored, as two batches would be. One, if they must stay together."""
    # A look-up reads far less for a range of keys, but a key change ties two keys to each other.
    order = VERSION if pc.any(pc.equal(rows["_op"], NEW_KEY)).as_py() else (*key, *VERSION)
    rows = rows.sort_by([(name, "ascending") for name in order])
    for middle in range(max(len(rows) // 2, 1), len(rows)):
        earlier, later = tuples(rows.slice(middle - 1, 2), order)
        if earlier != later:  # a delete and the announcement of its new key are equal
            return [rows[:middle], rows[middle:]]
    return [rows]


def _trace(
    every: pa.Table, layout: Layout, columns: list[str]
) -> tuple[dict[int, Sources], dict[int, Sources]]:
    """Walks all rows in version order, and says for each change and each move where its values are."""
    keys, versions = tuples(every, layout.key), tuples(every, VERSION)
    ops, unknown, deleted = (every[name].to_pylist() for name in ("_op", "_unknown", "_deleted"))
    places: list[Any] = tuples(every, ("_epoch", "_lsn"))
    records = tuples(every, ("_partition", "_offset"))
    current: dict[object, tuple[Sources, object]] = {}  # {key: its values and their place}
    leaving: dict[object, Sources] = {}  # {record of a delete: the values that it removed}
    arriving: dict[object, Sources] = {
        (keys[row], places[row]): dict.fromkeys(columns, row) for row, op in enumerate(ops) if op == MOVED
    }
    changes: dict[int, Sources] = {}
    moves: dict[int, Sources] = {}
    # The sort is stable, so a stored row comes before the change that wrote it, when that is read again.
    for row in sorted(range(len(every)), key=versions.__getitem__):
        key, op = keys[row], ops[row]
        own: Sources = dict.fromkeys(columns, row)
        if op == NEW_KEY:
            # When the delete is read again the old row is gone, so what was saved the first time stands.
            if (values := leaving.get(records[row])) and (key, places[row]) not in arriving:
                arriving[key, places[row]] = moves[row] = values
        elif op == MOVED:
            continue
        elif deleted[row]:
            leaving[records[row]] = current.pop(key, ({}, None))[0]
        else:
            earlier, place = current.get(key, ({}, None))
            if op == "c" and place != places[row]:  # a new row, unless this is a repeat
                epoch, lsn = places[row]
                # Where offsets stand in for the lsn, the delete and its tombstone come just before.
                near = range(3 if layout.offset_ordered else 1)
                earlier = next(filter(None, (arriving.get((key, (epoch, lsn - back))) for back in near)), {})
            own |= {column: earlier.get(column) for column in unknown[row] or ()}
            current[key] = own, places[row]
        if op not in (STORED, NEW_KEY):
            changes[row] = own
    if not layout.history:
        changes = {row: changes[row] for row in {keys[row]: row for row in changes}.values()}
    return changes, moves


def _taken(values: pa.ChunkedArray, rows: list[int | None], most_bytes: float) -> pa.ChunkedArray:
    """One large value may be wanted by thousands of changes."""
    repeated = {row: count for row, count in Counter(rows).items() if count > 1 and row is not None}
    if repeated and values.take(list(repeated)).nbytes * max(repeated.values()) * COPIES > most_bytes:
        raise TooMuch
    return values.take(pa.array(rows, pa.int64()))


def _gathered(
    every: pa.Table, sources: dict[int, Sources], columns: list[str], most_bytes: float
) -> pa.Table:
    rows = every.drop_columns(columns).take(pa.array(sources, pa.int64()))
    arrays = {
        column: _taken(every[column], [found[column] for found in sources.values()], most_bytes)
        for column in columns
    }
    unknown = [[column for column in columns if found[column] is None] or None for found in sources.values()]
    arrays["_unknown"] = pa.array(unknown, every["_unknown"].type)
    return pa.table(
        [arrays[name] if name in arrays else rows[name] for name in every.column_names], schema=every.schema
    )
