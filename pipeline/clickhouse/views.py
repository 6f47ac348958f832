"""The views that analysts read."""

import hashlib
import logging
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.clickhouse import design, freshness, growth, sharded_views, sharding
from pipeline.clickhouse.query_settings import FOR_JSON, FOR_VIEWS
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifier, identifiers, literal
from pipeline.clickhouse.tables import HISTORY, HISTORY_OP, MOMENT, OURS, SYNCED_AT, comments
from pipeline.clickhouse.version_sql import word
from pipeline.errors import Halt
from pipeline.privacy.meanings import RULE_MEANINGS
from pipeline.rows.layout import Column, Layout

log = logging.getLogger(__name__)

FRESHNESS = "freshness"

# With the worker's, analysts need no right on the tables behind a view.
_WORKERS_RIGHTS, READERS_RIGHTS = "DEFINER = CURRENT_USER SQL SECURITY DEFINER", "SQL SECURITY INVOKER"

_SEALS_VIEWS = 26, 8  # from this version on, no filter of a reader's enters a definer's view

# A reading that breaks off may have a replaced row without the one that replaced it.
# ClickHouse folds this condition away, where a subquery would cost each query a millisecond.
_READS_WHOLE = (
    "getSetting('read_overflow_mode') != 'break' "
    "OR getSetting('max_rows_to_read') + getSetting('max_bytes_to_read') = 0 "
    "OR throwIf(1, 'Half a reading could show replaced rows. Set read_overflow_mode to throw.')"
)


class Field(NamedTuple):
    name: str
    expression: str
    type: str
    comment: str


_CHANGE_FIELDS = (
    Field("op", HISTORY_OP, "String", "r snapshot or repair, c insert, u update, d delete"),
    Field("valid_from", "_row._from", MOMENT, "When the source committed the change."),
    Field("valid_to", "_row._to", f"Nullable({MOMENT})", "When it was replaced or truncated; else NULL."),
)


def view_names(table: str, history: bool) -> list[str]:
    return [table, f"{table}_history", f"{table}_as_of"] if history else [table]


def live_rows(server: Server, layout: Layout, *, whole: bool = False) -> str:
    """A query for the rows that exist now, under their physical names: one shard's, or the `whole` table's."""
    name = (server.whole if whole else server.table)(layout.physical)
    return f"SELECT * FROM {name} FINAL WHERE {is_live(server, layout)}"


def is_live(server: Server, layout: Layout) -> str:
    """A condition on a key's last stored row: it is no delete, and no truncate came after it."""
    place = f"bitShiftLeft(toUInt128({word('_epoch')}), 64) + _lsn"
    # Without a truncate the second half is folded away, and no version is unpacked.
    return f"_deleted = 0 AND (({last_truncate(server, layout)} AS __cdc_cut) = 0 OR {place} >= __cdc_cut)"


def last_truncate(server: Server, layout: Layout) -> str:
    """An expression for its epoch and lsn as one number, or 0."""
    own = f"{server.cdc}.truncations WHERE physical = {literal(layout.physical)}"
    return f"ifNull((SELECT max(bitShiftLeft(toUInt128(epoch), 64) + lsn) FROM {own}), 0)"


def history_rows(server: Server, layout: Layout) -> str:
    """A query for every change, with `_from` and `_to`. One with `_echo` only repeats a delete."""
    name, physical = server.table(layout.physical + HISTORY), literal(layout.physical)
    key, changes = identifiers(layout.key), f"{name} FINAL"
    if layout.moves:  # for a moment both sources sent each change, so that none fell between them
        first = f"min(_epoch) OVER (PARTITION BY {key}, _lsn, _op)"
        changes = f"(SELECT * FROM {changes} QUALIFY _op NOT IN ('c', 'u', 'd') OR _epoch = {first})"
    return server.statements("history_rows.sql", changes=changes, physical=physical, key=key)[0]


