"""Writes transformed records to ClickHouse, in the order that makes any crash harmless."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.clickhouse import ledger, suppressed, tables
from pipeline.clickhouse.target import Target
from pipeline.events.partition import Partition
from pipeline.rows import toast
from pipeline.rows.arrow import tuples
from pipeline.rows.collapse import collapse
from pipeline.rows.result import Result
from pipeline.rows.transform import count_ops


class Written(NamedTuple):
    ops: dict[str, int]
    unknown_values: int


def write(target: Target, results: dict[Partition, Result], fence: str, cuts: int = 1) -> Written:
    """Every step can be done twice. Whatever decides a row's version or values is stored before the row.

    For a server that is short of memory, each statement becomes `cuts` smaller ones.
    """

    def look_up(keys: pa.Table) -> pa.Table:
        return pa.concat_tables(map(target.look_up, _cut(keys, cuts)))

    def insert(rows: pa.Table, suffix: str = "") -> None:
        for cut in _cut(rows, cuts):
            target.insert(cut, fence, suffix)

    server, layout = target.server, target.layout
    marks = [(partition, mark) for partition, result in results.items() for mark in result.order.new_marks]
    ledger.add_marks(server, layout.table, marks)
    truncations = [
        {
            "physical": layout.physical,
            "epoch": change.epoch,
            "lsn": change.lsn or change.offset,
            "changed_at": ledger.moment(change.microseconds),
        }
        for result in results.values()
        for change in result.truncates
    ]
    server.insert("truncations", truncations)
    parts = [rows for result in results.values() for rows in result.rows]
    if forgotten := {key for result in results.values() for key in result.forgotten_keys}:
        parts = [_without(rows, layout.key, forgotten) for rows in parts]
    ops = {"t": len(truncations)} if truncations else {}
    unknown = 0
    if any(map(len, parts)):
        changes, moved = toast.fill(pa.concat_tables(parts), layout, look_up)
        if len(moved):
            insert(moved, tables.MOVED)
        if layout.history:
            insert(changes, tables.HISTORY)
        rows = collapse(changes, layout.key)
        insert(rows)
        ops |= count_ops(changes)
        unknown = len(pc.list_flatten(rows["_unknown"]))
    else:
        server.query(f"SELECT throwIf(NOT ({fence}))")
    suppressed.add(server, (entry for result in results.values() for entry in result.newly_forgotten))
    return Written(ops, unknown)


def _without(rows: pa.Table, key: tuple[str, ...], forgotten: set[tuple[object, ...]]) -> pa.Table:
    """These keys' tags hold from the next batch on. A later change in this one need not name the person."""
    others = pa.array([each not in forgotten for each in tuples(rows, key)], pa.bool_())
    return rows.filter(pc.or_(others, rows["_deleted"].cast(pa.bool_())))


def _cut(rows: pa.Table, cuts: int) -> list[pa.Table]:
    length = len(rows) // cuts + 1
    return [rows.slice(start, length) for start in range(0, len(rows) or 1, length)]
