"""Removes from a stored table the rows that a later version has replaced. Only parts that hold one are rewritten."""

import logging

from pipeline.clickhouse import parts, watermarks
from pipeline.clickhouse.failures import Missing
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifiers
from pipeline.clickhouse.watermarks import Watermark
from pipeline.errors import Fatal
from pipeline.rows.layout import Layout

log = logging.getLogger(__name__)

_MOST_KEYS = 5_000_000  # in the server's memory at once


def have_piled_up(server: Server, layout: Layout) -> bool:
    """Large parts are never merged, so only a purge keeps a busy table from growing."""
    rows = parts.size(server, layout.physical).rows
    if rows < _MOST_KEYS:
        return False
    try:
        return rows > 2 * max(_last_purge(server, layout).rows, _MOST_KEYS)
    except Missing:
        return rows > 2 * _MOST_KEYS


def remove(server: Server, layout: Layout) -> None:
    name, table = layout.physical, server.table(layout.physical)
    size, stored = parts.size(server, name), parts.described(server, name)
    if stored and size.rows >= server.settings.settle_rows:
        try:
            parts.prepare(server, name, stored, size.bytes, numbered=True)
        except Fatal as refusal:
            log.warning("%s: its purge rewrites the whole table. %s", layout.table, refusal)
        else:
            _remove_some(server, layout, size, stored)
            return
    server.execute(f"OPTIMIZE TABLE {table} FINAL", optimize_skip_merged_partitions=1)


def _remove_some(server: Server, layout: Layout, size: parts.Size, stored: parts.Stored) -> None:
    name, table, key = layout.physical, server.table(layout.physical), identifiers(layout.key)
    server.run_file("watermarks.sql")
    last = _last_purge(server, layout)
    if not last.block:
        parts.remove(server, name, "0")  # waits for the merges that began before rows kept their blocks
    since = last.block if stored.ordered and last.block <= size.block else 0
    changed = f"FROM {table} WHERE {parts.LAST_BLOCK} > {since} AND _block_number > {since}"
    few = server.value(f"SELECT count() {changed}") <= min(_MOST_KEYS, size.rows / 2)
    among = f"({key}) IN (SELECT {key} {changed})" if few else "1"
    count = server.value(f"SELECT count() FROM ({_replaced(table, key, among)})")
    slices = -(-count // _MOST_KEYS)
    for number in range(slices):
        some = _replaced(table, key, f"{among} AND sipHash64({key}) % {slices} = {number}")
        parts.mask(server, name, f"({key}, _version, _block_number) IN ({some})")
    parts.remove_masked(server, name)
    watermarks.store(server, last._replace(block=size.block, rows=max(size.rows - count, 0)))


def _replaced(table: str, key: str, among: str) -> str:
    """A query for their keys, versions and blocks. Between equal versions, the later part's row counts."""
    versions = (
        f"SELECT {key}, groupArray((_version, _block_number)) AS _all, "
        f"argMax((_version, _block_number), (_version, {parts.LAST_BLOCK})) AS _last "
        f"FROM {table} WHERE {among} GROUP BY {key} HAVING count() > 1 SETTINGS optimize_aggregation_in_order = 1"
    )
    return f"SELECT {key}, _one.1, _one.2 FROM ({versions}) ARRAY JOIN _all AS _one WHERE _one != _last"


def _last_purge(server: Server, layout: Layout) -> Watermark:
    """A restore gives the parts other block numbers."""
    basis = server.value(
        "SELECT toString(groupArray((uuid, toUInt32(metadata_modification_time)))) FROM system.tables "
        f"WHERE {parts.own(server, layout.physical, 'name')}"
    )
    return watermarks.load(server, layout.physical, basis)[0]
