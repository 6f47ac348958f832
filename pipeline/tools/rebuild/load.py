"""Reads every block of some tables into their new generations, under as few snapshots as the source can bear."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import takewhile

import psycopg
from msgspec.structs import replace

from pipeline.clickhouse import catalog, dead_letters, ledger, parts, tables
from pipeline.clickhouse.failures import Stale
from pipeline.clickhouse.inventory import Inventory
from pipeline.common.side_by_side import side_by_side
from pipeline.errors import Halt
from pipeline.rows.layout import Layout
from pipeline.source import snapshot
from pipeline.source.blocks import Blocks, within, written_since
from pipeline.source.connection import postgres_connection, require_spare_connection
from pipeline.source.fingerprint import Fingerprint
from pipeline.source.table_reader import TableReader
from pipeline.tools.rebuild.loader import Loaded, Range, refuse_changed, refuse_unreadable
from pipeline.tools.rebuild.loaders import Loaders
from pipeline.tools.rebuild.shadow import ShowProgress, reasons
from pipeline.worker.backfill import open_shadow
from pipeline.worker.connections import Connections

RANGE_BYTES = 12 * 2**20
SNAPSHOT_SECONDS = 900  # while it is held, VACUUM cannot remove a row that it sees
_NOTE_SECONDS = 2
_NOTHING = ledger.LoadProgress(0, 0)


@dataclass(frozen=True)
class Pace:
    jobs: int = 2
    rows_per_second: float = math.inf


@dataclass
class TableLoad:
    layout: Layout
    source: Fingerprint
    id: str = ""  # of the stored table
    reached: ledger.LoadProgress = _NOTHING
    letters: int = 0


@dataclass
class Load:
    """Under a later snapshot, it reads the blocks that are left, and then what was written since to the others.

    So a table ends with every row of its last snapshot. The stream's deletes take away the rest. The tables share
    their snapshots, and each question to ClickHouse.
    """

    _connections: Connections
    _postgres: psycopg.Connection
    _tables: Sequence[TableLoad]
    _pace: Pace
    _report: ShowProgress
    _check: Callable[
        [], None
    ]  # called now and then in a long load; raises if what was loaded is of no more use

    def __post_init__(self) -> None:
        self._server, self._config = self._connections.server, self._connections.config
        self._names = tuple(each.layout.table for each in self._tables)

    def run(self) -> None:
        """Returns once the catalog says that they are loaded."""
        self._open()
        self._report("Taking a snapshot", 0, 0)
        with (
            postgres_connection(self._config.dsn(), patient=True) as holder,
            closing(Loaders(self._config, self._pace.jobs, self._pace.rows_per_second)) as loaders,
        ):
            left = list(self._tables)
            while left:
                sources = [each.source for each in left]
                with snapshot.exported(holder, sources, lambda what: self._report(what, 0, 0)) as taken:
                    require_spare_connection(holder, self._config.dsn())
                    self._note_cut(left, taken)
                    ends = time.monotonic() + SNAPSHOT_SECONDS
                    left = [each for each in left if not self._read_under(each, taken.name, ends, loaders)]
        self._add(self._tables, lambda each, _: replace(each.layout, loaded_into=each.id))

    def _open(self) -> None:
        server, config = self._server, self._config
        server.run_file("loads.sql")
        # One with a snapshot has its tables, unless they were dropped.
        new = [each.layout for each in self._tables if not each.layout.cuts]
        existing = tables.whole_comments(server, server.cdc_database)
        side_by_side(lambda layout: tables.create(server, layout, existing), new)
        inventory = Inventory.take(server, config, self._names)
        for each in self._tables:
            target = open_shadow(server, config, each.layout, inventory=inventory)
            refuse_unreadable(TableReader(self._postgres, config.tables[each.layout.table], target.policy))
            each.id = target.id
            if each.layout.cuts:
                each.reached = ledger.load_progress(server, each.id)
                each.letters = len(dead_letters.load(server, each.layout))

    def _note_cut(self, loads: Sequence[TableLoad], taken: snapshot.Exported) -> None:
        refuse_changed(self._postgres, self._config, {each.layout.table: each.source for each in loads})
        snapshot.wait_until_durable(self._postgres, taken.cut)

        def with_cut(load: TableLoad, inventory: Inventory) -> Layout:
            # The epoch that the topic has, or will get when it is first read.
            epochs = inventory.epochs(load.layout.table)
            topic_ids = {each.topic_id for each in self._connections.partitions_of(load.layout.table)}
            own = (epoch for (topic_id, _), epoch in epochs.items() if topic_id in topic_ids)
            cut = replace(taken.cut, epoch=max(own, default=max(epochs.values(), default=-1) + 1))
            return replace(load.layout, cuts=(*load.layout.cuts, cut))

        self._add(loads, with_cut)

    def _add(self, loads: Sequence[TableLoad], changed: Callable[[TableLoad, Inventory], Layout]) -> None:
        """Adds each one's `changed` layout to the catalog, if its table is still the one that is being filled."""
        while True:
            inventory = Inventory.take(self._server, self._config, self._names)
            targets = (open_shadow(self._server, self._config, e.layout, e.id, inventory) for e in loads)
            fence = catalog.at_revisions(self._server, {each.layout.table: each.revision for each in targets})
            layouts = [changed(each, inventory) for each in loads]
            with suppress(Stale):
                catalog.add_all(self._server, layouts, fence)
                break
        for each, layout in zip(loads, layouts, strict=True):
            each.layout = layout

    def _read_under(self, load: TableLoad, name: str, ends: float, loaders: Loaders) -> bool:
        """Says whether the table is complete. Else the snapshot has had its time."""
        blocks, began = Blocks(self._postgres, load.source), time.monotonic()
        first = load.reached.blocks
        if (
            load.layout.keyless
        ):  # under a second snapshot, nothing would tell which of its rows were read before
            ends = math.inf
        left = self._ranges(blocks, range(first, blocks.count))
        # Rows that were loaded before a kill may lie beyond `first`, but those blocks are read whole.
        earlier = self._ranges(blocks, range(min(first, blocks.count)))
        loaders.grow(len(left) + len(earlier))
        if len(left) + len(earlier) > 1:
            self._check()
            self._cap_merges(load, blocks)

        noted_at = began
        in_time = takewhile(lambda each: each is left[0] or time.monotonic() < ends, left)
        for loaded, each in zip(self._loaded(load, loaders, name, in_time, "true"), left, strict=False):
            load.reached = ledger.LoadProgress(each.stop, load.reached.rows + loaded.rows)
            if len(left) > 1 and (each is left[0] or time.monotonic() > noted_at + _NOTE_SECONDS):
                ledger.note_load(self._server, load.id, load.reached)
                self._check()
                noted_at = time.monotonic()
            done = sum(other.reached.rows for other in self._tables)
            self._report("Reading Postgres", done, done + blocks.rows(range(each.stop, blocks.count)))
        if load.reached.blocks < blocks.count:
            return False

        changed = written_since(load.layout.cuts[0].xmin)
        for _, each in zip(self._loaded(load, loaders, name, earlier, changed), earlier, strict=True):
            held = (
                f"Reading what changed meanwhile, in a snapshot {(time.monotonic() - began) / 60:.0f} min old"
            )
            self._report(held, blocks.rows(range(each.stop)), blocks.rows(range(first)))
        return True

    def _cap_merges(self, load: TableLoad, blocks: Blocks) -> None:
        """Else ClickHouse would rewrite the rows again and again, into parts that are too large for a cheap purge."""
        shards = len(self._server.shards)
        expected = parts.Size(blocks.rows(range(blocks.count)) // shards, blocks.bytes // shards)
        parts.keep_small(self._server, load.layout.physical, expected=expected)

    def _ranges(self, blocks: Blocks, wanted: range) -> list[range]:
        """Under a throttle, the ranges in flight are a second's worth."""
        return list(blocks.ranges(wanted, RANGE_BYTES, self._pace.rows_per_second / self._pace.jobs))

    def _loaded(
        self, load: TableLoad, loaders: Loaders, name: str, ranges: Iterable[range], condition: str
    ) -> Iterator[Loaded]:
        version = self._postgres.info.server_version
        jobs = (
            Range(
                load.layout,
                load.id,
                load.source,
                name,
                each.start,
                f"{within(each, version)} AND {condition}",
                self._names,
            )
            for each in ranges
        )
        for loaded in loaders.load(jobs):
            load.letters += loaded.dead_letters
            if self._is_over_budget(load, loaded):
                letters = dead_letters.load(self._server, load.layout)
                load.letters = len(letters)  # a row that is read again has one
                if self._is_over_budget(load, loaded):
                    raise Halt(
                        "rebuild-dead-letters",
                        f"{len(letters)} rows are unusable so far: {reasons(letters)}.",
                        "Fix the config and rebuild again, or raise limits.dead_letters.",
                    )
            yield loaded

    def _is_over_budget(self, load: TableLoad, loaded: Loaded) -> bool:
        return load.letters > self._config.limits.most_dead_letters(
            load.letters, load.reached.rows + loaded.rows
        )
