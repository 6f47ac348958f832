"""The views that analysts read."""

import hashlib
from typing import NamedTuple

from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifier, identifiers, literal
from pipeline.clickhouse.tables import HISTORY, OURS
from pipeline.rows.layout import Column, Layout

_MOMENT = "DateTime64(6, 'UTC')"
_MEANINGS = {
    "keep": "as in the source",
    "hash": "a pseudonym; equal values have equal pseudonyms",
    "email": "a pseudonym of the trimmed, lower-cased address",
    "phone": "a pseudonym of the number in E.164 form",
    "redact": "a constant",
    "mask": "all but a few characters are hidden",
    "ip": "the network, without the host",
    "date": "cut to the first day of its period",
    "bucket": "the range that holds the number",
    "json": "only the paths that have a rule",
    "function": "made by a function of the team's own",
}


class Field(NamedTuple):
    name: str
    expression: str
    type: str
    comment: str


def view_names(table: str, history: bool) -> list[str]:
    return [table, f"{table}_history", f"{table}_as_of"] if history else [table]


def live_rows(server: Server, layout: Layout) -> str:
    """A query for the rows that exist now, under their physical names."""
    return server.statements(
        "live_rows.sql", name=server.table(layout.physical), physical=literal(layout.physical)
    )[0]


def history_rows(server: Server, layout: Layout) -> str:
    """A query for every change, with `_from` and `_to`."""
    name, physical = server.table(layout.physical + HISTORY), literal(layout.physical)
    return server.statements("history_rows.sql", name=name, physical=physical, key=identifiers(layout.key))[0]


def publish(server: Server, layout: Layout, existing: dict[str, str]) -> bool:
    """Points the views at the layout's tables. `existing` has their digests. Says whether any changed."""
    changed = False
    for name, (columns, query) in _definitions(server, layout).items():
        digest = hashlib.sha256((columns + query).encode()).hexdigest()[:16]
        if existing.get(name) != digest:
            comment = literal(OURS + digest)
            server.run_file("view.sql", name=server.view(name), columns=columns, query=query, comment=comment)
            changed = True
    return changed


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
        changes = history_rows(server, layout)
        own = [
            Field("op", "toString(_row._op)", "String", "r snapshot, c insert, u update, d delete"),
            Field("valid_from", "_row._from", _MOMENT, "When the source committed the change."),
            Field(
                "valid_to", "_row._to", f"Nullable({_MOMENT})", "When the next one came; NULL for the last."
            ),
        ]
        own = [
            field._replace(name=f"__cdc_{field.name}") if layout.column(field.name) else field
            for field in own
        ]
        views[history] = _declared(fields + own), _select(fields + own, changes)
        moment = f"{{at:{_MOMENT}}}"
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
    return f"Rule {column.rule}: {_MEANINGS[column.rule.partition('(')[0]]}. Source type {column.source}."
