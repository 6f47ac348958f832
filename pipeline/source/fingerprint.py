"""A table's fingerprint: all in Postgres's catalog that can change its rows, or their meaning, with no event.

It holds names and numbers of the catalog, and no value but the enum labels that the config names. A catalog
row's `xmin` serves as its version, so a change shows even after it was undone. Reading locks no table.
"""

from collections import defaultdict
from collections.abc import Iterable, Set
from contextlib import suppress
from typing import Any, Self

import msgspec
import psycopg
from msgspec.structs import replace

from pipeline.config.settings import Config
from pipeline.config.tables import TableSettings, compared_values
from pipeline.events.names import match_columns
from pipeline.privacy.rules import Keep
from pipeline.rows.layout import rule_of
from pipeline.source.connector_settings import SourceTable


class Column(msgspec.Struct, frozen=True):
    number: int  # it outlasts a rename, and is never used again
    name: str
    type: int
    modifier: int
    generated: bool
    labels: dict[int, str] = {}  # of its enum: the version of each
    rule: str = ""  # which the config gave it then
    named: dict[int, str] = {}  # the text of each label that the config named then, if the column is kept


class Part(msgspec.Struct, frozen=True):
    """The table itself, a partition at any depth, or a table that inherits."""

    name: str
    file: int  # a rewrite or a truncate gives it another
    attached: str  # the version of its tie to its parent


class Fingerprint(msgspec.Struct, frozen=True):
    source: SourceTable
    oid: int
    named: str  # the version of its row type, which is renamed and moved with it
    columns: tuple[Column, ...]
    key: tuple[int, ...]  # the primary key's column numbers
    parts: dict[int, Part]
    published: tuple[str, ...]  # the catalog rows that publish it
    system: str  # another cluster gives the same numbers to other things
    timeline: str
    unique: dict[
        int, tuple[int, ...]
    ] = {}  # the column numbers of each unique constraint or index, by its oid

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def enforcing(self, numbers: Set[int]) -> set[int]:
        """Returns the constraints and indexes that keep these columns unique."""
        return {oid for oid, own in self.unique.items() if numbers >= set(own)}

    @classmethod
    def parse(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)


_TABLES = """
    SELECT c.oid, nspname, relname, t.xmin::text,
           coalesce((SELECT conkey FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'), '{}')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_type t ON t.oid = reltype
    WHERE relkind IN ('r', 'p') AND (nspname::text, relname::text) IN (SELECT * FROM unnest(%s::text[], %s::text[]))
"""
_COLUMNS = """
    SELECT attrelid, attnum, attname, atttypid, atttypmod, attgenerated <> '' FROM pg_attribute
    WHERE attrelid = ANY(%s::oid[]) AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
# A constraint outlasts a REINDEX CONCURRENTLY, and its index does not.
_UNIQUE = """
    SELECT indrelid, coalesce(c.oid, indexrelid), (indkey::int2[])[:indnkeyatts - 1] FROM pg_index
    LEFT JOIN pg_constraint c ON conindid = indexrelid AND contype IN ('p', 'u')
    WHERE indrelid = ANY(%s::oid[]) AND indisunique AND indisvalid AND indpred IS NULL ORDER BY 2
"""
# Also under the arrays and domains that are built on an enum.
_LABELS = """
    WITH RECURSIVE built (type, label, version) AS (
        SELECT enumtypid, oid, xmin::text FROM pg_enum
        UNION ALL
        SELECT outer_type, label, version FROM built JOIN (
            SELECT oid, greatest(typelem, typbasetype) FROM pg_type
        ) AS nesting (outer_type, inner_type) ON inner_type = type
    )
    SELECT * FROM built
"""
_PARTS = """
    WITH RECURSIVE tree (root, part, attached) AS (
        SELECT root, root, '' FROM unnest(%s::oid[]) AS root
        UNION ALL
        SELECT root, inhrelid, pg_inherits.xmin::text FROM tree JOIN pg_inherits ON inhparent = part
    )
    SELECT root, part, relname, relfilenode, attached FROM tree JOIN pg_class ON oid = part
"""
# The configured publication, or where a connector was made by other means, any.
_PUBLISHED = """
    WITH publication AS (
        SELECT oid, puballtables, concat(oid, '@', xmin) AS version FROM pg_publication
        WHERE pubname = %(name)s OR NOT EXISTS (SELECT FROM pg_publication WHERE pubname = %(name)s)
    )
    SELECT prrelid, concat(version, '/', r.oid) FROM pg_publication_rel r JOIN publication p ON p.oid = prpubid
    UNION ALL
    SELECT unnest(%(tables)s::oid[]), version FROM publication WHERE puballtables
