"""Finds the drift of a config's tables, and keeps it in ClickHouse, where `freshness` shows it."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import psycopg
from msgspec.structs import replace

from pipeline.clickhouse import catalog, conditions, freshness, restarts
from pipeline.clickhouse.condition_kinds import DRIFT, HISTORY_UNSURE, gap_notices
from pipeline.clickhouse.failures import Missing
from pipeline.clickhouse.migrations import migrate
from pipeline.clickhouse.server import Server
from pipeline.config.settings import Config
from pipeline.errors import Problem
from pipeline.events.names import match_columns
from pipeline.privacy.rules import Drop
from pipeline.rows.layout import changes_source, rule_of
from pipeline.source import zone
from pipeline.source.connector_settings import SourceTable, signal_table
from pipeline.source.fingerprint import read_fingerprints
from pipeline.source.slot_readers import slot_readers
from pipeline.tools.init.plumbing import is_ignored
from pipeline.tools.sync import baselines, column_ages, reused
from pipeline.tools.sync.baselines import Baseline, Known
from pipeline.tools.sync.changes import Drift, Repair
from pipeline.tools.sync.columns import unlisted_at_first
from pipeline.tools.sync.survey import Survey, has_other_wal, survey
from pipeline.tools.sync.tables import table_drift

NEW_TABLE = "the table is new, and is not copied"
CURE = DRIFT.cure
UNCAPTURED = "for a while, its changes were not captured"


@dataclass
class Inspection:
    survey: Survey
    tables: dict[str, Drift]  # every table of the config
    new_tables: list[SourceTable]

    @property
    def words(self) -> dict[str, list[str]]:
        found = {name: drift.words for name, drift in self.tables.items() if drift.words}
        return found | {".".join(source): [NEW_TABLE] for source in self.new_tables}

    def cure(self, name: str) -> str:
        """The command that mends a table's drift, or what a person must do first."""
        drift = self.tables.get(name)
        if drift and drift.cures:
            return " ".join(drift.cures)
        if drift is None or drift.new or drift.unfit or drift.inherited:
            return f"Run `brew-cdc sync --accept {shlex.quote(name)}`, and read the rules that it proposes."
        return DRIFT.cure


def find_drift(config: Config, server: Server, postgres: psycopg.Connection) -> dict[str, list[str]]:
    """What changed, by table; a new table is under its schema and name. It only reads Postgres.

    Where the ClickHouse user may, it also stores what it found, and a baseline for a table that has none. And
    it halts a table in which a column has taken the name, and so the rule, of another. It changes no row.
    """
    return look(config, server, postgres).words


def look(config: Config, server: Server, postgres: psycopg.Connection) -> Inspection:
    before = column_ages.moment(postgres)
    found = inspect(config, server, postgres)
    with suppress(Problem):
        with suppress(Missing):  # before the look is recorded, which renews trust
            if not config.postgres.direct:
                restarts.note(server, config, slot_readers(postgres, config.connect.slot))
        _record(server, found)
        column_ages.note(server, found.survey, before)
    with suppress(Problem):
        reused.withhold(server, found.survey)
    return found


def inspect(config: Config, server: Server, postgres: psycopg.Connection) -> Inspection:
    seen = survey(config, server, postgres)
    tables = {name: reused.follow(seen, name, table_drift(seen, name)) for name in config.tables}
    if not config.postgres.direct and (connect_zone := zone.other_zone(postgres)):
        for name, drift in tables.items():
            _follow_zone(seen, name, connect_zone, drift)
    return Inspection(seen, tables, _new_tables(seen))


def _follow_zone(seen: Survey, name: str, connect_zone: str, drift: Drift) -> None:
    """As after a gap, the table is compared once that has ended."""
    table, now = seen.config.tables[name], seen.fingerprints.get(name)
    if table.envelope == "outbox" or not (relation := now and seen.relations.get(now.source)):
        return
    entries = {field: entry for entry, field in match_columns(table, relation.columns).items()}
    if shifted := [
        field
        for field, column in relation.columns.items()
        if zone.depends_on_zone(column.spelled, column.type)
        and not isinstance(rule_of(table, entries.get(field, "")), Drop)
    ]:
        words = f"Kafka Connect runs in the time zone {connect_zone}, which changes the values of {', '.join(shifted)}"
        drift.note(words, Repair.COMPARE, zone.CURE)
        drift.unsent = True


