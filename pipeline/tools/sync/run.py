"""One run of `sync`. Its order makes it safe to interrupt: a table stays drifted until its last step is done."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import psycopg

from pipeline.clickhouse import fingerprints
from pipeline.clickhouse.migrations import migrate
from pipeline.clickhouse.server import Server
from pipeline.errors import BadUsage, Fatal, Problem
from pipeline.source import replication, snapshot
from pipeline.source.connection import postgres_connection
from pipeline.source.setup import printable
from pipeline.tools.check import source_faults
from pipeline.tools.init.init import ConfigFile
from pipeline.tools.sync import capture, direct, drift, editing, publishing, restarts, reused
from pipeline.tools.sync.plan import SyncPlan
from pipeline.tools.sync.planner import Planner, SyncOptions
from pipeline.tools.sync.publishing import Publishing
from pipeline.tools.sync.repair import Progress, Repairer, drop_copy
from pipeline.worker.connections import Connections

_WORKERS_SECONDS = 5  # for them to let go of a table that has left the config
_SKIPPED = "the connector has stepped over a change that it could not send"


@dataclass
class SyncResult:
    failed: dict[str, str] = field(default_factory=dict)  # by table, why
    sql: list[str] = field(default_factory=list)  # for somebody with more rights
    troubles: list[str] = field(default_factory=list)
    drift: dict[str, list[str]] = field(default_factory=dict)  # what is left


@dataclass
class Sync:
    file: ConfigFile
    server: Server
    postgres: psycopg.Connection
    say: Callable[[str], None]
    progress: Progress

    def plan(self, options: SyncOptions) -> SyncPlan:
        if not options.unattended:  # the watch does that less often
            source_faults.review(self.file.config, self.server)
        found = drift.look(self.file.config, self.server, self.postgres)
        restarts.clear_idle_tables(self.server, found.survey)
        return Planner(self.file, self.server, self.postgres, found, options).plan()

    def carry_out(self, plan: SyncPlan) -> SyncResult:
        outcome = SyncResult(troubles=list(plan.troubles))
        migrate(self.server)
        if not plan.found.survey.started:  # what is there now must not count as new later
            drift.look(self.file.config, self.server, self.postgres)
        reused.blank(self.server, plan.found.survey)
        self._write(plan.text)
        ready = self._publish(plan, outcome)
        ready = self._capture(plan, ready, outcome)
        if plan.slot and ready:
            self.progress("", plan.slot.rstrip("."), 0, None)
            direct.renew_slot(self.postgres, plan.config)
        connections = Connections(plan.config)
        left_to_workers = self._move(plan, connections, sorted(ready.intersection(plan.moves)))
        if plan.connectors:  # before the repairs, which then also answer for a fault that has just ended
            source_faults.review(self.file.config, self.server)
        edited = drift.inspect(self.file.config, self.server, self.postgres)
        planned = plan.found.survey.fingerprints
        repairer = Repairer(connections, self.postgres, planned, edited, self.progress)
        for names in plan.turns(ready - left_to_workers):
            done = self._repair(plan, repairer, names, outcome)
            for name, words in done.items():
                self.say(f"{name}: {words}.")
            if plan.config.postgres.direct:  # the slot keeps only configured tables' changes
                self._add_tables(plan, set(done))
        self._add_tables(plan, ready - outcome.failed.keys())
        repairer.drop_replaced(wait=True)
        self._drop_tables(connections, [name for name, step in plan.steps.items() if step.action == "drop"])
        found = drift.find_drift(self.file.config, self.server, self.postgres)
        outcome.drift = {name: words for name, words in found.items() if name not in left_to_workers}
        return outcome

    def _repair(
        self, plan: SyncPlan, repairer: Repairer, names: list[str], outcome: SyncResult
    ) -> dict[str, str]:
        """Carries out these tables' steps, and returns what was done to each, in words."""
        done, planned = {}, plan.found.survey.fingerprints
        for name in names:
            action, resent = plan.steps[name].action, any(name in work.tables for work in plan.connectors)
            with _noting(outcome, name):
                if action in ("fill", "compare") and name in planned:
                    reused.review(self.server, self.postgres, plan.config, name, planned[name], resent=resent)
                filled = plan.found.tables[name].filled if name in plan.found.tables else []
                done[name] = repairer.repair_in_place(name, action, filled, resent=resent)
        if len(due := [name for name, words in done.items() if not words]) > 1:
            with _noting(SyncResult(), ""):  # then each is tried alone, to tell whose fault it is
                done |= repairer.load(due)
        for name in (name for name in due if not done[name]):
            with _noting(outcome, name):
                done |= repairer.load([name])
        return {name: words for name, words in done.items() if words}

    def _move(self, plan: SyncPlan, connections: Connections, names: list[str]) -> set[str]:
        """Returns the moved tables that need only a comparison, which takes a worker of the new source."""
        if not names:
            return set()
        unchanged = {name for name in names if plan.steps[name].action in ("", "compare")}
        found = drift.inspect(self.file.config, self.server, self.postgres)
        self.progress("", "Waiting for the worker of the old source", 0, None)
        for name in direct.moving(connections, self.postgres, names):
            if (
                name in unchanged
            ):  # only now, or a watch of either source would take the other's publication for a gap
                drift.confirm(self.server, found, name)
        self.say(f"Moved {', '.join(names)}. Restart the workers, which then compare them with Postgres.")
        return unchanged

    def _write(self, text: str) -> None:
        if text != self.file.text:
            if ConfigFile(self.file.path).text != self.file.text:
                raise BadUsage(f"{self.file.path} was changed meanwhile. Run `brew-cdc sync` again.")
            self.file.save(text)
            self.file = ConfigFile(self.file.path)
            self.say(f"Wrote {self.file.path}.")

    def _publish(self, plan: SyncPlan, outcome: SyncResult) -> set[str]:
        """Returns the tables that Postgres is ready to send."""
        names = plan.workable
        if not (plan.sql or plan.unready):
            return set(names)
        replication.require_logical_wal(self.postgres)
        unaltered = drift.inspect(self.file.config, self.server, self.postgres)
        before = Publishing(self.postgres, plan.config, plan.debezium)
        publishing.run(self.postgres, before.statements([], signals=plan.signals))
        # One by one, so that a table that is locked, or is another owner's, holds up no other.
        why = {name: publishing.run(self.postgres, before.statements([name])) for name in plan.unready}
        drift.excuse_publication(self.server, self.postgres, unaltered)
        after = Publishing(self.postgres, plan.config, plan.debezium)
        outcome.sql = list(map(printable, after.statements(plan.unready, signals=plan.signals)))
        for name in plan.unready:
            if not after.is_ready(name):
                cause = why[name] or "It is not published, or may not be read"
                cure = "Run the SQL below." if after.statements([name]) else "`brew-cdc check` says why."
                outcome.failed[name] = f"{cause}. {cure}"
        return set(names) - outcome.failed.keys()

    def _capture(self, plan: SyncPlan, ready: set[str], outcome: SyncResult) -> set[str]:
        """Returns those of them that Debezium sends."""
        config, lost = (
            plan.restricted(ready),
            [w.connector.name for w in plan.connectors if w.kind == "replace"],
        )
        source = capture.Capture(self.postgres, config, plan.found.survey, plan.attended, to_replace=lost)
        try:
            for each in source.needed() if plan.connectors else ():
                found = drift.inspect(self.file.config, self.server, self.postgres)
                missed = {"change": "", "skip": _SKIPPED}.get(each.kind, drift.UNCAPTURED)
                drift.mark_gap(self.server, found, each.tables, missed)
                self.progress("", str(each).rstrip("."), 0, None)
                with restarts.excused(config, self.server, self.postgres, each.connector.slot):
                    outcome.troubles += source.carry_out(each)
                self.say(f"The connector {each.connector.name} is running.")
        except Problem as problem:
            outcome.troubles.append(str(problem))
        for line in source.advice if not set(source.advice) <= set(plan.advice) else ():
            self.say(line)
        if not outcome.troubles or not config.uses_connect:
            return ready
        unsent = source.unsent() & {*plan.steps, *plan.unready}
        outcome.failed |= dict.fromkeys(sorted(unsent), "The connector does not send its changes.")
        return ready - unsent

    def _add_tables(self, plan: SyncPlan, names: set[str]) -> None:
        """Only now, or a worker would give each an empty view."""
        if not plan.drafts:
            return
        self.file = ConfigFile(self.file.path)
        known = self.file.config.tables.keys()
        drafts = [draft for draft in plan.drafts if (draft.name in known) != bool(draft.settings)]
        if drafts := editing.only(drafts, names | known):
            self._write(editing.with_new_tables(self.file.text, self.file.config, drafts))

    def _drop_tables(self, connections: Connections, names: list[str]) -> None:
        if names:
            self._write(editing.without_tables(self.file.text, names))
            time.sleep(_WORKERS_SECONDS)
        for name in names:
            drop_copy(connections, name)
            self.say(f"{name}: its copy is deleted.")


@contextmanager
def syncing(
    file: ConfigFile,
    say: Callable[[str], None],
    progress: Progress,
    *,
    alone: bool,
    server: Server | None = None,
) -> Iterator[Sync]:
    """If `alone`, it first waits for any other sync of this copy, and then reads the config that that left."""
    config = file.config
    if not config.tables:
        raise BadUsage("The config has no tables to sync. Draft them with: brew-cdc init")
    config.secret()
    turn = snapshot.turn(
        config.dsn(), restarts.sync_turn(config), lambda: progress("", "Waiting for another sync", 0, None)
    )
    with turn if alone else nullcontext(), postgres_connection(config.dsn(), patient=alone) as postgres:
        server = server or Server(config.clickhouse)
        if alone and fingerprints.exists(server, "migrations"):  # an upgrade may ask for comparisons
            migrate(server)
        yield Sync(ConfigFile(file.path) if alone else file, server, postgres, say, progress)


@contextmanager
def _noting(outcome: SyncResult, table: str) -> Iterator[None]:
    """One table's failure holds up no other."""
    try:
        yield
    except Fatal:
        raise
    except Problem as problem:
        outcome.failed[table] = str(problem)
