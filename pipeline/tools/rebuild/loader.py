"""Loads one range of a table's blocks: reads it under a snapshot, applies the rules, and stores the rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import psycopg
from msgspec.structs import replace
from psycopg import sql

from pipeline.clickhouse import dead_letters
from pipeline.clickhouse.inventory import Inventory
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.target import Target
from pipeline.clickhouse.write.writer import BlockingWriter
from pipeline.config.settings import Config
from pipeline.errors import BadUsage, Halt, Problem, Unavailable, Unusable
from pipeline.events.batch import numbers
from pipeline.events.cuts import loaded_position
from pipeline.rows.evolution import Evolved
from pipeline.rows.keyless import with_columns
from pipeline.rows.layout import Layout
from pipeline.rows.plan import VersionedRows
from pipeline.source.copy_out import Printed, copy_out
from pipeline.source.fingerprint import Fingerprint, read_fingerprints
from pipeline.source.table_reader import TableReader
from pipeline.worker.backfill import open_shadow

MOST_BYTES = 16 * 2**20  # of a range's text at a time

# A range that is read in parts must give its rows in the same order each time.
_UNDER_SNAPSHOT = """
    SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; SET TRANSACTION SNAPSHOT {};
    SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL synchronize_seqscans = off; SET LOCAL enable_seqscan = off;
    SET LOCAL jit = off
"""


class SourceChanged(Problem):
    """What has been loaded is of a table that Postgres no longer has in that form."""

    exit_code = 3


class Range(NamedTuple):
    layout: Layout
    table_id: str
    source: Fingerprint
    snapshot: str
    first_block: int
    condition: str
    together: tuple[str, ...]  # the tables that are read under this snapshot


class Loaded(NamedTuple):
    rows: int  # that were read
    dead_letters: int


def refuse_unreadable(reader: TableReader) -> None:
    """Raises unless a load can give the table's key, and each stored column that Postgres has."""
    name = reader.layout.table
    if reader.other_key:
        theirs, ours = ", ".join(reader.other_key), ", ".join(reader.table.key)
        cause = f"The source's key is {theirs}, and the config's is {ours}."
        raise Halt("key-differs", cause, "Set key to the source's, and run this again.")
    if column := next((each for each in reader.unreadable if each.name in reader.attributes), None):
        raise BadUsage(
            f"{name}.{column.name} is stored as {column.source}, which cannot hold the "
            f"{reader.attributes[column.name].declared} that Postgres has.",
            "Correct its type in the config, or give it the rule drop.",
        )


