"""The parts of stored tables: how large they are, and changing the rows in them.

Each insert has the next block number. A part's name tells the first and the last block that it was merged from.
"""

import logging
import time
from collections import Counter
from typing import Any, NamedTuple

from pipeline.clickhouse import barrier
from pipeline.clickhouse.replication import named
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import literal, literals
from pipeline.errors import Fatal, Unavailable

log = logging.getLogger(__name__)

FIRST_BLOCK, LAST_BLOCK = (f"toUInt64(splitByChar('_', _part)[{place}])" for place in (2, 3))
IS_MUTATED = (
    "length(splitByChar('_', _part)) > 4"  # a mutation has passed the part, or those it was merged from
)

_CAP = "max_bytes_to_merge_at_max_space_in_pool"
_NUMBERED = "enable_block_number_column = 1"
_FIRST_CAP = 4 * 2**30  # as in table.sql
_MERGE_GROWTH = 1.25  # a cap limits a merge's sources, and its result may pack less well
_SMALLEST_CAP = 64 * 2**20
_PARTS_PER_TABLE = 128
_MERGE_TRIES = 20


class Size(NamedTuple):
    rows: int = 0  # also those that are replaced or deleted
    bytes: int = 0
    block: int = 0

    @property
    def next_block(self) -> int:
        """Later inserts have this block or a higher one. On replicas the first has 0."""
        return self.block + 1 if self.rows else 0


class Part(NamedTuple):
    name: str
    rows: int
    unpacked_bytes: int
    block: int  # its last


class Stored(NamedTuple):
    engine: str
    definition: str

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


def sizes_across_shards(server: Server) -> dict[str, Size]:
    """Each table's largest shard, with a `block` that rises with an insert into any."""
    found: dict[str, Size] = {}
    for name, own in (each for shard in server.shards for each in sizes(shard).items()):
        other = found.get(name, Size())
        found[name] = max(own, other)._replace(block=own.next_block + other.block)
    return found


def size(server: Server, name: str) -> Size:
    return sizes(server, [name]).get(name, Size())


def described(server: Server, name: str) -> Stored | None:
    found = server.query(
        f"SELECT engine, engine_full AS definition FROM system.tables WHERE {own(server, name, 'name')}"
    )
    return Stored(**found[0]) if found else None


def is_numbered_everywhere(server: Server, name: str) -> bool:
    """Each replica has settings of its own, and any of them may do a merge for all."""
    lacking = f"{own(server, name, 'name')} AND position(engine_full, '{_NUMBERED}') = 0"
    return not barrier.on_each(server, "1", "system.tables", lacking)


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


def keep_small(server: Server, name: str, *, numbered: bool = False, expected: Size | None = None) -> bool:
    """Caps its merges by its size, or by the one that it is `expected` to reach. Says whether it did.

    Only then can it be purged part by part. A small table is not worth it.
    """
    whole = expected or size(server, name)
    small = whole.rows < server.settings.settle_rows and whole.bytes < _FIRST_CAP
    if small or not (stored := described(server, name)):
        return False
    try:
        prepare(server, name, stored, whole.bytes, numbered=numbered)
    except Fatal as refusal:
        log.warning("%s: its purge may rewrite the whole table. %s", name, refusal)
        return False
    return True


def oversized(server: Server) -> dict[str, int]:
    """The tables with a part that is larger than any merge of ours makes, and the bytes of that part."""
    found = server.query(
        "SELECT table, max(bytes_on_disk) AS largest, sum(bytes_on_disk) AS total FROM system.parts "
        f"WHERE active AND database = {literal(server.cdc_database)} AND engine LIKE '%ReplacingMergeTree' "
        f"GROUP BY table HAVING largest > {_MERGE_GROWTH * _FIRST_CAP}"
    )
    return {r["table"]: r["largest"] for r in found if r["largest"] > _MERGE_GROWTH * _cap(r["total"])}


def from_block(server: Server, name: str, block: int) -> list[Part]:
    """The parts that hold this insert or a later one, oldest first."""
    found = server.query(
        "SELECT name, rows, data_uncompressed_bytes AS unpacked_bytes, max_block_number AS block FROM system.parts "
        f"WHERE active AND {own(server, name)} AND block >= {block} ORDER BY block"
    )
    return [Part(**row) for row in found]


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


def remove(server: Server, name: str, condition: str, *, everywhere: bool = False) -> None:
    mutate(server, name, f"ALTER TABLE {server.table(name)} DELETE WHERE {condition}", everywhere=everywhere)


