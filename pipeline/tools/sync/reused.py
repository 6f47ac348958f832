"""A column that has taken another's name: stops its values, takes back those that were stored, and lets it pass."""

from itertools import product

import psycopg
from msgspec.structs import replace

from pipeline.clickhouse import barrier, catalog, conditions, fingerprints, ledger, parts, tables
from pipeline.clickhouse.condition_kinds import BLANKING
from pipeline.clickhouse.conditions import Milestone
from pipeline.clickhouse.erasure.erase import restart_copy
from pipeline.clickhouse.freshness import SKEW_SECONDS
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifier, literal
from pipeline.clickhouse.upkeep.erasing import empty_settled
from pipeline.config.settings import Config
from pipeline.errors import Unavailable
from pipeline.events.lineage import Lineage, Reuse
from pipeline.events.names import match_columns
from pipeline.privacy.rules import reveals
from pipeline.rows.layout import Column, Layout, rule_of
from pipeline.source.column_numbers import taken_over
from pipeline.source.fingerprint import Fingerprint, read_fingerprints
from pipeline.tools.sync.changes import Drift, Repair
from pipeline.tools.sync.survey import Survey


def follow(survey: Survey, name: str, drift: Drift) -> Drift:
    """Adds what events have shown, and which columns nobody has given a rule."""
    live, now = survey.live(name), survey.fingerprints.get(name)
    if not (live and now):
        return drift
    table, before = survey.config.tables[name], _baseline(survey, name)
    fields = match_columns(table, [column.name for column in now.columns])
    numbers = {column.name: column.number for column in now.columns}
    # A baseline that was merely the first to be seen may be younger than the event.
    proven = {c.name: c.number for c in before.columns} if before and not _is_assumed(survey, name) else {}
    for entry in live.lineage.reused.keys() & fields.keys():
        field = fields[entry]
        if not reveals(rule_of(table, entry)) or entry in _taken_over(survey, name):
            continue
        if proven.get(field) == numbers[field]:
            drift.note(f"events have had the column {field} in another place", Repair.COMPARE)
        else:
            drift.note(f"events show that another column has the name {field} now", Repair.REWRITE)
            if entry not in table.key and entry not in drift.edit.renamed:
                drift.inherited[field] = entry
                drift.replaced.add(field)
    drift.replaced |= {
        fields.get(entry, entry) for entry in _taken_over(survey, name)
    } & drift.inherited.keys()
    return drift


def withhold(server: Server, survey: Survey) -> None:
    """Halts each table in which a name has changed hands. It changes no row."""
    clear = []
    for name in survey.fingerprints:
        if not (live := survey.live(name)):
            continue
        lineage = live.lineage.with_reused(dict.fromkeys(_taken_over(survey, name), Reuse()))
        if lineage != live.lineage:
            catalog.add(server, replace(live, lineage=lineage))
            barrier.wait_for_inserts(server, [name])
        if not lineage.reused:
            clear.append(name)
    conditions.note(server, Milestone.NAMES_HELD, clear, survey.at)


def blank(server: Server, survey: Survey) -> None:
    """Removes what the columns that have taken another's name may have stored. Call `withhold` first."""
    for name in survey.fingerprints:
        if not (live := survey.live(name)):
            continue
        lineage = live.lineage.with_reused(dict.fromkeys(_taken_over(survey, name), Reuse()))
        for column in live.columns:
            reuse = lineage.reused.get(column.name)
            if reuse and reuse.stored and _is_suspect(survey, name, column):
                _blank(server, live, column, reuse)


