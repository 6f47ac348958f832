"""Compares what a view shows through its settled table with the stored rows, which are all that `verify` reads."""

from pipeline.clickhouse import views
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.upkeep import keep_up, settled
from pipeline.rows.layout import Layout

_TRIES = 3  # a row may expire, or be erased, between the two halves of the query


def is_damaged(server: Server, layout: Layout) -> bool:
    copy = settled.Settled(server, layout)
    if keep_up.view_comment(server, layout) != copy.view_comment:
        return False
    fast, plain = (
        f"(SELECT (count(), sum(sipHash64(formatRowNoNewline('RowBinary', *)))) FROM {rows})"
        for rows in (copy.rows_view, f"({copy.shown(views.live_rows(server, layout))})")
    )
    # With the worker's own rights, each table is read at one moment throughout.
    equal = f"SELECT {fast} = {plain} SETTINGS enable_shared_storage_snapshot_in_query = 1, max_threads = 1"
    return not any(server.value(equal) for _ in range(_TRIES))