def has_row(server: Server, name: str, condition: str = "1") -> bool:
    return bool(server.query(f"SELECT 1 FROM {server.whole(name)} WHERE {condition} LIMIT 1"))


def remove_any(server: Server, name: str, condition: str) -> None:
    """Like `remove`, but it looks first, since a mutation rewrites parts even where it finds nothing."""
    if has_row(server, name, condition):
        remove(server, name, condition)


def merge_whole(server: Server, name: str) -> None:
    """Merges the table's present parts into one, on every running replica.

    The statement may outlast any HTTP timeout, and goes on when its client has gone. It may also do nothing and
    not say so, as while an insert awaits its quorum. So the parts tell whether it is done.
    """
    statement, last = f"OPTIMIZE TABLE {server.table(name)} FINAL", size(server, name).block

    def was_running() -> bool:
        """Waits for its end."""
        running = f"startsWith(query, {literal(statement)})"
        for turn, _ in enumerate(barrier.waiting(f"ClickHouse to merge {name}", barrier.LONG_SECONDS)):
            if not barrier.on_each(server, "1", "system.processes", running, skip_down=True):
                return turn > 0
        raise AssertionError("unreachable")

    def is_merged() -> bool:
        earlier = f"active AND {own(server, name)} AND min_block_number <= {last}"
        rows = barrier.on_each(
            server,
            f"{barrier.HOST}" if server.cluster else "1 AS host",
            "system.parts",
            earlier,
            skip_down=True,
        )
        return len(rows) == len({row["host"] for row in rows})

    was_running()  # for a worker that has ended since
    server.wait_for_replicas([name])
    for turn in range(_MERGE_TRIES):
        time.sleep(turn / 20)
        try:
            server.execute(statement, optimize_skip_merged_partitions=1)
        except Unavailable as failure:
            if failure.code or not (was_running() or is_merged()):
                raise
        if is_merged():
            return
    raise Unavailable(f"ClickHouse does not merge {name}. It may lack disk space, or have merges stopped.")


def mutate(server: Server, name: str, statement: str, *, everywhere: bool = False) -> None:
    """Runs a mutation, and waits for it on every running replica. It polls, since it may outlast any HTTP timeout.

    With `everywhere`, a replica that is down is an error: it would come back with the old values, to be read.
    One that fails is killed: ClickHouse would try it for ever, and run no later one.
    """

    def on_each(selected: str, table: str, condition: str = "1") -> list[dict[str, Any]]:
        return barrier.on_each(server, selected, table, condition, skip_down=not everywhere)

    def mutations() -> dict[str, dict[str, Any]]:
        """One is done only when each replica lists it so."""
        replicas = len(on_each("1", "system.tables", own(server, name, "name"))) if server.cluster else 1
        selected = "mutation_id AS id, is_done, latest_fail_error_code_name AS error"
        rows = on_each(selected, "system.mutations", own(server, name))
        listed = Counter(row["id"] for row in rows)
        return {
            row["id"]: row | {"is_done": row["is_done"] and listed[row["id"]] >= replicas}
            for row in sorted(rows, key=lambda row: (not row["is_done"], row["error"]))
        }

    # Each replica runs the statement's subqueries on its own rows.
    server.wait_for_replicas(named(statement, server.cdc_database), everyone=everywhere)
    before = mutations()
    server.execute(
        statement, mutations_sync=0, lightweight_deletes_sync=0, lightweight_delete_mode="alter_update"
    )
    for _ in barrier.waiting(f"ClickHouse to list a mutation of {name}", barrier.SHORT_SECONDS):
        if new := (now := mutations()).keys() - before.keys():
            break
        has_row(server, name)  # raises Missing if it has been dropped
    running = f"a mutation of {name} in ClickHouse's system.mutations"
    for turn, _ in enumerate(barrier.waiting(running, barrier.LONG_SECONDS)):
        if new - (now := mutations() if turn else now).keys():
            has_row(server, name)
            raise Unavailable(f"A mutation of {name} was killed. Try again.")
        if all(now[each]["is_done"] for each in new):
            return
        if failing := {
            each: row["error"] for each, row in now.items() if row["error"] and not row["is_done"]
        }:
            server.execute(
                f"KILL MUTATION WHERE {own(server, name)} AND mutation_id IN ({literals(failing)}) "
                "AND match(command, '^[(]?(DELETE|UPDATE|APPLY DELETED MASK)')"  # a change of type must end
            )
            error = max(failing.values())
            raise Unavailable(f"ClickHouse cannot change rows of {name} ({error}). Its log says why.")
