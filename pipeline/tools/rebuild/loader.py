"""Loads one range of a table's blocks: reads it under a snapshot, applies the rules, and stores the rows."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import psycopg
from msgspec.structs import replace
from psycopg import sql

from pipeline.clickhouse import catalog, dead_letters
from pipeline.clickhouse.failures import Stale, TooLarge
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.store import store
from pipeline.clickhouse.target import Target
from pipeline.common.retry import Retry
from pipeline.config.settings import Config
from pipeline.errors import BadUsage, Halt, Problem, Unavailable, Unusable
from pipeline.events.cuts import loaded_position
from pipeline.privacy.rules import BaseRule
from pipeline.rows.layout import Layout
from pipeline.rows.plan import LazyValues
from pipeline.rows.result import VersionedRows
from pipeline.rows.transform import Evolved
from pipeline.source.copy_out import Printed, copy_out
from pipeline.source.fingerprint import Fingerprint, read_fingerprints
from pipeline.source.snapshot import lift_timeouts
from pipeline.tools.verify.source import SourceTable
from pipeline.worker.backfill import open_shadow

log = logging.getLogger(__name__)

MOST_BYTES = 16 * 2**20  # of a range's text at a time
_TRIES = 12

# A range that is read in parts must give its rows in the same order each time.
_ONE_ORDER = """
    SET max_parallel_workers_per_gather = 0; SET synchronize_seqscans = off; SET enable_seqscan = off; SET jit = off
"""

_Answer = TypeVar("_Answer")


class SourceChanged(Problem):
    """What has been loaded is of a table that Postgres no longer has in that form."""

    exit_code = 3


class Range(NamedTuple):
    layout: Layout
    table_id: str
    source: Fingerprint
    snapshot: str
    condition: str


class Loaded(NamedTuple):
    rows: int  # that were read
    dead_letters: int


class SourceRanges(SourceTable):
    object_rules = (BaseRule,)  # nothing is compared, and their forms spell them as Debezium does

    def refuse_what_it_cannot_load(self) -> None:
        name = self._layout.table
        if self.other_key:
            theirs, ours = ", ".join(self.other_key), ", ".join(self._table.key)
            cause = f"The source's key is {theirs}, and the config's is {ours}."
            raise Halt("key-differs", cause, "Set key to the source's, and run this again.")
        if column := next((each for each in self.uncompared if each.name in self._attribute), None):
            raise BadUsage(
                f"Only Debezium can make the values of {name}.{column.name} under the rule {column.rule}. "
                f"Run `brew-cdc rebuild {name} --snapshot`, or give that column the rule drop."
            )

    def query(self, condition: str, skipped: int) -> str:
        """Skipping comes first, or each skipped row's large values would be read again."""
        names = self._rows.shape.fields
        fields = (self._forms[n].select(self._column(n), self._attribute[n].array) for n in names)
        rows = f"SELECT {', '.join(map(self._column, names))} {self._from} WHERE {condition} OFFSET {skipped}"
        return f"SELECT {', '.join(fields)} FROM ({rows}) AS _row"

    def places(self, condition: str, skipped: int) -> list[tuple[Any, ...]]:
        """Each row's table or partition, by oid and by name, and its ctid."""
        places = "tableoid, tableoid::regclass::text, ctid::text"
        return self._query(f"SELECT {places} {self._from} WHERE {condition} OFFSET {skipped}")

    def versioned(self, columns: list[Printed]) -> tuple[VersionedRows, dict[int, Unusable]]:
        """May raise Evolved."""
        layout, plan = self._layout, self._rows
        by_name = dict(zip(plan.shape.fields, columns, strict=True))
        printed = {name: each.texts for name, each in by_name.items() if not self._forms[name].encode}
        values = LazyValues(lambda name: self._encoded(name, by_name[name].values()))
        place = loaded_position(layout.cuts), layout.cuts[-1].microseconds
        rows, outcome = plan.convert_loaded(printed, values, len(columns[0].texts), *place)
        if plan.new_ends:
            raise Evolved(replace(layout, infinite_ends=plan.new_ends | layout.infinite_ends))
        return VersionedRows(rows=[rows], sightings=outcome.sightings), outcome.failures


