"""Backfills new columns as Postgres does, with no load: every row from before them has one value, or NULL.

Only the rows that were changed since the columns may have been added are read from Postgres.
"""

import dataclasses
from collections.abc import Collection
from contextlib import closing
from itertools import product
from typing import NamedTuple

import psycopg
import pyarrow as pa
from msgspec.structs import replace

from pipeline.clickhouse import barrier, catalog, parts, tables
from pipeline.clickhouse.erasure.erase import restart_copy
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifier, identifiers
from pipeline.clickhouse.target import Target, open_target
from pipeline.clickhouse.upkeep.erasing import empty_settled
from pipeline.config.tables import TableSettings
from pipeline.events.names import match_columns
from pipeline.privacy.rules import Keep
from pipeline.rows.arrow import packed_value
from pipeline.rows.layout import Layout, rule_of
from pipeline.source.table_reader import TableReader
from pipeline.tools.erasure.unread import unread_offsets
from pipeline.tools.sync import column_ages
from pipeline.tools.sync.survey import Survey
from pipeline.tools.verify.catch_up import PATIENCE_SECONDS, CatchUp, Stalled
from pipeline.tools.verify.comparison import Comparison, Progress
from pipeline.tools.verify.repair import repair
from pipeline.worker.connections import Connections
from pipeline.worker.direct.unread import has_changes

RESTART_SECONDS = 5  # for a worker or a connector that is not running. A load needs neither.
_FEW_ROWS, _FEW_SHARE = 10_000, 0.05  # beyond both, a load is quicker than reading them by key
_VARIABLE_LENGTH = ("text", "json", "bytea", "numeric")

# What Postgres gives a row that was written before the column. Each partition has its own.
_MISSING = """
    SELECT DISTINCT attmissingval::text FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE attrelid = ANY($1::oid[]) AND relkind = 'r' AND attname = $2
"""


class Shortcut(NamedTuple):
    lsn: int  # before which the columns did not exist
    rows: int  # that were stored with a later change


def shortcut(server: Server, seen: Survey, name: str, columns: Collection[str]) -> Shortcut | None:
    """Returns None where the table must be read whole."""
    live, table = seen.live(name), seen.config.tables[name]
    # A rebuild that is under way would not get the defaults. A load takes its place.
    if not live or seen.stored[name].shadow or not tables.identity(server, live):
        return None
    # Only a load makes a column that is declared so lose its Nullable.
    if any(table.columns[own].never_null for own in match_columns(table, columns)):
        return None
    if not (lsn := column_ages.lsn_before(server, seen, name, columns)):
        return None
    if has_values(server, live, table, columns, f"NOT {column_ages.changed_after(lsn)}"):
        return None  # those of an earlier column of that name
    later = f"uniqIf(({identifiers(live.key)}), {column_ages.changed_after(lsn)} AND NOT _deleted)"
    changed, stored = server.value(f"SELECT ({later}, count()) FROM {server.whole(live.physical)}")
    # A pseudonym does not lead back to its row.
    by_key = all(isinstance(rule_of(table, column), Keep) for column in table.key)
    return Shortcut(lsn, changed) if changed <= max(_FEW_ROWS, stored * _FEW_SHARE) * by_key else None


def has_values(
    server: Server, live: Layout, table: TableSettings, columns: Collection[str], among: str = "1"
) -> bool:
    """Whether any stored row `among` some has a value under one of these names of Postgres's."""
    stored = filter(None, map(live.column, match_columns(table, columns)))
    blank = " AND ".join(_is_blank(identifier(each.physical)) for each in stored)
    return bool(blank) and parts.has_row(server, live.physical, f"{among} AND NOT _deleted AND NOT ({blank})")