def publish(server: Server, layout: Layout, existing: dict[str, str]) -> bool:
    """Points the views at the layout's tables. `existing` has their digests. Says whether any changed."""
    sharding.require(server, layout)
    _publish_freshness(server, existing.get(FRESHNESS))
    return _replace(server, layout, _definitions(server, layout), existing)


def ending(server: Server, layout: Layout | None) -> str:
    """Of every view's query. ClickHouse ignores the settings for a reader with `readonly = 1`."""
    has_json = layout and any("JSON" in kind for kind in layout.design.types.values())
    settings = FOR_VIEWS | FOR_JSON if has_json else FOR_VIEWS
    pinned = ", ".join(f"{name} = {value!r}" for name, value in settings.items())
    if layout and server.is_sharded:
        return f"WHERE {sharding.guard(server, layout)} AND ({_READS_WHOLE}) SETTINGS {pinned}"
    return f"WHERE {_READS_WHOLE} SETTINGS {pinned}"


def _publish_freshness(server: Server, known_digest: str | None) -> None:
    """Where its name is taken, copying goes on without it."""
    columns, query = server.statements("freshness_view.sql", rows=freshness.rows_query(server))
    if known_digest != _digest(server, None, columns, query):
        try:
            _replace(
                server, None, {FRESHNESS: (columns, query)}, comments(server, server.database, [FRESHNESS])
            )
        except Halt as halt:
            if halt.kind != "name-taken":
                raise
            _warn_once(f"There is no freshness view: {halt}")


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def _replace(
    server: Server, layout: Layout | None, definitions: dict[str, tuple[str, str]], existing: dict[str, str]
) -> bool:
    changed = False
    for name, (columns, query) in definitions.items():
        wanted = _digest(server, layout, columns, query)
        # Upkeep adds a word to a view that it made fast.
        if existing.get(name, "").partition(" ")[0] != wanted:
            if layout and name == layout.table and not layout.truncated and _has_truncate(server, layout):
                query = _live_view(server, replace(layout, truncated=True))
            ended = f"SELECT * FROM ({query}) {ending(server, layout)}"
            create(server, layout, name, columns, OURS + wanted, ended)
            changed = True
    return changed


def create(
    server: Server,
    layout: Layout | None,
    name: str,
    columns: str,
    comment: str,
    query: str,
    over: str = "",
) -> None:
    """Makes an analysts' view of a `query`. A reader's filters reach it if a view behind, `over`, has it too.

    That gives one shard's rows of the layout. With no layout, it reads only what every server has.
    """
    growth.add_servers(server)
    own = sharded_views.shard_view(server, layout, name) if layout else name
    named = {"name": server.view(own), "columns": columns, "comment": literal(comment)}
    if over and not server.settings.invoker_views and _version(server) >= _SEALS_VIEWS:
        server.run_file("facade.sql", rows=over, **named)
    else:
        server.run_file("view.sql", query=query, rights=_rights(server), **named)
    for statement in sharded_views.cover(server, layout, name, columns) if layout else ():
        server.define(f"{statement} COMMENT {literal(comment)}")


def _version(server: Server) -> tuple[int, ...]:
    return tuple(map(int, server.value("SELECT version()").split(".")[:2]))


def _digest(server: Server, layout: Layout | None, columns: str, query: str) -> str:
    """It changes with the shards too, since a new one lacks the views."""
    shards = str(server.topology.slots) if server.is_sharded else ""
    text = columns + _rights(server) + query + ending(server, layout) + shards
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _rights(server: Server) -> str:
    return READERS_RIGHTS if server.settings.invoker_views else _WORKERS_RIGHTS


def fields(server: Server, layout: Layout) -> list[Field]:
    """The columns of a table's view, over the stored row `_row`."""
    shown = _shown(layout, layout.viewed)
    if not layout.design.synced_at:
        return shown
    # A rebuild or a new design changes what is shown, also of rows that were stored long before.
    designed_at = (
        f"(SELECT min(at) FROM {server.cdc}.catalog WHERE physical = {literal(layout.physical)} AND live "
        f"AND JSONExtractUInt(layout, 'design_switches') >= {layout.design_switches})"
    )
    stamp = f"greatest(_row.{SYNCED_AT}, assumeNotNull({designed_at}))"
    name = f"__cdc{SYNCED_AT}" if layout.column(SYNCED_AT) else SYNCED_AT
    return [*shown, Field(name, stamp, MOMENT, "When brew-cdc last stored the row.")]


