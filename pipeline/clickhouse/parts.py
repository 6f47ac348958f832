"""The parts of stored tables: how large they are, and changing the rows in them.

Each insert has the next block number. A part's name tells the first and the last block that it was merged from.
"""

import logging
import time
from typing import NamedTuple

from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import literal, literals
from pipeline.errors import Fatal, Unavailable

log = logging.getLogger(__name__)

LAST_BLOCK = "toUInt64(splitByChar('_', _part)[3])"

_CAP = "max_bytes_to_merge_at_max_space_in_pool"
_NUMBERED = "enable_block_number_column = 1"
_ORDERED = "ReplacingMergeTree"
_FIRST_CAP = 4 * 2**30  # as in table.sql
_MERGE_GROWTH = 1.25  # a cap limits a merge's sources, and its result may pack less well
_SMALLEST_CAP = 64 * 2**20
_PARTS_PER_TABLE = 128


class Size(NamedTuple):
    rows: int = 0  # also those that are replaced or deleted
    bytes: int = 0
    block: int = 0


class Part(NamedTuple):
    name: str
    rows: int
    bytes: int
    unpacked_bytes: int
    block: int  # its last


class Stored(NamedTuple):
    engine: str
    definition: str

    @property
    def ordered(self) -> bool:
        """Its inserts show in the order of their block numbers. On replicas they need not."""
        return self.engine == _ORDERED

    @property
    def numbered(self) -> bool:
        """Its rows keep their block numbers when they are merged."""
        return _NUMBERED in self.definition


def sizes(server: Server, names: list[str] | None = None) -> dict[str, Size]:
    only = "" if names is None else f"AND table IN ({literals(names)})"
    found = server.query(
        "SELECT table, sum(rows) AS rows, sum(bytes_on_disk) AS bytes, max(max_block_number) AS block "
        f"FROM system.parts WHERE active AND database = {literal(server.cdc_database)} {only} GROUP BY table"
    )
    return {row.pop("table"): Size(**row) for row in found}


def size(server: Server, name: str) -> Size:
    return sizes(server, [name]).get(name, Size())


def described(server: Server, name: str) -> Stored | None:
    found = server.query(
        f"SELECT engine, engine_full AS definition FROM system.tables WHERE {own(server, name, 'name')}"
    )
    return Stored(**found[0]) if found else None


def own(server: Server, name: str, column: str = "table") -> str:
    """A condition for one of ClickHouse's system tables."""
    return f"database = {literal(server.cdc_database)} AND {column} = {literal(name)}"


def prepare(server: Server, name: str, stored: Stored, total_bytes: int, *, numbered: bool = False) -> None:
    """Deleting a row rewrites its part, so parts stay a small share of the table. `numbered` rows keep their block."""
    wanted = [f"{_CAP} = {_cap(total_bytes)}", *([_NUMBERED] if numbered else [])]
    if not all(f"{setting}," in f"{stored.definition}," for setting in wanted):
        server.execute(
            f"ALTER TABLE {server.table(name)} {server.on_cluster} MODIFY SETTING {', '.join(wanted)}"
        )


def keep_small(server: Server, name: str, *, numbered: bool = False) -> bool:
    """Says whether it can be purged part by part. A small table is not worth it, and replicas do not allow it."""
    whole, stored = size(server, name), described(server, name)
    small = whole.rows < server.settings.settle_rows and whole.bytes < _FIRST_CAP
    if not stored or not stored.ordered or small:
        return False
    try:
        prepare(server, name, stored, whole.bytes, numbered=numbered)
    except Fatal as refusal:
        log.warning("%s: its purge may rewrite the whole table. %s", name, refusal)
        return False
    return True


def oversized(server: Server) -> dict[str, list[Part]]:
    """By table, the parts that are larger than any merge of ours makes."""
    large: dict[str, list[Part]] = {}
    for row in server.query(
        "SELECT * FROM (SELECT table, name, rows, bytes_on_disk AS bytes, data_uncompressed_bytes AS unpacked_bytes, "
        "max_block_number AS block, sum(bytes) OVER (PARTITION BY table) AS total FROM system.parts "
        f"WHERE active AND database = {literal(server.cdc_database)} AND engine = '{_ORDERED}') "
        f"WHERE bytes > {_MERGE_GROWTH * _FIRST_CAP}"
    ):
        table, total = row.pop("table"), row.pop("total")
        if row["bytes"] > _MERGE_GROWTH * _cap(total):
            large.setdefault(table, []).append(Part(**row))
    return large


def _cap(total_bytes: int) -> int:
    cap = _SMALLEST_CAP
    while cap * _PARTS_PER_TABLE < total_bytes:
        cap *= 4
    return cap


def remove_masked(server: Server, name: str) -> None:
    """Rewrites only the parts that have masked rows."""
    if server.query(
        f"SELECT 1 FROM system.parts WHERE active AND has_lightweight_delete AND {own(server, name)} LIMIT 1"
    ):
        mutate(server, name, f"ALTER TABLE {server.table(name)} APPLY DELETED MASK")


def remove(server: Server, name: str, condition: str) -> None:
    mutate(server, name, f"ALTER TABLE {server.table(name)} DELETE WHERE {condition}")


def has_row(server: Server, name: str, condition: str = "1") -> bool:
    return bool(server.query(f"SELECT 1 FROM {server.table(name)} WHERE {condition} LIMIT 1"))


def remove_any(server: Server, name: str, condition: str) -> None:
    """A mutation rewrites parts even where it finds nothing, so look first. It waits for every replica."""
    if has_row(server, name, condition):
        server.execute(f"ALTER TABLE {server.table(name)} DELETE WHERE {condition}")


def unfinished(server: Server, name: str) -> str:
    """A query for the mutations that are under way."""
    mine = f"NOT is_done AND {own(server, name)}"
    return f"SELECT latest_fail_error_code_name AS error FROM system.mutations WHERE {mine}"


def mutate(server: Server, name: str, statement: str) -> None:
    """Polled, since a large table takes longer than any HTTP timeout."""
    server.execute(
        statement, mutations_sync=0, lightweight_deletes_sync=0, lightweight_delete_mode="alter_update"
    )
    pause = 0.02
    while True:
        time.sleep(pause := min(pause * 1.3, 5))
        if not (waiting := server.query(unfinished(server, name))):
            return
        if error := next((row["error"] for row in waiting if row["error"]), None):
            raise Unavailable(
                f"ClickHouse cannot delete rows of {name} ({error}). Its system.mutations says why."
            )
