"""Raises, reads and closes halts and notices. They are stored, so `status` shows them with no worker running.

Of the rows for one table, place and kind, the one with the latest `at` counts. So work that takes time closes a
condition as of when it began, and one that was raised again meanwhile stays open.
"""

import logging
from collections.abc import Iterable
from enum import StrEnum

from pipeline.clickhouse.condition_kinds import OF_A_GENERATION, WHOLE_TABLE, ClosedBy, Condition, Kind
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import literal
from pipeline.errors import Halt

log = logging.getLogger(__name__)


class Milestone(StrEnum):
    """A time that is kept for each table, as a condition that was never open."""

    VERIFIED = "verified"  # a comparison found the table equal
    SNAPSHOT = "snapshot"  # a partition began with the rows of a snapshot that was taken then
    PURGED = "purged"  # a purge that finished had begun
    LOOKED = "looked"  # Postgres's catalog was read, and what it showed is stored
    TIES_APPLIED = (
        "ties-applied"  # its ties, whose digest is the topic, were taken into account for the forgotten
    )
    COLUMNS = "columns"  # at the LSN that is its cause, the table had no column number above its partition
    MENDED = "mended"  # a comparison ended a drift in which changes may have been missed
    NAMES_HELD = "names-held"  # no column had taken another's name


def now(server: Server) -> str:
    """ClickHouse's time, for a later `at`."""
    return str(server.value("SELECT toString(now64(6, 'UTC'))"))


def halted(table: str, place: tuple[str, int], halt: Halt) -> Condition:
    return Condition(table, *place, halt.kind, True, halt.cause, halt.cure)


def add(server: Server, conditions: Iterable[Condition], at: str = "") -> None:
    _insert(server, conditions, at, is_open=True)


def warn(server: Server, notice: Condition) -> None:
    """Logs a notice, and adds it."""
    log.warning("%s: %s %s", notice.table, notice.cause, notice.cure)
    add(server, [notice])


def close(server: Server, conditions: Iterable[Condition], at: str = "") -> None:
    _insert(server, conditions, at, is_open=False)


def close_after(server: Server, table: str, remedy: ClosedBy, began: str) -> None:
    """Closes what a comparison or a load of the table has answered. A worker raises again what still stands.

    It says nothing of a generation that a rebuild was still filling when it `began`.
    """
    if not (answered := answered_by(remedy, open_conditions(server, table))):
        return
    seen = server.value(
        f"SELECT groupUniqArray(physical) FROM {server.cdc}.catalog "
        f"WHERE table = {literal(table)} AND live AND at <= toDateTime64({literal(began)}, 6, 'UTC')"
    )
    close(
        server, (each for each in answered if each.traits not in OF_A_GENERATION or each.topic in seen), began
    )


def answered_by(remedy: ClosedBy, standing: Iterable[Condition]) -> list[Condition]:
    ours = (each for each in standing if each.traits.closed_by is not ClosedBy.SOURCE)
    return [each for each in ours if remedy in (ClosedBy.LOAD, each.traits.closed_by)]


def note(
    server: Server,
    milestone: Milestone,
    tables: Iterable[str],
    at: str = "",
    place: tuple[str, int] = WHOLE_TABLE,
) -> None:
    close(server, (Condition(table, *place, milestone, False, "", "") for table in tables), at)


def last(server: Server, milestone: Milestone, table: str) -> int:
    """When the table last reached it, in seconds since 1970; 0 if never."""
    own = f"table = {literal(table)} AND kind = '{milestone}'"
    return int(server.value(f"SELECT toUnixTimestamp(max(at)) FROM {server.cdc}.conditions WHERE {own}"))


def open_conditions(server: Server, table: str | None = None, kind: Kind | None = None) -> list[Condition]:
    only = "" if table is None else f"AND table = {literal(table)}"
    only += "" if kind is None else f" AND kind = {literal(kind.name)}"
    sql = f"SELECT {', '.join(Condition._fields)} FROM {server.cdc}.conditions FINAL WHERE open {only} ORDER BY ALL"
    return [Condition(**row) for row in server.query(sql)]


def _insert(server: Server, conditions: Iterable[Condition], at: str, *, is_open: bool) -> None:
    state = {"open": is_open} | ({"at": at} if at else {})
    server.insert("conditions", [condition._asdict() | state for condition in conditions])
