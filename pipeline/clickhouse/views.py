"""The views that analysts read."""

import hashlib
import logging
from functools import cache
from typing import NamedTuple

from pipeline.clickhouse import freshness
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifier, identifiers, literal
from pipeline.clickhouse.tables import HISTORY, OURS, comments
from pipeline.errors import Halt
from pipeline.privacy.meanings import RULE_MEANINGS as RULE_MEANINGS
from pipeline.rows.layout import Column, Layout

log = logging.getLogger(__name__)

FRESHNESS = "freshness"

# With the worker's, analysts need no right on the tables behind a view; but their filters cannot use its key.
_WORKERS_RIGHTS, _READERS_RIGHTS = "DEFINER = CURRENT_USER SQL SECURITY DEFINER", "SQL SECURITY INVOKER"
_MOMENT = "DateTime64(6, 'UTC')"


class Field(NamedTuple):
    name: str
    expression: str
    type: str
    comment: str


_FRESHNESS_FIELDS = [
    Field("table", "_row.table", "String", "The name of its view."),
    Field(
        "current_as_of",
        "_row.current_as_of",
        f"Nullable({_MOMENT})",
        "The source's changes up to this time are stored. NULL where that is not known.",
    ),
    Field(
        "age_seconds",
        "dateDiff('second', _row.current_as_of, greatest(_row.current_as_of, now64(6)))",
        "Nullable(Int64)",
        "How long ago that is.",
    ),
    Field("dead_letters", "_row.dead_letters", "UInt64", "Changes that could not be used, and are missing."),
    Field("halted", "toBool(_row.halt != '')", "Bool", "Whether it waits for an operator."),
    Field("halt", "_row.halt", "String", "Why, and the cure."),
    Field(
        "trusted",
        "toBool(_row.trusted)",
        "Bool",
        "False while it is loading, halted or drifted, or has dead letters.",
    ),
    Field(
        "drift",
        "_row.drift",
        "String",
        "What changed in the source with no event. Empty if nothing is known to.",
    ),
    Field(
        "verified_at",
        "_row.verified_at",
        f"Nullable({_MOMENT})",
        "When a comparison with Postgres last found it equal. NULL if never.",
    ),
]


def view_names(table: str, history: bool) -> list[str]:
    return [table, f"{table}_history", f"{table}_as_of"] if history else [table]


def live_rows(server: Server, layout: Layout) -> str:
    """A query for the rows that exist now, under their physical names."""
    return server.statements(
        "live_rows.sql", name=server.table(layout.physical), physical=literal(layout.physical)
    )[0]


def history_rows(server: Server, layout: Layout) -> str:
    """A query for every change, with `_from` and `_to`. One with `_echo` only repeats a delete."""
    name, physical = server.table(layout.physical + HISTORY), literal(layout.physical)
    return server.statements("history_rows.sql", name=name, physical=physical, key=identifiers(layout.key))[0]


def freshness_rows(server: Server) -> str:
    """A query for what the freshness view shows, and each live table's `table_id`."""
    return freshness.rows_query(server)


def publish(server: Server, layout: Layout, existing: dict[str, str]) -> bool:
    """Points the views at the layout's tables. `existing` has their digests. Says whether any changed."""
    publish_freshness(server, existing.get(FRESHNESS))
    return _replace(server, _definitions(server, layout), existing)


def publish_freshness(server: Server, known_digest: str | None = None) -> None:
    definition = _declared(_FRESHNESS_FIELDS), _select(_FRESHNESS_FIELDS, freshness_rows(server))
    if known_digest == _digest(server, *definition):
        return
    try:
        existing = comments(server, server.database, [FRESHNESS])
    except Halt as halt:
        if halt.kind != "name-taken":
            raise
        _warn_once(f"There is no freshness view: {halt}")  # no reason to stop copying
        return
    _replace(server, {FRESHNESS: definition}, existing)


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def _replace(server: Server, definitions: dict[str, tuple[str, str]], existing: dict[str, str]) -> bool:
    changed = False
    for name, (columns, query) in definitions.items():
        digest = _digest(server, columns, query)
        if existing.get(name) != digest:
            comment = literal(OURS + digest)
            parts = {"columns": columns, "rights": _rights(server), "query": query, "comment": comment}
            server.run_file("view.sql", name=server.view(name), **parts)
            changed = True
    return changed


def _digest(server: Server, columns: str, query: str) -> str:
    return hashlib.sha256((columns + _rights(server) + query).encode()).hexdigest()[:16]


def _rights(server: Server) -> str:
    return _READERS_RIGHTS if server.settings.invoker_views else _WORKERS_RIGHTS


def _definitions(server: Server, layout: Layout) -> dict[str, tuple[str, str]]:
    fields = [
        Field(
            column.name,
            f"_row.{identifier(column.physical)}",
            layout.clickhouse_type(column),
            _comment(column),
        )
        for column in layout.columns
    ]
    table, history, as_of = view_names(layout.table, history=True)
    views = {table: (_declared(fields), _select(fields, live_rows(server, layout)))}
    if layout.history:
        changes = f"SELECT * FROM ({history_rows(server, layout)}) WHERE NOT _echo"
        own = [
            Field("op", "toString(_row._op)", "String", "r snapshot, c insert, u update, d delete"),
            Field("valid_from", "_row._from", _MOMENT, "When the source committed the change."),
            Field(
                "valid_to",
                "_row._to",
                f"Nullable({_MOMENT})",
                "When it was replaced or truncated; else NULL.",
            ),
        ]
        own = [
            field._replace(name=f"__cdc_{field.name}") if layout.column(field.name) else field
            for field in own
        ]
        views[history] = _declared(fields + own), _select(fields + own, changes)
        # ClickHouse passes now() as text in the server's time zone, so `at` must be read in that zone.
        moment = "parseDateTime64BestEffort({at:String}, 6)"
        held = f"SELECT * FROM ({changes}) WHERE _deleted = 0 AND _from <= {moment} AND (_to IS NULL OR _to > {moment})"
        views[as_of] = "", _select(fields, held)
    return views


def _select(fields: list[Field], rows: str) -> str:
    """The subquery keeps a user's column named like one of ours from shadowing it."""
    return (
        f"SELECT {', '.join(f'{f.expression} AS {identifier(f.name)}' for f in fields)} FROM ({rows}) AS _row"
    )


def _declared(fields: list[Field]) -> str:
    return f"({', '.join(f'{identifier(f.name)} {f.type} COMMENT {literal(f.comment)}' for f in fields)})"


def _comment(column: Column) -> str:
    return f"Rule {column.rule}: {RULE_MEANINGS[column.rule.partition('(')[0]]}. Source type {column.source}."
