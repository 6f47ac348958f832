"""Stores versioned rows behind a fence. The worker, `rebuild`, `dlq retry` and `verify --repair` all end here."""

import math
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.clickhouse import ledger, overtaking, shared_keys, tables
from pipeline.clickhouse.erasure import learning
from pipeline.clickhouse.failures import LongAnswer
from pipeline.clickhouse.late_values import LateValues
from pipeline.clickhouse.target import Target
from pipeline.events.changes import NEW_KEY
from pipeline.rows import toast
from pipeline.rows.arrow import tuples
from pipeline.rows.collapse import collapse
from pipeline.rows.links import without_whole_moves
from pipeline.rows.origins import Key
from pipeline.rows.result import VersionedRows
from pipeline.rows.transform import count_ops

_FILLING_BYTES = 32 * 2**20


class Written(NamedTuple):
    ops: dict[str, int]
    unknown_values: int


def store(
    target: Target, batch: Collection[VersionedRows], fence: str, cuts: int = 1, *, history: bool = True
) -> Written:
    """Every step can be done twice. Whatever decides a row's values is stored before the row.

    For a server that is short of memory, each statement becomes `cuts` smaller ones. Rows that are no changes
    of the source stay out of the `history`. Raises Stale, before any row is written, unless `fence` holds.
    """

    def insert(rows: pa.Table, suffix: str = "") -> None:
        for cut in _cut(rows, cuts):
            target.insert(cut, fence, suffix)

    server, layout = target.server, target.layout
    learning.before_storing(target, batch)
    truncations = [
        {
            "physical": layout.physical,
            "epoch": change.epoch,
            "lsn": change.lsn or change.offset,
            "changed_at": ledger.moment(change.microseconds),
        }
        for each in batch
        for change in each.truncates
    ]
    server.insert("truncations", truncations)
    parts = [rows for each in batch for rows in each.rows]
    ops = {"t": len(truncations)} if truncations else {}
    unknown = 0
    if any(map(len, parts)):
        read = pa.concat_tables(parts)
        unsettled: set[Key] = set()
        shared_keys.watch(target, batch, fence)
        for late in filter(None, (_late(target, read), overtaking.overtaken(target, read))):
            insert(toast.late_entries(late, layout), tables.MOVED)
            unsettled.update(tuples(late, layout.key))
        rest, links = without_whole_moves(read, layout)
        if len(links):
            insert(links, tables.MOVED)
        for changes, moved, keys in _filled(target, rest, cuts, _FILLING_BYTES):
            if len(moved):
                insert(moved, tables.MOVED)
            if history and layout.history:
                insert(changes, tables.HISTORY)
            insert(collapse(changes, layout.key))
            unsettled |= keys
        if unsettled:
            since = (
                pc.min(read["_epoch"]).as_py(),
                pc.min(pc.min_element_wise(read["_position"], read["_lsn"])).as_py(),
                0,
            )
            unknown = LateValues(target, insert, since, _FILLING_BYTES / cuts).settle(unsettled)
        overtaking.audit(target, read)
        ops |= {op: count for op, count in count_ops(read).items() if op != NEW_KEY}
    else:
        server.query(f"SELECT throwIf(NOT ({fence}))")
    learning.after_storing(target, batch)
    return Written(ops, unknown)


def _late(target: Target, rows: pa.Table) -> pa.Table | None:
    """The rows of dead letters. Later changes of their keys may have been filled with older values."""
    if not (letters := target.dead_offsets):
        return None
    rows = rows.filter(pc.is_in(rows["_offset"], letters["_offset"]))
    letters = letters.filter(pc.is_in(letters["_offset"], rows["_offset"]))
    dead = set(tuples(letters, letters.column_names))
    return rows.filter(pa.array([each in dead for each in tuples(rows, letters.column_names)], pa.bool_()))


def _filled(target: Target, rows: pa.Table, cuts: int, most_bytes: float) -> Iterator[toast.Filled]:
    """A small batch may stand for gigabytes of unchanged values. Store each part before taking the next."""
    row_bytes = 0.0  # of the last answer. It spares the look-ups that would be refused as too long.

    def look_up(keys: pa.Table, limit: float) -> pa.Table:
        nonlocal row_bytes
        found = pa.concat_tables(target.look_up(cut, limit / toast.COPIES / cuts) for cut in _cut(keys, cuts))
        row_bytes = found.get_total_buffer_size() / len(part)
        return found

    parts = [(rows, most_bytes)]
    while parts:
        part, limit = parts.pop()
        if part is not rows:  # else Arrow keeps the large buffers of many parts
            pa.default_memory_pool().release_unused()
        try:
            if len(part) * row_bytes * toast.COPIES <= limit:
                row_bytes = 0
                yield toast.fill(part, target.layout, partial(look_up, limit=limit), limit)
                continue
        except (toast.TooMuch, LongAnswer):
            if limit == math.inf:  # the limit is the server's own
                raise
        halves = toast.halves(part, target.layout.key)
        parts += [(half, limit if len(halves) > 1 else math.inf) for half in reversed(halves)]


def _cut(rows: pa.Table, cuts: int) -> list[pa.Table]:
    length = len(rows) // cuts + 1
    return [rows.slice(start, length) for start in range(0, len(rows) or 1, length)]
