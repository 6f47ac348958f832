"""Takes replaced and erased rows out of the settled tables, and off the disk."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.clickhouse import parts, tables
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifiers, literal
from pipeline.clickhouse.upkeep import rounds, settled
from pipeline.rows.layout import Layout


def purge_settled(server: Server, layout: Layout, more_keys: str = "") -> None:
    for name in settled.existing(server, layout.physical):
        current = settled.Settled(server, layout)
        rounds.evict(server, name, current if name == current.name else None, more_keys)
        parts.remove_masked(server, name)


def empty_settled(server: Server, layout: Layout) -> None:
    """After a mutation of stored values, which no round would notice. The next one fills it anew."""
    for shard in server.shards:
        for name in settled.existing(shard, layout.physical):
            rounds.evict(shard, name, None)


@contextmanager
def erasing_settled(server: Server, layout: Layout, listed: str) -> Iterator[None]:
    """Around the deletion of the stored rows that are `listed`, which leaves no trace for a round to follow."""
    key, rows = identifiers(layout.key), server.table(layout.physical)
    run = literal(rounds.run_prefix(layout.physical) + uuid.uuid4().hex)
    server.execute(
        f"INSERT INTO {server.cdc}.erasing (run, digest) "
        f"SELECT {run}, {rounds.ERASED.format(key=key)} FROM {rows} WHERE {listed}"
    )
    last_is_listed = (
        f"SELECT {key} FROM {rows} WHERE ({key}) IN (SELECT {key} FROM {rows} WHERE {listed}) "
        f"GROUP BY {key} HAVING argMax({listed}, _version)"
    )
    purge_settled(server, layout, last_is_listed)
    yield
    for name in (layout.physical, layout.physical + tables.HISTORY):
        parts.remove_masked(server, name)  # which a purge that was killed may have left
    for name in settled.existing(server, layout.physical):
        rounds.wait_for_rounds(server, name)
    server.execute(f"ALTER TABLE {server.cdc}.erasing DROP PARTITION {run}")
