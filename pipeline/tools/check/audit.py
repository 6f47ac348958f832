"""The auditor's page: what the copy takes of each table, why, and for how long. It holds no row's value."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime

from pipeline.clickhouse.catalog import load_if_any
from pipeline.clickhouse.server import Server
from pipeline.common.pages import Block, Cell, Facts, Link, Marked, Page, Table
from pipeline.common.wording import counted
from pipeline.config.settings import Config
from pipeline.config.tables import TableSettings
from pipeline.config.ties import Tie
from pipeline.errors import Problem
from pipeline.events.names import match_columns
from pipeline.privacy.meanings import explained
from pipeline.privacy.rules import BaseRule, Drop, Keep
from pipeline.rows.layout import rule_of
from pipeline.source import catalog
from pipeline.source.catalog import Relation
from pipeline.source.connector_settings import SourceTable
from pipeline.tools.check.report import CheckResults

# The sections of the check that tell whether this page is true of what is stored.
_BEARING = {
    "policy": "The rules against Postgres's columns and sampled values",
    "clickhouse": "The stored tables against these rules",
    "drift": "Changes in Postgres that the copy has not followed",
}
_UNRUN = "no-answer", "not-configured", "internal-error"
_UNLISTED = {
    "drop": "is left out.",
    "halt": "stops the copying of this table until it has one.",
    "keep": "is copied as it is, unreviewed.",
}


def audit_page(config: Config, results: CheckResults) -> Page:
    relations = _relations(config) if _has_run(results, "policy") else None
    config = _with_stored_histories(config) if _has_run(results, "clickhouse") else config
    columns = {
        name: list(_columns(table, (relations or {}).get(table.source_table(name))))
        for name, table in config.tables.items()
    }
    opening: list[Block] = [
        f"What brew-cdc copies from Postgres into the ClickHouse database {config.clickhouse.database}, "
        f"by its config at {datetime.now(UTC):%Y-%m-%d %H:%M} UTC.",
        "Each column passes through a rule before it is stored. A pseudonym is a hash under a secret key: it hides "
        "the value, but the same person always has the same one, so the copy is still personal data. "
        "Kafka holds the source's changes in the clear until they expire there.",
        _overview(config, columns),
    ]
    sections = [
        ("What the check found", list(_findings(results))),
        ("Not copied", _not_copied(config, relations)),
    ]
    sections += [(name, _table(config, name, columns[name])) for name in config.tables]
    return Page(f"Privacy rules of {config.clickhouse.database}", opening, sections)


_Column = tuple[str, str, BaseRule, str | None]  # its name, type and rule, and its reason if it is listed


def _relations(config: Config) -> Mapping[SourceTable, Relation] | None:
    with suppress(Problem), catalog.read_only(config.dsn()) as postgres:
        return catalog.relations(postgres)
    return None


def _with_stored_histories(config: Config) -> Config:
    """A history is kept until the config turns it off, and not only while the config asks for it."""
    server, tables = Server(config.clickhouse), dict(config.tables)
    with suppress(Problem):
        for name, table in config.tables.items():
            if "history" not in table.model_fields_set:
                live = load_if_any(server, name).live
                tables[name] = table.model_copy(update={"history": bool(live and live.history)})
    return config.model_copy(update={"tables": tables})


def _columns(table: TableSettings, relation: Relation | None) -> Iterator[_Column]:
    source = relation.columns if relation and table.envelope != "outbox" else {}
    listed = match_columns(table, source)
    for name, column in table.columns.items():
        kind = source[listed[name]].spelled if name in listed else ""
        yield name, str(column.type or kind), column.rule, column.reason
    for name, unlisted in source.items():
        if name not in listed.values():
            yield name, unlisted.spelled, rule_of(table, name), None


def _overview(config: Config, columns: dict[str, list[_Column]]) -> Table:
    rows: list[list[Cell]] = []
    for name, table in config.tables.items():
        kept, dropped = (sum(isinstance(each[2], kind) for each in columns[name]) for kind in (Keep, Drop))
        counts = map(str, (kept, len(columns[name]) - kept - dropped, dropped))
        history = counted(table.history_days, "day") if table.history else Marked("none", "muted")
        parents = ", ".join(dict.fromkeys(tie.table for tie in table.ties))
        rows.append([Link(name), *counts, history, parents or Marked("no other table", "muted")])
    return Table(
        "Columns by table", ["Table", "As they are", "Changed", "Left out", "History", "Erased with"], rows
    )


def _has_run(results: CheckResults, section: str) -> bool:
    kinds = [each.kind for name, each in results.findings if name == section]
    return bool(kinds) and set(kinds).isdisjoint(_UNRUN)


def _findings(results: CheckResults) -> Iterator[Block]:
    outcomes: list[tuple[str, Cell]] = []
    for section, words in _BEARING.items():
        doubts = sum(
            name == section and each.level in ("warning", "problem") for name, each in results.findings
        )
        outcome = counted(doubts, "finding") * bool(doubts) if _has_run(results, section) else "Not checked"
        outcomes.append((words, Marked(outcome, "warning") if outcome else "Nothing is open"))
    yield Facts(outcomes)
    rows: list[list[Cell]] = [
        [Marked(each.level, "warning") if each.level != "ok" else "accepted", each.message]
        for section, each in results.findings
        if section in _BEARING and (each.level in ("warning", "problem") or each.subject)
    ]
    if rows:
        yield Table("", ["Level", "Finding"], rows)


def _not_copied(config: Config, relations: Mapping[SourceTable, Relation] | None) -> list[Block]:
    if relations is None:
        unread = (
            "Postgres was not read, so this page lacks the tables and columns that the config does not name."
        )
        return [Marked(unread, "warning")]
    copied = {table.source_table(name) for name, table in config.tables.items()}
    others = ", ".join(".".join(source) for source in relations if source not in copied)
    return [
        f"These tables of Postgres are left out whole: {others}." if others else "No table is left out whole."
    ]


def _table(config: Config, name: str, columns: list[_Column]) -> list[Block]:
    table = config.tables[name]
    new_columns = f"A column with no rule {_UNLISTED[table.unlisted]}"
    facts: list[tuple[str, Cell]] = [
        ("Source", ".".join(table.source_table(name))),
        ("Key", ", ".join(table.key)),
        ("New columns", Marked(new_columns, "warning") if table.unlisted == "keep" else new_columns),
        (
            "Ties",
            "\n".join(_tie(config, tie) for tie in table.ties)
            or "None: erasing a row elsewhere leaves these.",
        ),
        ("History", _history(table)),
        ("Retention", _retention(config, table)),
    ]
    if table.not_tied:
        facts.append(("Not ties", f"{', '.join(table.not_tied)}: declared to tie a row to nobody."))
    if table.where:
        shown = " and ".join(_condition(table, column, values) for column, values in table.where.items())
        facts.append(
            ("Rows shown", f"Those where {shown}. The others are stored too, and hidden from analysts.")
        )
    rows: list[list[Cell]] = []
    for column, kind, rule, reason in sorted(columns, key=lambda each: isinstance(each[2], Drop)):
        why = "It has no rule." if reason is None else reason
        stored = Marked(explained(rule), "warning") if isinstance(rule, Keep) else explained(rule)
        cells: list[Cell] = [column, kind, rule.rule, stored, why]
        if isinstance(rule, Drop):
            cells = [Marked(str(cell), "muted") for cell in cells]
        rows.append(cells)
    return [Facts(facts), Table("", ["Column", "Type", "Rule", "What is stored", "Reason"], rows)]


def _tie(config: Config, tie: Tie) -> str:
    own, theirs = ", ".join(tie.columns), ", ".join(tie.references or config.tables[tie.table].key)
    text = f"A row is erased with the row of {tie.table} whose {theirs} equals its {own}"
    text += "".join(f", if {column} is {value}" for column, value in tie.where.items())
    return f"{text}, unless another row points at it too." if tie.shared else f"{text}."


def _condition(table: TableSettings, column: str, values: tuple[str, ...]) -> str:
    """A value that a rule hides in the copy is not shown here either."""
    if isinstance(rule_of(table, column), Keep):
        return f"{column} is {' or '.join(values)}"
    return f"{column} is among {counted(len(values), 'listed value')}"


def _history(table: TableSettings) -> str:
    if table.history:
        return f"Replaced and deleted rows stay readable for {counted(table.history_days, 'day')}."
    if table.envelope == "outbox":
        return "Each event is a row."
    return "None." if "history" in table.model_fields_set else "None, unless an earlier config began one."


def _retention(config: Config, table: TableSettings) -> str:
    hours = f"{config.privacy.purge_hours:g} hours"
    if table.envelope == "outbox":
        text = "An event stays until it is erased, also once Postgres has deleted it."
    else:
        beyond = "Outside the history, the" if table.history else "The"
        text = f"A row stays as long as Postgres has it. {beyond} values of a deleted row are purged within {hours}; "
        text += "its key stays."
    return (
        f"{text}\nOnce the time ({table.ttl}) has passed, a row is hidden from analysts, but still stored."
        if table.ttl
        else text
    )
