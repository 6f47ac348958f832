"""Every kind of condition: whether it ends trust in a table, what closes it, and what cures it.

docs/runbook.md lists the same kinds for operators.
"""

import shlex
from enum import Enum, auto
from typing import NamedTuple

from pipeline.config.tables import TableSettings
from pipeline.rows.layout import Layout

WHOLE_TABLE = ("", -1)  # the topic and partition of a condition that concerns no single partition


class ClosedBy(Enum):
    """The least that closes a condition. A load replaces every row, so it closes all but those of the SOURCE."""

    OWNER = auto()  # the code that raised it, once that finds the cause gone
    REOPENING = auto()  # a worker that opens the table again, and does not meet the cause
    COMPARISON = auto()  # a comparison that finds the table equal, or repairs it
    LOAD = auto()
    SOURCE = auto()  # a look at the connector that finds it set right; until then it spoils new rows too


class Condition(NamedTuple):
    """A row of the table `conditions`: a halt, or a notice under which copying goes on."""

    table: str
    topic: str
    partition: int
    kind: str
    halted: bool
    cause: str
    cure: str

    @property
    def traits(self) -> "Kind":
        """Its entry in the registry. A kind that is not listed, as a later release's, ends trust."""
        unlisted = Kind(self.kind, ClosedBy.REOPENING if self.halted else ClosedBy.LOAD)
        return KINDS.get(self.kind, unlisted)

    def holds_for(self, layout: Layout | None) -> bool:
        """False if it is about another generation of its table, such as one that a rebuild is filling."""
        return self.traits not in OF_A_GENERATION or bool(layout and self.topic == layout.physical)


class Kind(NamedTuple):
    name: str
    closed_by: ClosedBy
    cure: str = ""  # {table} stands for the table's name. Empty where it depends on the cause
    ends_trust: bool = True

    def of(self, table: str, cause: str, cure: str = "", place: tuple[str, int] = WHOLE_TABLE) -> Condition:
        """Builds a notice of this kind. A `cure` replaces the kind's own."""
        cure = cure or self.cure.format(table=shlex.quote(table))
        return Condition(table, *place, self.name, False, cause, cure)


KINDS: dict[str, Kind] = {}


def _kind(name: str, closed_by: ClosedBy, cure: str = "", *, ends_trust: bool = True) -> Kind:
    return KINDS.setdefault(name, Kind(name, closed_by, cure, ends_trust))


_REPAIR = "Run `brew-cdc verify --repair`."
_REPAIR_OR_ACCEPT = (
    _REPAIR
    + " With no Postgres to compare with, accept the rows: `brew-cdc verify {table} --accept-history`."
)
_LOAD_OR_REPAIR = "Run `brew-cdc rebuild {table} --from-postgres`, or `brew-cdc verify --repair`."

DRIFT = _kind("drift", ClosedBy.OWNER, "Run `brew-cdc sync`.")
HISTORY_UNSURE = _kind(
    "history-unsure",
    ClosedBy.OWNER,
    "To go on with that history, run `brew-cdc verify {table} --repair --accept-history`. "
    "To begin a new one, run `brew-cdc rebuild {table} --from-postgres`.",
)
LOADING = _kind("loading", ClosedBy.LOAD)
UNERASED = _kind("unerased", ClosedBy.OWNER, "Start a worker if none runs: it erases them.")
SHARED_KEYS = _kind("shared-keys", ClosedBy.OWNER)
LOSSY_SOURCE = _kind("lossy-source", ClosedBy.SOURCE)
CONNECTOR_FAILED = _kind("connector-failed", ClosedBy.SOURCE)

CHANGES_MISSED = _kind("changes-missed", ClosedBy.COMPARISON, _REPAIR_OR_ACCEPT)  # follows lossy-source
DELETES_UNMATCHED = _kind("deletes-unmatched", ClosedBy.COMPARISON, _REPAIR_OR_ACCEPT)
ROWS_UNSURE = _kind("rows-unsure", ClosedBy.COMPARISON, _REPAIR_OR_ACCEPT)
DIFFERS = _kind("differs", ClosedBy.COMPARISON, _REPAIR)
DISCARDED = _kind("discarded", ClosedBy.COMPARISON, _REPAIR)
INCOMPLETE = _kind("incomplete", ClosedBy.COMPARISON, _LOAD_OR_REPAIR)
RESTARTED = _kind("connector-restarted", ClosedBy.COMPARISON, _REPAIR)  # its topic is an lsn
SNAPSHOT_REPEATED = _kind("snapshot-repeated", ClosedBy.COMPARISON, _REPAIR_OR_ACCEPT)
SOURCE_RESTORED = _kind("source-restored", ClosedBy.COMPARISON, _REPAIR)
STALE_VALUES = _kind("stale-values", ClosedBy.COMPARISON, _REPAIR)
TOPIC_RECREATED = _kind("topic-recreated", ClosedBy.COMPARISON, _LOAD_OR_REPAIR)
UNKNOWN_VALUES = _kind("unknown-values", ClosedBy.COMPARISON, _REPAIR)
UPGRADED = _kind("upgraded", ClosedBy.COMPARISON, _REPAIR)  # an earlier release stored its rows
VALUES_LOST = _kind("values-lost", ClosedBy.COMPARISON, _REPAIR)

# The topic of these is the stored table that they hold for.
OF_A_GENERATION = SHARED_KEYS, DELETES_UNMATCHED, ROWS_UNSURE

BLANKING = _kind("blanking", ClosedBy.OWNER, "Run `brew-cdc sync` again.", ends_trust=False)
LIST_UNKEPT = _kind(  # of no single table
    "list-unkept",
    ClosedBy.OWNER,
    "Set privacy.list_folder to a lasting folder that the worker may write.",
    ends_trust=False,
)
SLOW_VIEW = _kind("slow-view", ClosedBy.OWNER, ends_trust=False)
# These are worked out when asked, and never stored.
UNWATCHED = _kind(
    "unwatched",
    ClosedBy.OWNER,
    "Start `brew-cdc run` with a postgres.dsn, or `brew-cdc sync --watch`. If one runs, its log says what fails.",
)
PURGE_OVERDUE = _kind(
    "purge-overdue",
    ClosedBy.OWNER,
    "Start a worker if none runs. Else its log says why the purge fails.",
    ends_trust=False,
)
REBUILD_UNFINISHED = _kind(
    "rebuild-unfinished",
    ClosedBy.OWNER,
    "Unless it is still running, run `brew-cdc rebuild {table}` again.",
    ends_trust=False,
)

# A halt brings its own cure, and most close when the table is reopened. After these, that is not enough.
for _name in ("incompatible-type", "offsets-lost", "offsets-rewound", "partitions-added"):
    _kind(_name, ClosedBy.LOAD)


def gap_notices(live: Layout, table: TableSettings, why: str) -> list[Condition]:
    """The notice of a table that keeps every change, as an outbox or a history does, and may have missed some.

    A comparison sets rows right, but not how they came about. So only a person can close it.
    """
    name = live.table
    if table.envelope == "outbox":
        cure = f"To go on without them, run `brew-cdc verify {shlex.quote(name)} --repair --accept-history`."
        return [HISTORY_UNSURE.of(name, f"It may lack events: {why}.", cure)]
    return [HISTORY_UNSURE.of(name, f"Its history may be wrong: {why}.")] * live.history
