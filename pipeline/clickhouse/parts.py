"""The parts of stored tables: how large they are, and changing the rows in them.

Each insert has the next block number. A part's name tells the first and the last block that it was merged from.
"""

import time
from typing import NamedTuple

from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import literal, literals
from pipeline.errors import Unavailable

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


def oversized(server: Server) -> dict[str, int]:
    """By table, the bytes of a part that is larger than any merge of ours makes. ClickHouse never splits one."""
    found = server.query(
        "SELECT table, max(bytes_on_disk) AS largest, sum(bytes_on_disk) AS total FROM system.parts "
        f"WHERE active AND database = {literal(server.cdc_database)} AND engine = '{_ORDERED}' GROUP BY table"
    )
    return {
        row["table"]: row["largest"]
        for row in found
        if row["largest"] > _MERGE_GROWTH * max(_FIRST_CAP, _cap(row["total"]))
    }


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
