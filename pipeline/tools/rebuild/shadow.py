"""What every rebuild does with its new table, its shadow: follows the topic until it is fit to be swapped in."""

from collections.abc import Callable, Collection
from contextlib import closing

from msgspec.structs import replace

from pipeline.clickhouse import catalog, dead_letters, parts, tables, views
from pipeline.clickhouse.erasure import links
from pipeline.clickhouse.erasure.search import sweep
from pipeline.clickhouse.inventory import Inventory
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import literal, literals
from pipeline.config.tables import TableSettings
from pipeline.errors import BadUsage, Halt
from pipeline.rows.layout import Layout, new_layout
from pipeline.tools.erasure.unread import follow_unread_key_changes
from pipeline.worker.backfill import Backfill
from pipeline.worker.connections import Connections
from pipeline.worker.direct.follower import SlotBackfill

ShowProgress = Callable[[str, int, int], None]  # the phase, how much of it is done, and how much there is


class BaseRebuild:
    connections: Connections
    table: str
    force: bool

    def _follow(self, planned: Layout, report: ShowProgress) -> None:
        """From now on the topic fills this generation."""
        self.report = report
        self._prepared = False
        self._planned = planned
        self._swept = "", 0
        # These are as of the last `prepare`.
        self.layout = planned
        self.old: Layout | None = None
        self.fence = "0"

    def _last_check(self, inventory: Inventory) -> None:
        """May raise, to keep the new table from being swapped in."""

    def _open(self) -> closing[Backfill] | closing[SlotBackfill]:
        return closing(Backfill(self.connections, self.table, self._planned))

    def _catch_up(
        self, backfill: Backfill | SlotBackfill, phase: str, inventory: Inventory | None = None
    ) -> None:
        """Stores the events up to the topic's present end."""
        backfill.look_at_ends(inventory)
        while left := backfill.step():
            starts = backfill.target.layout.starts
            done = sum(at.offset - starts.get(p.in_catalog, 0) for p, at in backfill.checkpoints.items())
            self.report(phase, done, done + left)

    def prepare(self, inventory: Inventory) -> None:
        """Catches up and checks the new table. It may then be swapped in for as long as `fence` holds."""
        server, config = self.connections.server, self.connections.config
        direct = config.postgres.direct
        phase = "Catching up" if self._prepared or direct else "Reading the topic"
        with self._open() as backfill:
            self._catch_up(backfill, phase, inventory)
            while (target := backfill.target).id and target.suppressed:
                if self._swept == (target.id, target.suppressed):
                    break
                sweep(config, target)
                self._swept = target.id, target.suppressed
                self._catch_up(backfill, phase)
            if not self._prepared:
                follow_unread_key_changes(self.connections, target)
            if not target.is_as_in(inventory):
                inventory = Inventory.take(server, config, [self.table])
            self.old = inventory.generations(self.table).live
            if not target.id and (self.old is None or self.old.ready):
                raise BadUsage(
                    f"No event has told the type of {self.table}'s key. Add its type to the config."
                )
            if self.old and backfill.dead_letters and not self.force:
                self._refuse_to_lose_rows(backfill, self.old)
            if self.old and target.id and target.layout.from_snapshot:
                links.carry_over(server, self.old, target.layout)
            self.layout, self.fence = target.layout, backfill.fence()
        self._last_check(inventory)
        self._prepared = True

    def _refuse_to_lose_rows(self, backfill: Backfill | SlotBackfill, old: Layout) -> None:
        server, new = self.connections.server, backfill.target.layout
        more = backfill.dead_letters - len(dead_letters.load(server, old))
        # A load may fill a table that has never had those rows, and their dead letters say that it lacks them.
        if more > 0 and not (new.cuts and _rows(server, new) >= _rows(server, old)):
            raise Halt(
                "rebuild-dead-letters",
                f"{more} more {'rows' if new.cuts else 'events'} are unusable than before, so the new table of "
                f"{self.table} would lack rows: {reasons(dead_letters.load(server, new))}.",
                "Fix the config and rebuild again, or add --force.",
            )


def next_layout(name: str, settings: TableSettings, generations: catalog.Generations) -> Layout:
    """An empty next generation. It keeps the live one's history setting, and what that knows of the same stream."""
    layout = new_layout(name, settings, generations.layouts[-1].generation + 1 if generations.layouts else 1)
    if (live := generations.live) and live.stream == settings.stream:
        layout = replace(layout, wrapped=live.wrapped, unwrapped=live.unwrapped, moves=live.moves)
    return replace(layout, history=bool(live and live.history))


def has_new_dead_letters(server: Server, shadow: Layout) -> bool:
    """It may have been refused for them, and their cause mended since, so it is not resumed."""
    live = catalog.load(server, shadow.table).live
    return len(dead_letters.load(server, shadow)) > (len(dead_letters.load(server, live)) if live else 0)


def missed_forgotten(server: Server, shadow: Layout, parents: Collection[str]) -> bool:
    """Since it was begun, more rows of these tables have turned out to be forgotten."""
    own = f"table = {literal(shadow.table)} AND generation = {shadow.generation}"
    since = f"at > (SELECT min(at) FROM {server.cdc}.catalog WHERE {own})"
    return bool(parents) and parts.has_row(
        server, "suppressed", f"table IN ({literals(parents)}) AND {since}"
    )


def reasons(letters: list[dead_letters.DeadLetter]) -> str:
    return ", ".join(
        sorted({f"{each.reason} in {each.column!r}" if each.column else each.reason for each in letters})
    )


def _rows(server: Server, layout: Layout) -> int:
    if not tables.identity(server, layout):
        return 0
    return int(server.value(f"SELECT count() FROM ({views.live_rows(server, layout, whole=True)})"))