def shown_rows(server: Server, layout: Layout, rows: str, more: Sequence[Field] = ()) -> str:
    """A query for what the view shows of these stored rows, and for `more` fields of them."""
    return _filtered(select([*fields(server, layout), *more], rows), design.shown_condition(layout))


def sealed(server: Server, query: str) -> str:
    """Keeps a reader's conditions out of a query from `shown_rows`, where errors could quote a deleted row."""
    if server.settings.invoker_views:  # such a reader may read the stored rows anyway
        return query
    return f"{query} LIMIT {2**63}"


def digest(server: Server, layout: Layout) -> str:
    """That of the table's view, as `publish` makes it."""
    return _digest(server, layout, *_definitions(server, layout)[layout.table])


def _shown(layout: Layout, columns: Sequence[Column], *, nullable: bool = False) -> list[Field]:
    return [
        Field(
            column.name,
            design.shown_value(layout, column, nullable=nullable),
            design.shown_type(layout, column, nullable=nullable),
            _comment(column),
        )
        for column in columns
    ]


def _filtered(query: str, condition: str) -> str:
    return query if condition == "1" else f"SELECT * FROM ({query}) WHERE {condition}"


def _live_view(server: Server, layout: Layout) -> str:
    """A subquery would be a fifth of a small table's cost. So it looks for truncates only once the catalog has one."""
    untruncated = f"SELECT * FROM {server.table(layout.physical)} FINAL WHERE _deleted = 0"
    return sealed(
        server, shown_rows(server, layout, live_rows(server, layout) if layout.truncated else untruncated)
    )


def _has_truncate(server: Server, layout: Layout) -> bool:
    """The layout may be older than the truncate, or from a release that noted none."""
    return bool(server.value(f"SELECT {last_truncate(server, layout)} > 0"))


def _definitions(server: Server, layout: Layout) -> dict[str, tuple[str, str]]:
    table, history, as_of = view_names(layout.table, history=True)
    views = {table: (declared(fields(server, layout)), _live_view(server, layout))}
    if layout.history:
        within = design.within_where(layout)
        changes = f"SELECT * FROM ({history_rows(server, layout)}) WHERE NOT _echo"
        own = [
            field._replace(name=f"__cdc_{field.name}") if layout.column(field.name) else field
            for field in _CHANGE_FIELDS
        ]
        every = _shown(layout, layout.columns, nullable=True) + own
        # A delete holds only the key, so `where` cannot judge it.
        within_or_deleted = within if within == "1" else f"{identifier(own[0].name)} = 'd' OR ({within})"
        views[history] = declared(every), _filtered(select(every, changes), within_or_deleted)
        shown, held = _shown(layout, layout.columns), f"SELECT * FROM ({changes}) WHERE _deleted = 0"
        if server.is_sharded:
            shown += (
                own[1]._replace(name=sharded_views.HELD_FROM),
                own[2]._replace(name=sharded_views.HELD_TO),
            )
        else:
            held += f" AND {sharded_views.held_at('_from', '_to')}"
        views[as_of] = declared(shown) * server.is_sharded, _filtered(select(shown, held), within)
    return views


def select(fields: list[Field], rows: str) -> str:
    """The subquery keeps a user's column named like one of ours from shadowing it."""
    return (
        f"SELECT {', '.join(f'{f.expression} AS {identifier(f.name)}' for f in fields)} FROM ({rows}) AS _row"
    )


def declared(fields: list[Field]) -> str:
    return f"({', '.join(f'{identifier(f.name)} {f.type} COMMENT {literal(f.comment)}' for f in fields)})"


def _comment(column: Column) -> str:
    return f"Rule {column.rule}: {RULE_MEANINGS[column.rule.partition('(')[0]]}. Source type {column.source}."
