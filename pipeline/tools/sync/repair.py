"""Makes one table's copy right, by the cheapest means that is safe."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import psycopg
from psycopg import sql

from pipeline.clickhouse import catalog, conditions, dead_letters, freshness, sharded_views, tables, views
from pipeline.clickhouse.barrier import READERS_SECONDS
from pipeline.clickhouse.inventory import Inventory
from pipeline.clickhouse.purge import drop_generation, drop_retired
from pipeline.clickhouse.upkeep import keep_up
from pipeline.common.side_by_side import side_by_side
from pipeline.common.wording import counted
from pipeline.errors import Unavailable
from pipeline.rows.layout import Layout
from pipeline.source.fingerprint import Fingerprint, read_fingerprints
from pipeline.tools import redesign
from pipeline.tools.rebuild.direct import rebuild_from_postgres
from pipeline.tools.sync import column_ages, defaults, drift
from pipeline.tools.sync.changes import Repair
from pipeline.tools.sync.plan import Action
from pipeline.tools.verify.catch_up import PATIENCE_SECONDS, RESTART_SECONDS
from pipeline.tools.verify.run import Request, verify
from pipeline.worker.connections import Connections

Progress = Callable[[str, str, int, int | None], None]  # the table, the phase, done, and of how much


@dataclass
class Repairer:
    connections: Connections  # under the planned config
    postgres: psycopg.Connection
    planned: dict[str, Fingerprint]
    edited: drift.Inspection  # under the config as it is written now
    progress: Progress
    _replaced: dict[str, float] = field(default_factory=dict)  # with the time to drop each one's old table

    def repair_in_place(self, name: str, action: Action, filled: list[str], *, resent: bool) -> str:
        """Carries out the action for one table, and returns what it did in words. Empty if it must be loaded.

        If the table is `resent`, the connector may have left the `filled` columns out of some events.
        """
        self.drop_replaced(wait=False)
        if action != "load":
            if action != "design":
                self._refuse_changed([name])
            # More may have happened since the plan was made, such as a new slot.
            only_new = action == "fill" and self.edited.tables[name].repair <= Repair.FILL
            backfilled = only_new and not resent and self._backfill(name, filled)
            done = redesign.carry_out(self.connections.under(self.edited.survey.config), name)
            live = catalog.load(self.connections.server, name).live
            history = bool(live and live.history)
            if redesign.taken_now(self.connections.server, name):
                return self._take_null_rows(name, history)
            if action == "design":
                return done
            if backfilled or (only_new and live and self._are_null(live, filled)):
                self._confirm(name)
                return "added its new columns"
            if history or (action == "compare" and not self._is_unfilled(name)):
                return self._compare(name, history)
        return ""

    def drop_replaced(self, *, wait: bool) -> None:
        """Old tables outlast the queries that may still open them. Meanwhile, the next table is repaired."""
        for name, due in list(self._replaced.items()):
            if wait or due < time.monotonic():
                time.sleep(max(0, due - time.monotonic()))
                drop_retired(self.connections.server, name)
                del self._replaced[name]

    def load(self, names: list[str]) -> dict[str, str]:
        """Loads these tables together, and returns what came of each in words."""
        server, label = self.connections.server, names[0] + f" and {len(names) - 1} more" * (len(names) > 1)

        def live_generations() -> dict[str, int]:
            found = Inventory(server, names)
            return {name: live.generation for name in names if (live := found.generations(name).live)}

        def report(phase: str, done: int, total: int) -> None:
            if phase == "Starting":  # also when it begins again, after DDL
                self._refuse_changed(names)
                if not replaced.items() <= live_generations().items():
                    raise Unavailable(
                        "Another command has rebuilt it meanwhile.", "Run `brew-cdc sync` again."
                    )
            self.drop_replaced(wait=False)
            self.progress(label, phase, done, total or None)

        replaced = live_generations()
        lives = rebuild_from_postgres(self.connections, names, report, drops_old=False)
        self._replaced |= dict.fromkeys(replaced, time.monotonic() + READERS_SECONDS)
        tallies, done = Inventory(server, names), {}
        are_fast = side_by_side(partial(keep_up.is_current, server), lives)
        for live, is_fast in zip(lives, are_fast, strict=True):
            letters = sum(each.letters for each in tallies.open_letters(live).values())
            lacking = f", with {counted(letters, 'dead letter')}: see `brew-cdc dlq list`"
            slow = "" if is_fast else redesign.settle(server, live.table)
            done[live.table] = "loaded" + lacking * bool(letters) + slow
        return done

    def _backfill(self, name: str, columns: list[str]) -> bool:
        seen, progress = self.edited.survey, partial(self.progress, name)
        return defaults.backfill(self.connections, self.postgres, seen, name, columns, progress)

    def _take_null_rows(self, name: str, history: bool) -> str:
        """Postgres has the rows of those dead letters whose events Kafka lacks."""
        if not history:
            return ""
        letters = redesign.taken_now(self.connections.server, name)
        done = self._compare(name, history)
        if live := catalog.load(self.connections.server, name).live:
            dead_letters.remove(self.connections.server, live, letters)
        return done

    def _refuse_changed(self, names: list[str]) -> None:
        """The rules were fitted to the columns that the plan saw."""
        now = read_fingerprints(self.postgres, self.connections.config, names)
        if any(
            name not in now or _shape(now[name]) != _shape(self.planned.get(name, now[name]))
            for name in names
        ):
            raise Unavailable("It has changed again since the plan was made. Run `brew-cdc sync` again.")

    def _compare(self, name: str, history: bool) -> str:
        """Empty if it must be loaded."""
        request = Request(
            0,
            PATIENCE_SECONDS,
            False,
            lambda _: True,
            lambda _: partial(self.progress, name),
            keeps_drift=False,
            restart_seconds=RESTART_SECONDS
            if history
            else defaults.RESTART_SECONDS,  # a load would end a history
        )
        [verdict] = verify(self.edited.survey.config, [name], request)
        if not verdict.exit_code:
            self._confirm(name)
            return f"repaired {counted(verdict.repaired, 'row')}" if verdict.repaired else "it is equal"
        if history:
            cause = " ".join(line.strip() for line in verdict.details())
            raise Unavailable(
                f"Its comparison ended as {cause}", "A load would repair it, but end its history."
            )
        return ""

    def _confirm(self, name: str) -> None:
        self.edited.tables[name].inherited.clear()  # the plan has judged them
        drift.confirm(self.connections.server, self.edited, name)

    def _are_null(self, live: Layout, columns: list[str]) -> bool:
        """On both sides. The stored table has the columns by now, so a worker stores every later value, or halts."""
        name, seen = live.table, self.edited.survey
        # A backfill that gave up may have left its default, also for changes that are yet to be stored.
        if (
            live.defaults
            or column_ages.may_reuse_a_name(seen, name, columns)
            or defaults.has_values(self.connections.server, live, seen.config.tables[name], columns)
        ):
            return False
        tests = (sql.SQL("{} IS NOT NULL").format(sql.Identifier(column)) for column in columns)
        return not self._has_row(name, sql.SQL(" OR ").join(tests))

    @cached_property
    def _freshness(self) -> dict[str, freshness.Freshness]:
        return freshness.read(self.connections.server)

    def _is_unfilled(self, name: str) -> bool:
        found = self._freshness.get(name)
        return (not found or found.is_empty) and self._has_row(name, sql.SQL("true"))

    def _has_row(self, name: str, condition: sql.Composable) -> bool:
        """True also where that is not known soon."""
        source = sql.Identifier(*self.planned[name].source)
        try:
            with self.postgres.transaction():
                self.postgres.execute(
                    "SET LOCAL lock_timeout = '1s'; SET LOCAL statement_timeout = '30s'; SET LOCAL row_security = off"
                )
                query = sql.SQL("SELECT FROM {} WHERE {} LIMIT 1").format(source, condition)
                return bool(self.postgres.execute(query).rowcount)
        except (psycopg.errors.LockNotAvailable, psycopg.errors.QueryCanceled):
            return True


def drop_copy(connections: Connections, name: str) -> None:
    """Its entry in the catalog stays, so that a later table of this name begins a new generation."""
    server = connections.server
    layouts = catalog.load(server, name).layouts
    names = views.view_names(name, any(layout.history for layout in layouts))
    for view in tables.comments(server, server.database, names):
        sharded_views.drop_view(server, view)
    for layout in layouts:
        drop_generation(server, layout)
        dead_letters.remove_all(server, layout)
    conditions.close(server, conditions.open_conditions(server, name))


def _shape(fingerprint: Fingerprint) -> object:
    columns = [(each.number, each.name, each.type, each.modifier) for each in fingerprint.columns]
    return fingerprint.oid, columns, fingerprint.key
