"""The ledger of stored offsets, and the marks that fix each offset's version."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from pipeline.clickhouse.failures import Stale, TooLarge
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import Fact, fence, identifier, identifiers, literal, literals
from pipeline.clickhouse.tables import OURS
from pipeline.debezium.order import Mark
from pipeline.events.offsets import Checkpoint, LedgerState
from pipeline.events.partition import Partition

Place = tuple[str, int]  # topic id and partition

_SENT = {
    **dict.fromkeys(
        ("partition", "pass", "first_offset", "last_offset", "leader_epoch", "last_by_lsn"), "Int64"
    ),
    **dict.fromkeys(("epoch", "events", "high"), "UInt64"),
    "changed_at": "DateTime64(6, 'UTC')",
}

_PASS = "concat(table_id, ' ', topic_id, ' ', partition, ' ', pass, ' ', table)"
_NEVER = "toInt64(0x7FFFFFFFFFFFFFFF)"
_LOADS = "loads__0"
_PLACE_KEPT_SECONDS = 15


class Ledger:
    """One group's work on one stored table. A re-created topic or table has another id, and so none."""

    def __init__(self, server: Server, group: str, table: str, table_id: str) -> None:
        self._server = server
        self._owner = {"group": group, "table": table, "table_id": table_id}

    def progress(self) -> dict[Place, LedgerState]:
        group, table, table_id = self._owner.values()
        return progress_by_table(self._server, group, [table]).get((table, table_id), {})

    def row(self, partition: Partition, pass_: int, offsets: range, **more: Any) -> dict[str, Any]:
        place = {"topic": partition.topic, "topic_id": partition.topic_id, "partition": partition.number}
        span = {"pass": pass_, "first_offset": offsets.start, "last_offset": offsets.stop - 1}
        return self._owner | place | span | {"outcome": "applied", "last_by_lsn": -1} | more

    def add(self, rows: list[dict[str, Any]]) -> None:
        _insert(self._server, rows, "1")

    def entry(self, rows: list[dict[str, Any]], checkpoints: Mapping[Partition, Checkpoint]) -> "Entry":
        """Rows that go on from these checkpoints."""
        group, table, table_id = self._owner.values()
        reached = {
            f"{table_id} {partition.topic_id} {partition.number} {at.pass_} {table}": at.offset - 1
            for partition, at in checkpoints.items()
            if at.in_ledger
        }
        return Entry(self._server, group, table_id, rows, reached)

    def holds(self, checkpoints: Mapping[Partition, Checkpoint]) -> list[Fact]:
        """Each checkpoint is still recorded. A restore from backup breaks that."""
        return _reached([self.entry([], checkpoints)])


class Entry(NamedTuple):
    """What one batch adds to the ledger."""

    server: Server
    group: str
    table_id: str
    rows: list[dict[str, Any]]
    reached: dict[str, int]  # the last offset that must be recorded already, by `_PASS`


def record(entries: Sequence[Entry]) -> list[bool]:
    """Adds these, of one group's different tables, with one insert. Says of each whether it was added.

    Merged rows cannot show a gap, so an entry is refused if the ledger no longer reaches to where it begins.
    """
    try:
        _insert(entries[0].server, [row for each in entries for row in each.rows], fence(_reached(entries)))
    except (Stale, TooLarge) as refusal:
        if middle := len(entries) // 2:
            return [*record(entries[:middle]), *record(entries[middle:])]
        if isinstance(refusal, TooLarge):
            raise
        return [False]
    return [True] * len(entries)


def _reached(entries: Sequence[Entry]) -> list[Fact]:
    reached = {name: offset for each in entries for name, offset in each.reached.items()}
    if not reached:
        return []
    rows = (
        f"{entries[0].server.cdc}.processed_offsets WHERE `group` = {literal(entries[0].group)} "
        f"AND table_id IN ({literals(each.table_id for each in entries)}) "
        f"AND last_offset >= transform({_PASS}, [{literals(reached)}], {list(reached.values())}, {_NEVER})"
    )
    return [Fact(f"uniqExact({_PASS})", rows, len(reached))]


def _insert(server: Server, rows: list[dict[str, Any]], condition: str) -> None:
    """All of it goes in the request's body, since many tables' fence would not fit a URL."""
    if rows:
        sent = ", ".join(f"{identifier(name)} {_SENT.get(name, 'String')}" for name in rows[0])
        server.execute(
            f"INSERT INTO {server.table('processed_offsets')} ({identifiers(rows[0])}) "
            f"SELECT * FROM input({literal(sent)}) WHERE throwIf(NOT ({condition})) = 0 FORMAT JSONEachRow\n"
            + msgspec.json.Encoder().encode_lines(rows).decode()
        )


def progress_by_table(
    server: Server, group: str, tables: list[str], *, migrated: bool = False
) -> dict[tuple[str, str], dict[Place, LedgerState]]:
    """By a table's name and id. Only a ledger that is known to be `migrated` is asked for its leader epochs."""
    leader = "max((pass, leader_epoch)).2" if migrated else "-1"
    found: dict[tuple[str, str], dict[Place, LedgerState]] = {}
    for row in server.query(
        "SELECT table, table_id, topic_id, partition, max((pass, last_offset + 1)) AS last, "
        f"max(last_offset) AS furthest, max((epoch, high)) AS reached, {leader} AS leader, "
        "toUnixTimestamp64Micro(max(changed_at)) AS latest "
        f"FROM {server.cdc}.processed_offsets "
        f"WHERE `group` = {literal(group)} AND table IN ({literals(tables)}) "
        "GROUP BY table, table_id, topic_id, partition"
    ):
        progress = LedgerState._make(
            [*row["last"], row["furthest"], *row["reached"], row["leader"], row["latest"]]
        )
        found.setdefault((row["table"], row["table_id"]), {})[row["topic_id"], row["partition"]] = progress
    return found