def _record(server: Server, found: Inspection) -> None:
    """As of when it was found, so that it never overwrites what a later look has stored."""
    seen, words = found.survey, found.words
    if not seen.started:
        return
    # First, since the next baseline no longer shows the gap.
    _distrust_histories(
        server, found, {name: _gap(seen, name, drift) for name, drift in found.tables.items()}
    )
    moved = {name: _next_baseline(seen, name, drift) for name, drift in found.tables.items()}
    known = _known(seen, words, {})
    baselines.save(
        server,
        seen.config,
        {seen.place(name): each for name, each in moved.items() if each and each != seen.baselines.get(name)},
        None if known == seen.known else known,
    )
    # A config that still names the table's former source may have stored one too.
    stored = {each.table for each in conditions.open_conditions(server, kind=DRIFT)} & found.tables.keys()
    repaired = stored.union(seen.known.reported if seen.known else ()) - words.keys()
    conditions.add(
        server, (DRIFT.of(name, "; ".join(own), found.cure(name)) for name, own in words.items()), seen.at
    )
    conditions.close(server, (DRIFT.of(name, "") for name in repaired), seen.at)
    conditions.note(server, conditions.Milestone.LOOKED, found.tables, seen.at)


def _gap(seen: Survey, name: str, drift: Drift) -> str:
    """Says why some of a table's changes may never arrive; empty if nothing shows that."""
    before, now = seen.baselines.get(name), seen.fingerprints.get(name)
    if drift.uncaptured:
        return "; ".join(drift.words)
    if before and now and has_other_wal(before, now):
        return "Postgres has failed over or was restored"
    return "its place in the publication has changed" * bool(
        before and now and before.published != now.published
    )


def _distrust_histories(server: Server, found: Inspection, causes: Mapping[str, str]) -> None:
    """Ends trust in each outbox or history that has a cause. One that is being set up or moved has missed nothing."""
    seen = found.survey
    for name, baseline in seen.baselines.items():
        if (
            causes.get(name)
            and (live := seen.live(name))
            and (notices := gap_notices(live, seen.config.tables[name], causes[name]))
            and baseline.published
            and not found.tables[name].moves
            and not conditions.open_conditions(server, name, HISTORY_UNSURE)
            and freshness.read(server).get(name, freshness.Freshness()).begun
            # A move gives it the other source's baseline just before the catalog tells of the move.
            and not changes_source(catalog.load(server, name).live or live, seen.config.tables[name])
        ):
            conditions.add(server, notices)


def confirm(server: Server, found: Inspection, name: str) -> None:
    """For a table whose rows were found equal after `found` was read. Call `find_drift` after it."""
    seen, drift = found.survey, found.tables[name]
    if drift.config_fits and not drift.unsent and name in seen.fingerprints:
        if drift.repair >= Repair.COMPARE:
            conditions.note(server, conditions.Milestone.MENDED, [name])
        baselines.save(server, seen.config, {seen.place(name): Baseline.of(seen.fingerprints[name])})


def mark_gap(server: Server, found: Inspection, tables: Collection[str], missed: str = "") -> None:
    """The tables count as drifted until they are compared or loaded.

    `missed` says why whole changes may be lacking. Without it the gap may be one column's, which a history outlasts.
    """
    seen, marked = found.survey, {}
    names = seen.fingerprints.keys() & tables
    outboxes = (name for name in names if seen.config.tables[name].envelope == "outbox")
    _distrust_histories(server, found, dict.fromkeys(tables if missed else outboxes, missed or UNCAPTURED))
    for name in names:
        fallback = seen.fingerprints[name] if found.tables[name].config_fits else None
        if baseline := seen.baselines.get(name, fallback):
            marked[seen.place(name)] = Baseline.of(baseline, "gap")
    baselines.save(server, seen.config, marked)