class RangeLoader:
    def __init__(self, config: Config, postgres: psycopg.Connection) -> None:
        self._config = config
        self._postgres = postgres
        self._server = Server(config.clickhouse)
        self._filling: object = None  # the table and the snapshots that `_writer` is for
        self._snapshot = ""

    def load(self, job: Range) -> Loaded:
        if self._filling != (job.table_id, job.layout.cuts):
            self._filling = job.table_id, job.layout.cuts
            self._writer = BlockingWriter(
                self._server, job.layout.table, partial(self._open, job), resumes=True
            )
        rows = letters = 0
        whole = False
        while not whole:
            try:
                part, whole = self._writer.run(partial(self._load_part, job, rows))
            except (psycopg.ProgrammingError, psycopg.DataError, BadUsage, Halt):
                refuse_changed(self._postgres, self._config, {job.layout.table: job.source})
                raise
            rows, letters = rows + part.rows, letters + part.dead_letters
        return Loaded(rows, letters)

    def _open(self, job: Range) -> tuple[Target, TableReader]:
        if job.snapshot != self._snapshot:
            self._snapshot, self._unopened = job.snapshot, set(job.together)
            self._inventory = Inventory.take(self._server, self._config, job.together)
        # A table is opened again only because something has changed.
        inventory = self._inventory if job.layout.table in self._unopened else None
        self._unopened.discard(job.layout.table)
        target = open_shadow(self._server, self._config, job.layout, job.table_id, inventory)
        return target, TableReader(self._postgres, self._config.tables[job.layout.table], target.policy)

    def _load_part(self, job: Range, skipped: int, opened: tuple[Target, TableReader]) -> tuple[Loaded, bool]:
        target, reader = opened
        # Skipping comes first, or each skipped row's large values would be read again.
        chosen = f"{reader.from_clause} WHERE {job.condition} OFFSET {skipped}"
        stored = f"SELECT {', '.join(map(reader.column, reader.row_plan.shape.fields))} {chosen}"
        with self._under_snapshot(job), reader.reading():
            query = f"SELECT {reader.selection(reader.row_plan)} FROM ({stored}) AS _row"
            columns, whole = copy_out(self._postgres, query, MOST_BYTES)
        rows, failures = _versioned(reader, columns, (job.first_block << 32) + skipped)
        read = len(columns[0].texts)
        del columns
        if read:
            self._writer.write(target, [rows])
        if failures:
            with self._under_snapshot(job):
                places = reader.query(f"SELECT tableoid, tableoid::regclass::text, ctid::text {chosen}")
            dead_letters.add(
                self._server, [_letter(job.layout, places[n], why) for n, why in failures.items()]
            )
        return Loaded(read, len(failures)), whole

    @contextmanager
    def _under_snapshot(self, job: Range) -> Iterator[None]:
        """The table is locked only while it is read, so a migration need not wait for the rules or for ClickHouse."""
        try:
            with self._postgres.transaction(force_rollback=True):
                self._postgres.execute(sql.SQL(_UNDER_SNAPSHOT).format(job.snapshot))
                yield
        except psycopg.errors.LockNotAvailable:
            raise Unavailable("The table is locked in Postgres.") from None
        refuse_changed(self._postgres, self._config, {job.layout.table: job.source})


def _versioned(
    reader: TableReader, columns: list[Printed], first: int
) -> tuple[VersionedRows, dict[int, Unusable]]:
    """The anonymized rows, at the place of the last snapshot, and by index the unusable ones. May raise Evolved.

    With no key, they are numbered from `first` on.
    """
    layout, plan = reader.layout, reader.row_plan
    by_name = dict(zip(plan.shape.fields, columns, strict=True))
    texts = {name: each.texts for name, each in by_name.items()}
    place = loaded_position(layout.cuts), layout.cuts[-1].microseconds
    rows, outcome = reader.convert(
        plan, len(columns[0].texts), lambda name: by_name[name].values(), texts, place
    )
    if plan.new_ends:
        raise Evolved(replace(layout, infinite_ends=plan.new_ends | layout.infinite_ends))
    if layout.keyless:
        rows = with_columns(rows, _copy=numbers(range(first, first + len(rows))))
    return VersionedRows(rows=[rows], matches=outcome.matches), outcome.failures


def refuse_changed(postgres: psycopg.Connection, config: Config, firsts: Mapping[str, Fingerprint]) -> None:
    """An added column or partition, or another index, spoils nothing that was read. The stored fingerprint shows it."""
    found = read_fingerprints(postgres, config, firsts)
    for table, first in firsts.items():
        now = found.get(table)
        if (
            now
            and now.columns[: len(first.columns)] == first.columns
            and now.parts.items() >= first.parts.items()
        ):
            now = replace(now, columns=first.columns, parts=first.parts)
        if not now or replace(now, unique=first.unique) != first:
            raise SourceChanged(f"{'.'.join(first.source)} was altered or rewritten while it was read.")


def _letter(layout: Layout, row: tuple[Any, ...], why: Unusable) -> dead_letters.DeadLetter:
    """It has no event, so its partition and offset are the two numbers of the row's ctid."""
    oid, name, ctid = row
    block, item = map(int, ctid.strip("()").split(","))
    place = f"postgres:{name}", f"postgres:{oid}", block % 2**31, item
    return dead_letters.DeadLetter(layout.table, layout.generation, *place, why.column, why.reason)