class RangeLoader:
    def __init__(self, config: Config, postgres: psycopg.Connection) -> None:
        lift_timeouts(postgres)
        postgres.execute(_ONE_ORDER)
        self._config = config
        self._postgres = postgres
        self._server = Server(config.clickhouse)
        self._opened: tuple[Target, SourceRanges] | None = None
        self._cuts = 1

    def load(self, job: Range) -> Loaded:
        rows = letters = 0
        whole = False
        while not whole:
            part, whole = self._until_done(job, partial(self._load_part, job, rows))
            rows, letters = rows + part.rows, letters + part.dead_letters
        return Loaded(rows, letters)

    def _load_part(self, job: Range, skipped: int) -> tuple[Loaded, bool]:
        target, source = self._open(job)
        with self._under_snapshot(job):
            copied = copy_out(self._postgres, source.query(job.condition, skipped), MOST_BYTES)
        rows, failures = source.versioned(copied.columns)
        read, whole = len(copied.columns[0].texts), copied.whole
        del copied
        if read:
            store(target, [rows], target.unchanged(), self._cuts)
        if failures:
            with self._under_snapshot(job):
                places = source.places(job.condition, skipped)
            dead_letters.add(
                self._server, [_letter(job.layout, places[n], why) for n, why in failures.items()]
            )
        return Loaded(read, len(failures)), whole

    @contextmanager
    def _under_snapshot(self, job: Range) -> Iterator[None]:
        """The table is locked only while it is read, so a migration need not wait for the rules or for ClickHouse."""
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}"
        try:
            self._postgres.execute(sql.SQL(begin).format(job.snapshot), prepare=False)
            yield
        finally:
            if not self._postgres.broken:
                self._postgres.execute("ROLLBACK", prepare=False)
        refuse_changed(self._postgres, self._config, job.layout.table, job.source)

    def _open(self, job: Range) -> tuple[Target, SourceRanges]:
        if not self._opened or (self._opened[0].id, self._opened[0].layout.cuts) != (
            job.table_id,
            job.layout.cuts,
        ):
            target = open_shadow(self._server, self._config, job.layout, job.table_id)
            source = SourceRanges(self._postgres, self._config.tables[job.layout.table], target.policy)
            self._opened = target, source
        return self._opened

    def _until_done(self, job: Range, work: Callable[[], _Answer]) -> _Answer:
        retry = Retry(partial(log.warning, "%s Trying again."))
        while True:
            try:
                return work()
            except Evolved as evolved:
                catalog.add(self._server, evolved.layout)
            except Stale:
                pass
            except (Unavailable, psycopg.errors.LockNotAvailable) as error:
                trouble = str(error) if isinstance(error, Unavailable) else "The table is locked in Postgres."
                if retry.failures == _TRIES:
                    raise Unavailable(f"{trouble} Run the rebuild again: it resumes.") from None
                self._cuts *= 4 if isinstance(error, TooLarge) and self._cuts < 256 else 1
                time.sleep(retry.failed(trouble))
            except (psycopg.ProgrammingError, psycopg.DataError, BadUsage, Halt):
                refuse_changed(self._postgres, self._config, job.layout.table, job.source)
                raise
            self._opened = None


def refuse_changed(postgres: psycopg.Connection, config: Config, table: str, first: Fingerprint) -> None:
    """A column or a partition that is added spoils nothing that was read. The stored fingerprint will show it."""
    now = read_fingerprints(postgres, config, [table]).get(table)
    if (
        now
        and now.columns[: len(first.columns)] == first.columns
        and now.parts.items() >= first.parts.items()
    ):
        now = replace(now, columns=first.columns, parts=first.parts)
    if now != first:
        raise SourceChanged(f"{'.'.join(first.source)} was altered or rewritten while it was read.")


def _letter(layout: Layout, row: tuple[Any, ...], why: Unusable) -> dead_letters.DeadLetter:
    """It has no event, so its partition and offset are the two numbers of the row's ctid."""
    oid, name, ctid = row
    block, item = map(int, ctid.strip("()").split(","))
    place = f"postgres:{name}", f"postgres:{oid}", block % 2**31, item
    return dead_letters.DeadLetter(layout.table, layout.generation, *place, why.column, why.reason)