def review(
    server: Server,
    postgres: psycopg.Connection,
    config: Config,
    name: str,
    seen: Fingerprint,
    *,
    resent: bool = False,
) -> None:
    """For a table that is repaired with no load, once its rules fit the columns that were `seen`. It ends the halt.

    If the table is `resent`, a column that the connector left out may come back, and is then no new one.
    """
    if not (live := catalog.load(server, name).live) or not (live.lineage.reused or resent):
        return
    [(lsn,)] = postgres.execute("SELECT pg_current_wal_lsn() - '0/0'")
    now = read_fingerprints(postgres, config, [name]).get(name)
    if now is None or [(c.number, c.name) for c in now.columns] != [(c.number, c.name) for c in seen.columns]:
        raise Unavailable("It has changed again since the plan was made. Run `brew-cdc sync` again.")
    columns = {column.name: column.number for column in now.columns if not column.generated}
    place = max(ledger.epochs(server, name).values(), default=0), int(lsn)
    lineage = Lineage(live.lineage.reviews + 1, columns, place, len(live.shapes))
    catalog.add(server, replace(live, lineage=lineage))


def _baseline(survey: Survey, name: str) -> Fingerprint | None:
    before, now = survey.baselines.get(name), survey.fingerprints[name]
    return before if before and (before.oid, before.system) == (now.oid, now.system) else None


def _is_assumed(survey: Survey, name: str) -> bool:
    return survey.baselines[name].doubt == "assumed"


def _taken_over(survey: Survey, name: str) -> set[str]:
    live, before, table = survey.live(name), _baseline(survey, name), survey.config.tables[name]
    if not (live and before) or table.envelope == "outbox":
        return set()
    return taken_over(live, table, before, {c.name: c.number for c in survey.fingerprints[name].columns})


def _is_suspect(survey: Survey, name: str, column: Column) -> bool:
    """Not if Postgres's catalog shows that the events have misled. A key cannot be blanked: only a load ends it."""
    live = survey.live(name)
    cleared = _baseline(survey, name) and not _is_assumed(survey, name)
    is_key = live is not None and column.physical in live.key
    return not is_key and (column.name in _taken_over(survey, name) or not cleared)


def _since_reuse(server: Server, layout: Layout, reuse: Reuse) -> str:
    """A condition for the changes in a history that may have been made since the name changed hands."""
    own = f"table = {literal(layout.table)}"
    held = conditions.last(server, Milestone.NAMES_HELD, layout.table)
    if not held and reuse.place != Reuse().place:  # events have shown where it began
        return f"(_epoch, _lsn) >= {reuse.place}"
    # With no earlier look, the baseline that shows the change says when the name last held.
    baselines = f"{server.table(fingerprints.TABLE)} FINAL WHERE {own} AND generation <= {layout.generation}"
    held = held or server.value(f"SELECT toUnixTimestamp(max(at)) FROM {baselines}")
    return f"toUnixTimestamp64Second(_changed_at) NOT BETWEEN 1 AND {held - SKEW_SECONDS}"


def _blank(server: Server, layout: Layout, column: Column, reuse: Reuse) -> None:
    """Sets the column to NULL in recent history, and in all rows: its other values are of a column that is gone."""
    name = identifier(column.physical)
    blank, holding = f"defaultValueOfArgumentType({name})", {}
    for table in tables.comments(server, server.cdc_database, tables.family(layout)):
        condition = f"ifNull({name} != {blank}, {name} IS NOT NULL)"
        if table.endswith(tables.HISTORY):
            condition += f" AND {_since_reuse(server, layout, reuse)}"
        if parts.has_row(server, table, condition):
            holding[table] = condition
    # It stands until the settled table is emptied too, so that the next look ends what a killed one began.
    cause = f"The values of {column.name!r}, whose name was reused, are being removed."
    notice = BLANKING.of(layout.table, cause, place=(column.physical, -1))
    if holding or notice in conditions.open_conditions(server, layout.table):
        conditions.warn(server, notice)
        for shard, (table, condition) in product(server.shards, holding.items()):
            parts.mutate(
                shard,
                table,
                f"ALTER TABLE {shard.table(table)} UPDATE {name} = {blank} WHERE {condition}",
                everywhere=True,
            )
        restart_copy(server, layout.table)
        empty_settled(server, layout)
        conditions.close(server, [notice])
