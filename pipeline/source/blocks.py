"""Cuts a table into ranges of its blocks. Unlike a range of keys, one names nobody, and needs no index."""

from collections.abc import Iterator

import psycopg

from pipeline.source.connector_settings import SourceTable
from pipeline.source.fingerprint import Fingerprint

RANGE_SCANS_SINCE = 140000

# With their large values, which lie outside the blocks. The rows of a table that inherits are not its parent's.
_SIZES = """
    SELECT pg_relation_size(oid) / current_setting('block_size')::int, pg_table_size(oid),
           CASE WHEN relpages > 0 AND reltuples > 0 THEN reltuples / relpages ELSE 100 END
    FROM pg_class WHERE oid = ANY(%(parts)s::oid[]) AND relkind = 'r' AND (relispartition OR oid = %(table)s::oid)
"""
# It takes no lock. The count is exact unless the statistics were reset; ANALYZE then has the last word.
_ROWS = """
    SELECT nspname, root.relname,
           sum(coalesce(nullif(pg_stat_get_live_tuples(part.oid), 0), greatest(part.reltuples, 0)::int8))::int8
    FROM pg_class part JOIN pg_class root ON root.oid = coalesce(pg_partition_root(part.oid), part.oid)
    JOIN pg_namespace n ON n.oid = root.relnamespace WHERE part.relkind = 'r' GROUP BY 1, 2
"""


def estimated_rows(postgres: psycopg.Connection) -> dict[SourceTable, int]:
    """Returns each table's number of rows, by Postgres's statistics."""
    return {(schema, name): rows for schema, name, rows in postgres.execute(_ROWS)}


class Blocks:
    """Of a partitioned table, a range has those blocks of every partition: only the parent is granted."""

    def __init__(self, postgres: psycopg.Connection, table: Fingerprint) -> None:
        sizes = postgres.execute(_SIZES, {"parts": list(table.parts), "table": table.oid})
        self._parts = [(blocks, size / blocks, rows) for blocks, size, rows in sizes if blocks]
        self.count: int = max((blocks for blocks, _, _ in self._parts), default=0)
        self.bytes = int(sum(blocks * size for blocks, size, _ in self._parts))

    def rows(self, blocks: range) -> int:
        """By Postgres's statistics."""
        return int(sum(len(blocks[: max(own - blocks.start, 0)]) * rows for own, _, rows in self._parts))

    def ranges(self, blocks: range, most_bytes: int, most_rows: float) -> Iterator[range]:
        while blocks:
            parts = [(size, rows) for own, size, rows in self._parts if own > blocks.start]
            size, rows = map(sum, zip(*parts, (1, 1), strict=True))
            length = max(int(min(most_bytes / size, most_rows / rows)), 1)
            yield blocks[:length]
            blocks = blocks[length:]


def within(blocks: range, server_version: int) -> str:
    """A condition on a row."""
    if server_version >= RANGE_SCANS_SINCE:
        return f"ctid >= '({blocks.start},0)' AND ctid < '({blocks.stop},0)'"
    # An older server would read the whole table for that. It can look up each place that a row may have.
    return (
        "ctid = ANY(ARRAY(SELECT format('(%s,%s)', block, place)::tid "
        f"FROM generate_series({blocks.start}, {blocks.stop - 1}) AS block, "
        "generate_series(1, current_setting('block_size')::int / 28) AS place))"
    )


def written_since(xid: int) -> str:
    """A condition that holds for every row that this transaction or a later one wrote, and for few others."""
    return f"age(xmin) <= age('{xid % 2**32}'::xid)"