"""
_PUBLISHED_BY_SCHEMA = """
    UNION ALL
    SELECT c.oid, concat(version, '/', s.oid) FROM pg_publication_namespace s JOIN publication p ON p.oid = pnpubid
    JOIN pg_class c ON relnamespace = pnnspid WHERE c.oid = ANY(%(tables)s::oid[])
"""


def read_fingerprints(
    postgres: psycopg.Connection, config: Config, tables: Iterable[str]
) -> dict[str, Fingerprint]:
    """By their names in the config. One that Postgres lacks is left out.

    Inside a repeatable-read transaction, they are those of its snapshot.
    """
    sources = {name: config.table(name).source_table(name) for name in tables}
    wanted = [[schema for schema, _ in sources.values()], [table for _, table in sources.values()]]
    with postgres.transaction():
        found = {
            (schema, name): (oid, *rest) for oid, schema, name, *rest in postgres.execute(_TABLES, wanted)
        }
        oids = [oid for oid, *_ in found.values()]
        labels = enum_labels(postgres)
        columns, parts = _columns(postgres, oids), _parts(postgres, oids)
        unique = _unique(postgres, oids)
        published = _published(postgres, config.publication, oids)
        system = _if_allowed(postgres, "SELECT system_identifier::text FROM pg_control_system()")
        timeline = _if_allowed(postgres, "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)")

    def fingerprint(name: str, source: SourceTable) -> Fingerprint:
        oid, named, key = found[source]
        own = (
            _with_rules(columns[oid], config.tables[name], labels),
            tuple(key),
            parts[oid],
            tuple(sorted(published[oid])),
        )
        return Fingerprint(source, oid, named, *own, system, timeline, unique[oid])

    return {name: fingerprint(name, source) for name, source in sources.items() if source in found}


def _columns(postgres: psycopg.Connection, oids: list[int]) -> dict[int, list[Column]]:
    labels: dict[int, dict[int, str]] = defaultdict(dict)
    for kind, label, version in postgres.execute(_LABELS):
        labels[kind][label] = version
    columns = defaultdict(list)
    for oid, number, name, kind, modifier, generated in postgres.execute(_COLUMNS, [oids]):
        columns[oid].append(Column(number, name, kind, modifier, generated, labels[kind]))
    return columns


def _unique(postgres: psycopg.Connection, oids: list[int]) -> dict[int, dict[int, tuple[int, ...]]]:
    found: dict[int, dict[int, tuple[int, ...]]] = defaultdict(dict)
    for table, rule, numbers in postgres.execute(_UNIQUE, [oids]):
        found[table][rule] = tuple(numbers)
    return found


def enum_labels(postgres: psycopg.Connection) -> dict[int, str]:
    """The text of every label of every enum, by its oid."""
    return dict(postgres.execute("SELECT oid, enumlabel FROM pg_enum").fetchall())


def _with_rules(columns: list[Column], table: TableSettings, labels: dict[int, str]) -> tuple[Column, ...]:
    entries = {field: own for own, field in match_columns(table, [each.name for each in columns]).items()}

    def with_rule(column: Column, entry: str) -> Column:
        rule = rule_of(table, entry)
        kept = column.labels and entry and isinstance(rule, Keep)
        texts = compared_values(table, entry, literals=True) if kept else []
        named = {oid: labels[oid] for oid in column.labels if labels.get(oid) in texts}
        return replace(column, rule=str(rule), named=named)

    return tuple(with_rule(each, entries.get(each.name, "")) for each in columns)


def _parts(postgres: psycopg.Connection, oids: list[int]) -> dict[int, dict[int, Part]]:
    parts: dict[int, dict[int, Part]] = defaultdict(dict)
    for root, oid, *described in postgres.execute(_PARTS, [oids]):
        parts[root][oid] = Part(*described)
    return parts


def _published(postgres: psycopg.Connection, publication: str, oids: list[int]) -> dict[int, list[str]]:
    query = _PUBLISHED + _PUBLISHED_BY_SCHEMA * (postgres.info.server_version >= 150000)
    given: dict[str, Any] = {"name": publication, "tables": oids}
    published = defaultdict(list)
    for oid, row in postgres.execute(query, given):
        published[oid].append(row)
    return published


def _if_allowed(postgres: psycopg.Connection, query: str) -> str:
    """A standby, and some hosted services, refuse these functions."""
    refusals = (
        psycopg.ProgrammingError,
        psycopg.NotSupportedError,
        psycopg.errors.ObjectNotInPrerequisiteState,
    )
    with suppress(*refusals), postgres.transaction():
        [(answer,)] = postgres.execute(query)
        return str(answer)
    return ""
