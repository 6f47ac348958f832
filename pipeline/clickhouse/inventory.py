"""What ClickHouse holds on the tables that are about to be opened."""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from pipeline.clickhouse import (
    catalog,
    conditions,
    dead_letters,
    fingerprints,
    ledger,
    renamed,
    suppressed,
    tables,
    views,
)
from pipeline.clickhouse.condition_kinds import Condition
from pipeline.clickhouse.server import Server
from pipeline.config.settings import Config
from pipeline.debezium.order import Mark
from pipeline.events.offsets import LedgerState
from pipeline.rows.layout import Layout
from pipeline.rows.suppression import bearing_on


class Inventory:
    """Each fact is asked for once, for all the tables, when the first needs it. It never sees later writes."""

    def __init__(self, server: Server, names: list[str], group: str = "") -> None:
        self._server = server
        self._names = names
        self._group = group
        self._tag_lists: suppressed.TagLists | None = None

    @classmethod
    def take(
        cls, server: Server, config: Config, names: Iterable[str], known: suppressed.TagLists | None = None
    ) -> "Inventory":
        """Makes one for opening these tables, with the lists of the forgotten rows that bear on them."""
        renamed.carry_over(server, config)
        return cls.read(server, config, names, known)

    @classmethod
    def read(
        cls, server: Server, config: Config, names: Iterable[str], known: suppressed.TagLists | None = None
    ) -> "Inventory":
        """Like `take`, for a command that writes nothing."""
        inventory = cls(server, list(names), config.kafka.group)
        bearing = {table for name in inventory._names for table in bearing_on(config, name)}
        inventory._tag_lists = suppressed.tag_lists(server, bearing, known or {})
        return inventory

    def load(self) -> None:
        """Asks now for all that a worker needs. After that it never changes, so threads may share it."""
        _ = (
            self._comments,
            self._columns,
            self._progress,
            self._conditions,
            self._last_marks,
            self._dead_letters,
            self._last_by_lsn,
        )

    def digests(self, name: str, history: bool) -> dict[str, str]:
        """Of the table's views, and of the freshness view if it is ours. Halts if a name is taken."""
        found, _ = self._views_and_catalog
        wanted = views.view_names(name, history)
        if found.get(views.FRESHNESS, "").startswith(tables.OURS):
            wanted.append(views.FRESHNESS)
        return tables.ours(self._server.database, found, wanted)

    def generations(self, name: str) -> catalog.Generations:
        _, entries = self._views_and_catalog
        return catalog.generations(entries[name])

    def was_redesigned(self, live: Layout) -> bool:
        """Whether the table has had another design while it was live."""
        _, entries = self._views_and_catalog
        rows = (row for row in entries[live.table] if row["physical"] == live.physical)
        layouts = (catalog.generations([row]).layouts[0] for row in rows if live.design_switches)
        return any(each.live and each.design != live.design for each in layouts)

    def identity(self, layout: Layout) -> str:
        """As `tables.identity`, of a cataloged layout."""
        return tables.ours(self._server.cdc_database, self._comments, [layout.physical]).get(
            layout.physical, ""
        )

    def identity_if_complete(self, layout: Layout) -> str:
        """Empty if any of a cataloged layout's tables must be made or altered first."""
        comments, columns = self._comments, self._columns
        complete = all(
            comments.get(name, "").startswith(tables.OURS)
            and tables.wanted_types(layout, name).items() <= columns[name].items()
            for name in tables.family(layout)
        )
        return comments[layout.physical].removeprefix(tables.OURS) if complete else ""

    def tag_lists(self, tables: Collection[str]) -> suppressed.TagLists:
        if self._tag_lists is None:
            return suppressed.tag_lists(self._server, tables, {})
        return {name: tags for name, tags in self._tag_lists.items() if name[0] in tables}

    def forgotten(self, tables: Collection[str]) -> int:
        """Returns how many entries the lists of these tables have."""
        return sum(each.entries for each in self.tag_lists(tables).values())

    def later_baselines(self, shadow: Layout) -> list[str]:
        """Returns those that were saved for earlier generations since this one was begun."""
        return self._later_baselines.get((shadow.table, shadow.generation), [])

    def progress(self, name: str, table_id: str) -> dict[ledger.Place, LedgerState]:
        return self._progress.get((name, table_id), {})

    def last_by_lsn(self, table_id: str, partition: ledger.Place) -> int:
        return self._last_by_lsn.get((table_id, partition), -1)

    def open_conditions(self, name: str) -> list[Condition]:
        return [each for each in self._conditions if each.table == name]

    def epochs(self, name: str) -> dict[ledger.Place, int]:
        return {place: mark.epoch for place, mark in self._last_marks[name].items()}

    def marks_from(self, name: str, starts: dict[ledger.Place, int]) -> dict[ledger.Place, list[Mark]]:
        """As `ledger.marks_from`. It asks ClickHouse only for partitions that have a mark ahead, or had none."""
        last = self._last_marks[name]
        asked = {
            place: start for place, start in starts.items() if place not in last or last[place].offset > start
        }
        passed = {place: [last[place]._replace(offset=starts[place])] for place in starts.keys() - asked}
        return passed | ledger.marks_from(self._server, name, asked)

    def open_letters(self, layout: Layout) -> dict[ledger.Place, dead_letters.Tally]:
        return self._dead_letters.get((layout.table, layout.generation), {})

    @cached_property
    def _views_and_catalog(self) -> tuple[dict[str, str], dict[str, list[dict[str, Any]]]]:
        # Views first: a rebuild changes the catalog and then them, so an older one is never put back.
        names = [view for name in self._names for view in views.view_names(name, history=True)]
        found = tables.whole_comments(self._server, self._server.database, [*names, views.FRESHNESS])
        return found, catalog.entries(self._server, self._names)

    @cached_property
    def _stored(self) -> list[str]:
        """The names that the cataloged tables may have."""
        _, entries = self._views_and_catalog
        physical = {row["physical"] for rows in entries.values() for row in rows}
        return [name + suffix for name in sorted(physical) for suffix in tables.SUFFIXES]

    @cached_property
    def _comments(self) -> dict[str, str]:
        return (
            tables.whole_comments(self._server, self._server.cdc_database, self._stored)
            if self._stored
            else {}
        )

    @cached_property
    def _columns(self) -> dict[str, dict[str, str]]:
        return tables.column_types(self._server, self._stored) if self._stored else {}

    @cached_property
    def _later_baselines(self) -> dict[tuple[str, int], list[str]]:
        return fingerprints.saved_since(self._server, self._names)

    @cached_property
    def _progress(self) -> dict[tuple[str, str], dict[ledger.Place, LedgerState]]:
        return ledger.progress_by_table(self._server, self._group, self._names, migrated=True)

    @cached_property
    def _last_by_lsn(self) -> dict[tuple[str, ledger.Place], int]:
        return ledger.last_by_lsn(self._server, self._names)

    @cached_property
    def _conditions(self) -> list[Condition]:
        return conditions.open_conditions(self._server)

    @cached_property
    def _last_marks(self) -> dict[str, dict[ledger.Place, Mark]]:
        return ledger.last_marks(self._server, self._names)

    @cached_property
    def _dead_letters(self) -> dead_letters.Tallies:
        return dead_letters.tallies(self._server, self._names)