def backfill(
    connections: Connections,
    postgres: psycopg.Connection,
    seen: Survey,
    name: str,
    columns: Collection[str],
    progress: Progress,
) -> bool:
    """Says whether every row now has its values of these columns. It can be done again."""
    server = connections.server
    if not shortcut(server, seen, name, columns):
        return False
    target, now = open_target(server, seen.config, name), column_ages.moment(postgres).lsn
    with closing(CatchUp(postgres, seen.config, PATIENCE_SECONDS, RESTART_SECONDS)) as catch_up:
        if not _is_caught_up(connections, catch_up, target, progress):
            return False
        reader = TableReader(postgres, seen.config.tables[name], target.policy)
        names = [own for own, attribute in reader.attributes.items() if attribute.name in columns]
        values = _defaults(reader, target, names, list(seen.fingerprints[name].parts))
        if values is None or not now or not (way := shortcut(server, seen, name, columns)):
            return False
        packed = {physical: packed_value(each) for physical, each in values.items()}
        live = replace(target.layout, defaults=packed, defaults_until=dict.fromkeys(values, now))
        barrier.announce(
            server, live
        )  # from here on, a replayed change that lacks one of them gets its default
        if values:
            _set(target, values, way.lsn)
        if (
            values and live.design.synced_at
        ):  # as a new design does, it changes rows that were stored long before
            catalog.add(server, replace(live, design_switches=live.design_switches + 1))
        with closing(Comparison(seen.config, name, server, postgres, catch_up, progress)) as comparison:
            comparison.suspect(column_ages.changed_after(way.lsn))
            found = comparison.settle(0)
            if found.repairable:
                found = repair(comparison, found)
    # A row that keeps changing gets its values from those changes, unless they leave out a TOAST value.
    return found.result == "equal" and not (found.changing and _may_be_toasted(live, names))


def _is_caught_up(connections: Connections, catch_up: CatchUp, target: Target, progress: Progress) -> bool:
    """Waits for the worker. A change that is still on its way may have the new columns under other names."""
    try:
        for _ in catch_up.wait(target):
            progress("Waiting for the worker", 0, None)
    except Stalled:  # with no worker the slot is always behind, though maybe by other tables' changes alone
        return target.config.postgres.direct and not any(
            has_changes(target.config, *each)
            for each in unread_offsets(connections, target.layout.table).items()
        )
    return True


def _defaults(
    reader: TableReader, target: Target, names: list[str], partitions: list[int]
) -> dict[str, pa.Array] | None:
    """Returns those that are not NULL, each anonymized, by physical name. None if one cannot be stored so."""
    found = {}
    for name in names:
        attribute, column = reader.attributes[name], target.layout.column(name)
        missing = [text for (text,) in reader.query(_MISSING, partitions, attribute.name)]
        if column is None or name not in reader.forms or len(missing) > 1:
            return None
        if any(missing):
            if attribute.base == "box":  # the one type whose array is not spelled as one of texts
                return None
            kind = attribute.spelled + "[]" * attribute.array
            value = f"(($1::text::text[])[1]::{kind})"
            [(selected,)] = reader.query(
                f"SELECT {reader.forms[name].select(value, attribute.array)}", *missing
            )
            plan = reader.plan([name], dataclasses.replace(target.policy, checks=[]))
            rows, _ = reader.convert(plan, 1, {name: [selected]}.__getitem__)
            if not len(rows) or (column.secret and target.suppressed):  # it might be a forgotten person's
                return None
            if not rows[column.physical].null_count:
                found[column.physical] = rows[column.physical].combine_chunks()
    return found


def _set(target: Target, values: dict[str, pa.Array], lsn: int) -> None:
    """Gives the stored rows those values. ClickHouse writes only these columns anew."""
    server, layout, changes = target.server, target.layout, []
    for physical, value in values.items():
        column, due = identifier(physical), f"NOT {column_ages.changed_after(lsn)}"
        # Later rows are compared anyway, so a guess does no harm. But a history would keep it.
        if not layout.history:
            due += f" OR {_is_blank(column)}"
        changes.append(f"{column} = if({due}, {_constant(target, physical, value)}, {column})")
    for shard, table in product(server.shards, tables.family(layout)):
        update = f"ALTER TABLE {shard.table(table)} UPDATE {', '.join(changes)} WHERE NOT _deleted"
        parts.mutate(shard, table, update)
    restart_copy(server, layout.table)
    empty_settled(server, layout)


def _is_blank(column: str) -> str:
    """Returns a condition: it is NULL, or empty if it is an array."""
    return f"ifNull({column} = defaultValueOfArgumentType({column}), isNull({column}))"


def _constant(target: Target, physical: str, value: pa.Array) -> str:
    """Returns the value as SQL: the bytes of its text, from which any type can be read."""
    given = target.given(pa.table({physical: value}), [physical])
    found = target.server.query_arrow(
        f"SELECT toString({target.given_values([physical])}) FROM _given", *given
    )
    return f"CAST(unhex('{found[0][0].as_py().hex()}') AS {target.layout.clickhouse_types()[physical]})"


def _may_be_toasted(layout: Layout, names: list[str]) -> bool:
    types = (column.source_type for column in layout.columns if column.name in names)
    return any(each.array or each.family in _VARIABLE_LENGTH for each in types)
