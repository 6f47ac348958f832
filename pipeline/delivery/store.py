"""Writes transformed records to ClickHouse, in the order that makes any crash harmless."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.clickhouse import ledger, suppressed, tables
from pipeline.clickhouse.target import Target
from pipeline.rows import toast
from pipeline.rows.collapse import collapse
from pipeline.rows.transform import Partition, Result, count_ops


class Written(NamedTuple):
    ops: dict[str, int]
    unknown_values: int


def write(target: Target, results: dict[Partition, Result], fence: str) -> Written:
    """Every step can be done twice. Whatever decides a row's version or values is stored before the row."""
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
    parts = [rows for result in results.values() for rows in result.rows if len(rows)]
    ops = {"t": len(truncations)} if truncations else {}
    unknown = 0
    if parts:
        changes, moved = toast.fill(pa.concat_tables(parts), layout, target.look_up)
        if len(moved):
            target.insert(moved, fence, tables.MOVED)
        if layout.history:
            target.insert(changes, fence, tables.HISTORY)
        rows = collapse(changes, layout.key)
        target.insert(rows, fence)
        ops |= count_ops(changes)
        unknown = len(pc.list_flatten(rows["_unknown"]))
    else:
        server.query(f"SELECT throwIf(NOT ({fence}))")
    suppressed.add(server, (entry for result in results.values() for entry in result.newly_forgotten))
    return Written(ops, unknown)
