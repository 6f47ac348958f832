"""Knows a place in the WAL before which a column did not exist. Postgres does not record when one was added.

Each look at the catalog notes, for each table, the LSN and the highest column number. Numbers are never used again.
"""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

import psycopg

from pipeline.clickhouse import conditions
from pipeline.clickhouse.condition_kinds import KINDS, ClosedBy, Condition
from pipeline.clickhouse.conditions import Milestone
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import literal, literals
from pipeline.clickhouse.version_sql import IS_REPAIR, word
from pipeline.privacy.rules import Drop
from pipeline.tools.sync.survey import Survey

_LSN = "SELECT pg_current_wal_insert_lsn() - '0/0' WHERE NOT pg_is_in_recovery()"
_ALTERED = (
    "SELECT relation FROM pg_locks WHERE locktype = 'relation' AND mode = 'AccessExclusiveLock' AND granted"
)
# A comparison that mends one of these cannot see a missed change of a column that is not stored yet.
_GAPS = [Milestone.MENDED, *(kind.name for kind in KINDS.values() if kind.closed_by is ClosedBy.COMPARISON)]


class Moment(NamedTuple):
    lsn: int  # 0 on a standby
    altered: set[int]  # the tables that may have a column by now which nobody else can see yet


def moment(postgres: psycopg.Connection) -> Moment:
    """Call it before the catalog is read."""
    (lsn,) = postgres.execute(_LSN).fetchone() or (0,)
    return Moment(int(lsn), {oid for (oid,) in postgres.execute(_ALTERED)})


def note(server: Server, seen: Survey, before: Moment) -> None:
    rows = (
        Condition(
            name, "", each.columns[-1].number, Milestone.COLUMNS, False, str(before.lsn), _storage(seen, name)
        )
        for name, each in seen.fingerprints.items()
        if seen.started and before.lsn and each.columns and before.altered.isdisjoint(each.parts)
    )
    conditions.close(server, rows, seen.at)


def lsn_before(server: Server, seen: Survey, name: str, columns: Collection[str]) -> int:
    """Returns an LSN up to which no change had any of these columns, and after which each was stored. Else 0."""
    live, now = seen.live(name), seen.fingerprints[name]
    new = [each for each in now.columns if each.name in columns]
    if not (live and new) or live.keyless or live.unwrapped or any(each.generated for each in new):
        return 0
    if may_reuse_a_name(seen, name, columns):
        return 0
    own = f"FROM {server.cdc}.conditions WHERE table = {literal(name)}"
    lsn = server.value(
        f"SELECT max(toUInt64OrZero(cause)) {own} AND kind = '{Milestone.COLUMNS}' AND partition < {new[0].number} "
        f"AND cure = '{_storage(seen, name)}' AND at > (SELECT max(at) {own} AND kind IN ({literals(_GAPS)}))"
    )
    # A loaded row has no LSN of its own.
    return int(lsn) if all(cut.after <= lsn for cut in live.cuts) else 0


def may_reuse_a_name(seen: Survey, name: str, columns: Collection[str]) -> bool:
    """Whether a column that is gone lay between one of these and the copied ones, as after a migration's rollback.

    Postgres keeps no dropped column's name. If it was the same, earlier changes have other values under it.
    """
    now = seen.fingerprints[name].columns
    copied = [each.number for each in now if each.name not in columns and each.rule != str(Drop())]
    return any(
        set(range(max((n for n in copied if n < new.number), default=0) + 1, new.number))
        - {each.number for each in now}
        for new in now
        if new.name in columns
    )


def changed_after(lsn: int) -> str:
    """Returns a condition on a stored row: it may have been written in Postgres after that LSN."""
    return f"({word('_position')} > {lsn} OR {IS_REPAIR})"


def _storage(seen: Survey, name: str) -> str:
    """It changes with a rewrite, which writes each default into the rows, and with a rebuild, which resets LSNs."""
    table, live = seen.fingerprints[name], seen.live(name)
    files = sorted((oid, part.file, part.attached) for oid, part in table.parts.items())
    facts = table.system, table.timeline, files, live and live.first_generation
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