def slot_needed_from(server: Server, group: str, topic_id: str, configured: Iterable[str]) -> int:
    """Returns the lowest offset at which a live table goes on in a slot, or 0 if none does.

    A table that is halted or not `configured` keeps its place only for a moment, so that it holds no WAL.
    """
    live = (
        f"SELECT substring(comment, {len(OURS) + 1}) FROM system.tables "
        f"WHERE database = {literal(server.cdc_database)} "
        f"AND name IN (SELECT argMax(physical, generation) FROM {server.cdc}.catalog WHERE live GROUP BY table)"
    )
    halted = f"SELECT table FROM {server.cdc}.conditions FINAL WHERE open AND halted"
    return int(
        server.value(
            f"SELECT min(next) FROM (SELECT max((pass, last_offset)).2 + 1 AS next FROM {server.cdc}.processed_offsets "
            f"WHERE `group` = {literal(group)} AND topic_id = {literal(topic_id)} AND table_id IN ({live}) "
            f"GROUP BY table HAVING (table IN ({literals(configured)}) AND table NOT IN ({halted})) "
            f"OR max(at) > now() - {_PLACE_KEPT_SECONDS})"
        )
    )


def last_by_lsn(server: Server, tables: list[str]) -> dict[tuple[str, Place], int]:
    """Returns, by table id and partition, the last offset that an earlier release stored under any group."""
    rows = server.query(
        f"SELECT table_id, topic_id, partition, max(last_by_lsn) AS last FROM {server.cdc}.processed_offsets "
        f"WHERE table IN ({literals(tables)}) AND last_by_lsn >= 0 GROUP BY ALL"
    )
    return {(row["table_id"], (row["topic_id"], row["partition"])): row["last"] for row in rows}


def epochs(server: Server, table: str) -> dict[Place, int]:
    """The latest epoch of each partition that the table has ever read."""
    return {place: mark.epoch for place, mark in last_marks(server, [table])[table].items()}


def last_marks(server: Server, tables: list[str]) -> dict[str, dict[Place, Mark]]:
    """By table, what is in force from each partition's last mark on."""
    found: dict[str, dict[Place, Mark]] = {table: {} for table in tables}
    for row in server.query(
        "SELECT table, topic_id, partition, max(offset) AS since, max((epoch, floor)) AS mark "
        f"FROM {server.cdc}.version_marks WHERE table IN ({literals(tables)}) GROUP BY table, topic_id, partition"
    ):
        found[row["table"]][row["topic_id"], row["partition"]] = Mark(row["since"], *row["mark"])
    return found


def topic_ids(server: Server, table: str, topic: str) -> set[str]:
    """Those under which the table has read a topic of this name."""
    rows = server.query(
        f"SELECT DISTINCT topic_id FROM {server.cdc}.processed_offsets "
        f"WHERE table = {literal(table)} AND topic = {literal(topic)}"
    )
    return {row["topic_id"] for row in rows}


def marks_from(server: Server, table: str, starts: dict[Place, int]) -> dict[Place, list[Mark]]:
    """For each partition, the mark in force at its start and those after it, the nearest last."""
    marks: dict[Place, list[Mark]] = {place: [] for place in starts}
    if starts:
        names = ", ".join(literal(f"{topic_id}/{number}") for topic_id, number in starts)
        rows = server.query(
            f"WITH transform(concat(topic_id, '/', toString(partition)), [{names}], "
            f"CAST({list(starts.values())} AS Array(Int64)), toInt64(-1)) AS start "
            "SELECT topic_id, partition, greatest(offset, start) AS since, max((epoch, floor)) AS mark "
            f"FROM {server.cdc}.version_marks WHERE table = {literal(table)} AND start >= 0 "
            "GROUP BY topic_id, partition, since ORDER BY since DESC"
        )
        for row in rows:
            marks[row["topic_id"], row["partition"]].append(Mark(row["since"], *row["mark"]))
    return marks


def add_marks(server: Server, table: str, marks: Iterable[tuple[Partition, Mark]]) -> None:
    rows = [
        {"table": table, "topic_id": partition.topic_id, "partition": partition.number} | mark._asdict()
        for partition, mark in marks
    ]
    server.insert("version_marks", rows)


def last_truncate(server: Server, physical: str) -> tuple[int, int]:
    """Its epoch and lsn, or zeros."""
    own = f"{server.cdc}.truncations WHERE physical = {literal(physical)}"
    return tuple(server.value(f"SELECT max((epoch, lsn)) FROM {own}"))


def moment(microseconds: int) -> str:
    """For a DateTime64(6) column. A Unix time reads the same in every time zone."""
    return f"{microseconds // 10**6:010}.{microseconds % 10**6:06}"


class LoadProgress(NamedTuple):
    """How far a load from Postgres has come, so that it can resume."""

    blocks: int
    rows: int


def load_progress(server: Server, table_id: str) -> LoadProgress:
    server.run_file("loads.sql")
    own = f"{server.table(_LOADS)} WHERE table_id = {literal(table_id)}"
    return LoadProgress(*server.value(f"SELECT max((blocks, `rows`)) FROM {own}"))


def note_load(server: Server, table_id: str, now: LoadProgress) -> None:
    server.insert(_LOADS, [{"table_id": table_id} | now._asdict()])