def excuse_publication(server: Server, postgres: psycopg.Connection, before: Inspection) -> None:
    """After sync's own SQL. To publish a first partitioned table alters the publication of all the others."""
    seen, moved = before.survey, {}
    staying = [name for name in seen.baselines if not before.tables[name].moves]
    for name, now in read_fingerprints(postgres, seen.config, staying).items():
        baseline, then = seen.baselines[name], seen.fingerprints.get(name)
        if then and then.published and baseline.published == then.published != now.published:
            moved[seen.place(name)] = replace(baseline, published=now.published)
    baselines.save(server, seen.config, moved)


def before_new_connector(server: Server, found: Inspection, tables: Collection[str], snapshot: bool) -> None:
    """A new slot begins at the present. Its snapshot makes a first copy right, but removes no row of an old one."""
    seen, first, left_out = found.survey, {}, {}
    migrate(server)
    # A worker that started first has made the tables, but they are as empty as if it had not.
    filled = {name for name, each in freshness.read(server).items() if name in tables and not each.is_empty}
    mark_gap(server, found, filled, UNCAPTURED)
    for name in seen.fingerprints.keys() & tables:
        if name not in filled and found.tables[name].config_fits:
            first[seen.place(name)] = Baseline.of(seen.fingerprints[name], "" if snapshot else "assumed")
            columns = [column.name for column in seen.fingerprints[name].columns]
            listed = match_columns(seen.config.tables[name], columns).values()
            left_out[name] = frozenset(columns).difference(listed)
    reported = seen.known.reported if seen.known else ()
    baselines.save(server, seen.config, first, _known(seen, reported, left_out))


def _next_baseline(seen: Survey, name: str, drift: Drift) -> Baseline | None:
    """A harmless change moves it on. A gap stays in it, since Postgres will not show it any more."""
    baseline, now = seen.baselines.get(name), seen.fingerprints.get(name)
    if now is None or drift.moves or not (baseline or seen.live(name)):
        return None
    if drift.unsent and (baseline or drift.config_fits):
        return Baseline.of(baseline or now, "gap")
    if drift.config_fits and drift.repair == Repair.NOTHING:
        return Baseline.of(now, baseline.doubt if baseline else "assumed")
    return None


def _known(seen: Survey, reported: Collection[str], left_out: Mapping[str, frozenset[str]]) -> Known:
    copied = {each.source for each in seen.fingerprints.values()}
    known = seen.known or Known(frozenset(seen.relations.keys() - copied), frozenset(seen.names))
    oids = {oid for each in (*seen.fingerprints.values(), *seen.baselines.values()) for oid in each.parts}
    first = {name: unlisted_at_first(seen, name) for name in seen.config.tables if seen.live(name)}
    columns = first | dict(left_out) | known.columns
    return Known(known.names, (known.oids | oids) & frozenset(seen.names), columns, frozenset(reported))


def _new_tables(seen: Survey) -> list[SourceTable]:
    """One that was copied before, as a table or as a partition, was set aside and is not new."""
    if seen.known is None:
        return []
    config = seen.config
    sources = {table.source_table(name) for name, table in config.tables.items()}
    parts = {oid for each in seen.baselines.values() for oid in each.parts}
    old = {seen.names.get(oid) for oid in seen.known.oids | parts} | seen.known.names
    old |= {*sources, signal_table(config)}
    schemas = _watched_schemas(sources, seen.relations)
    return [
        source
        for source in seen.relations
        if source not in old and source[0] in schemas and not is_ignored(config, source)
    ]


def _watched_schemas(copied: Iterable[SourceTable], every: Iterable[SourceTable]) -> set[str]:
    """Returns the copied schemas, and those with half or more of the copied tables of one, as a new tenant's has."""
    wanted, present = (defaultdict[str, set[str]](set) for _ in range(2))
    for by_schema, sources in ((wanted, copied), (present, every)):
        for schema, name in sources:
            by_schema[schema].add(name)
    models = set(map(frozenset, wanted.values()))
    alike = (schema for schema, own in present.items() if any(2 * len(own & m) >= len(m) for m in models))
    return {*wanted, *alike}
