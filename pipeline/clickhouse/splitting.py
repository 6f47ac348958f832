"""Splits a part that is too large to rewrite at each purge. ClickHouse itself never splits one.

The part's rows are inserted again, slice by slice, and then it is dropped. To a reader that is a replay and a merge.
Between equal versions the later insert wins, so a copy must not overtake a row that is being written anew. The catalog
therefore announces a split, and whoever is about to rewrite a stored version stops it first.
"""

import logging

from msgspec.structs import replace

from pipeline.clickhouse import catalog, parts, tables
from pipeline.clickhouse.erasure.replicas import wait_for_inserts
from pipeline.clickhouse.failures import Stale
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifiers, literal
from pipeline.rows.layout import Layout, Split

log = logging.getLogger(__name__)

_SLICE_BYTES = 128 * 2**20  # unpacked. Whoever stops a split waits for one slice.
_SPARE = 0.25  # of the part's size, which must stay free on its disk
_BESIDE_KEY = {"": "_version", tables.HISTORY: "_epoch, _lsn, _op, _rank"}  # what makes two rows equal


def split_oversized(server: Server, layout: Layout, suffix: str = "") -> None:
    """Of a table whose merges are capped. What it has copied when it is stopped is not copied again."""
    for part in parts.oversized(server).get(layout.physical + suffix, ()):
        log.info("%s: splitting a part of %d rows", layout.table, part.rows)
        try:
            _split(server, layout, suffix, part)
        except Stale:
            log.info("%s: its split has given way to another change, until the next purge", layout.table)
            break
    if (live := catalog.load(server, layout.table).live) and live.split.top:
        stop(server, live)


def stop(server: Server, layout: Layout) -> None:
    """Returns once nothing more of the split that `layout` announces can be stored."""
    catalog.add(server, layout)  # which breaks its fence
    wait_for_inserts(server, [layout.physical])
    catalog.add(server, replace(layout, split=Split(layout.split.switches + 1)))


def _split(server: Server, layout: Layout, suffix: str, part: parts.Part) -> None:
    name, key = layout.physical + suffix, identifiers(layout.key)
    table, identity = server.table(name), f"{key}, {_BESIDE_KEY[suffix]}"
    in_part = f"FROM {table} WHERE _part = {literal(part.name)}"
    fence = _announce(server, layout, int(server.value(f"SELECT toString(max(_version)) {in_part}")))
    step = max(part.rows * _SLICE_BYTES // part.unpacked_bytes, 1)
    for start in range(0, part.rows, step):
        if (lacking := part.bytes * (1 + _SPARE - start / part.rows) - _free_bytes(server, name, part)) > 0:
            log.warning(
                "%s: to split its part, free %.1f GiB more of the disk", layout.table, lacking / 2**30
            )
            return
        in_slice = f"{in_part} AND _part_offset >= {start} AND _part_offset < {start + step}"
        later = (
            f"SELECT {identity} FROM {table} "
            f"WHERE {parts.LAST_BLOCK} > {part.block} AND ({key}) IN (SELECT {key} {in_slice})"
        )
        server.execute(
            f"INSERT INTO {table} SELECT * {in_slice} AND ({identity}) NOT IN ({later}) "
            f"AND throwIf(NOT ({fence})) = 0",
            max_threads=1,
        )
    # By its name, which it still has only if every slice has found it.
    server.execute(f"ALTER TABLE {table} DROP PART {literal(part.name)}", max_partition_size_to_drop=0)


def _announce(server: Server, layout: Layout, top: int) -> str:
    """Returns a fence that holds while every writer knows of the split, and none has stopped it."""
    generations = catalog.load(server, layout.table)
    if not (live := generations.live) or live.generation != layout.generation:
        raise Stale
    words = tuple((top >> shift) % 2**64 for shift in (192, 128, 64, 0))
    catalog.add(server, replace(live, split=Split(live.split.switches + 1, words)))
    wait_for_inserts(server, [layout.physical])
    return catalog.at_revision(server, layout.table, generations.revision + 1)


def _free_bytes(server: Server, name: str, part: parts.Part) -> int:
    """On the part's disk. Raises Stale if a mutation has renamed the part, whose slices then come up empty."""
    own = f"active AND {parts.own(server, name)} AND name = {literal(part.name)}"
    if not (
        found := server.query(f"SELECT filesystemUnreserved(disk_name) AS free FROM system.parts WHERE {own}")
    ):
        raise Stale
    return int(found[0]["free"])
