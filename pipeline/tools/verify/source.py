"""Reads a Postgres table in key ranges, each in a short transaction, and anonymizes it as the worker would."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psycopg
import pyarrow as pa
from psycopg import sql

from pipeline.config.tables import TableSettings
from pipeline.errors import BadUsage, Halt, Unusable
from pipeline.events.changes import Change
from pipeline.events.envelope import Schema, Source
from pipeline.events.names import match_columns
from pipeline.privacy.rules import BaseRule, Drop, Json, Keep
from pipeline.rows.arrow import tuples
from pipeline.rows.evolution import Shape
from pipeline.rows.forgotten import Sighting
from pipeline.rows.layout import rule_of
from pipeline.rows.plan import Plan, Policy
from pipeline.tools.verify.digests import Digests, Key
from pipeline.tools.verify.forms import Attribute, Form, form_of

PAGE_ROWS, PAGE_BYTES = 10_000, 8 * 2**20

Record = tuple[Any, ...]  # the source's key as text, then any fields

# Row security would hide rows in silence, and a repair would then delete them. Off, it is an error.
_SESSION = """
    SET default_transaction_read_only = on; SET row_security = off; SET TimeZone = 'UTC';
    SET DateStyle = 'ISO'; SET IntervalStyle = 'postgres'; SET extra_float_digits = 3
"""
_ATTRIBUTES = """
    WITH RECURSIVE walk AS (
        SELECT attnum, attname, atttypid AS declared, atttypid AS base, atttypmod AS modifier, false AS listed
        FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, attname, declared, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
               greatest(modifier, typtypmod), listed OR typtype <> 'd'
        FROM walk JOIN pg_type ON oid = base WHERE typtype = 'd' OR typcategory = 'A'
    )
    SELECT attname, format_type(declared, -1), typname, modifier, listed,
           CASE typtype WHEN 'e' THEN 'text' ELSE format_type(base, modifier) END
    FROM walk JOIN pg_type ON oid = base WHERE typtype <> 'd' AND typcategory <> 'A' ORDER BY attnum
"""
_UNIQUE_INDEXES = """
    SELECT ARRAY(
        SELECT attname::text FROM unnest(indkey) WITH ORDINALITY AS part (number, place)
        JOIN pg_attribute ON attrelid = indrelid AND attnum = number WHERE place <= indnkeyatts ORDER BY place
    ), indisprimary OR indisreplident
    FROM pg_index WHERE indrelid = $1::regclass AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
    ORDER BY indisprimary DESC
"""
_NULLABLE = "SELECT attname FROM pg_attribute WHERE attrelid = $1::regclass AND NOT attnotnull"
# A kept key of these types is stored as Postgres prints it, and any such text can be cast back.
_PLAIN_KEYS = {
    "int2": "int8",
    "int4": "int8",
    "int8": "int8",
    "text": "text",
    "varchar": "text",
    "uuid": "uuid",
}


@dataclass
class Page:
    rows: pa.Table  # with no forgotten or unusable row
    read: int
    forgotten: int
    unusable: list[tuple[Key | None, Unusable]]  # None where it is the key that cannot be used
    sightings: list[Sighting]


class SourceTable:
    # Those under which an hstore or a point is read: their results do not hang on the order of its fields.
    object_rules: tuple[type[BaseRule], ...] = (Keep, Json)

    def __init__(self, postgres: psycopg.Connection, table: TableSettings, policy: Policy) -> None:
        postgres.execute(_SESSION)
        layout = policy.layout
        self._postgres = postgres
        self._table = table
        self._name = self._quoted(*table.source_table(layout.table))
        self._page = 100
        attributes = read_attributes(postgres, table, layout.table)
        # The rows of a table that inherits are its own, and its changes come under its own name.
        [(partitioned,)] = self._query(
            "SELECT relkind = 'p' FROM pg_class WHERE oid = $1::regclass", self._name
        )
        self._from = f"FROM {'' if partitioned else 'ONLY '}{self._name} AS _row"
        fields = match_columns(table, attributes)
        fields |= {name: name for name in attributes.keys() - fields.values()}
        if lacking := [name for name in table.key if name not in fields or not layout.column(name)]:
            cure = "Run `brew-cdc sync`, or correct the config."
            raise Halt("key-changed", f"Postgres or ClickHouse lacks the key column {lacking[0]!r}.", cure)

        self._attribute = {name: attributes[field] for name, field in fields.items()}
        self._stored_forms: dict[str, Form] = {}
        objects = set()
        for column in layout.columns:
            attribute = self._attribute.get(column.name)
            form = attribute and form_of(attribute, column.source_type, table.modes)
            if attribute and attribute.base in ("hstore", "point"):
                objects.add(column.name)
                form = form if isinstance(rule_of(table, column.name), self.object_rules) else None
            if form:
                self._stored_forms[column.name] = form
        self.uncompared = [column for column in layout.columns if column.name not in self._stored_forms]
        wanted = (name for name in fields if not isinstance(rule_of(table, name), Drop))
        self.unstored = [name for name in wanted if not layout.column(name)]
        compared = [column for column in layout.columns if column.name in self._stored_forms]
        self.digests = Digests(layout, compared, objects)

        key = [fields[name] for name in table.key]
        indexes = self._query(_UNIQUE_INDEXES, self._name)
        indexed = next((names for names, _ in indexes if set(names) == set(key)), None)
        self._order = [table.key[key.index(field)] for field in indexed or key]
        # Postgres's key, where the config's is not one of the table's.
        self.other_key: list[str] = (
            [] if indexed else next((names for names, is_key in indexes if is_key), [])
        )
        self._plain_key = all(
            self._attribute[name].base in _PLAIN_KEYS
            and isinstance(rule_of(table, name), Keep)
            and stored.source_type.family in ("integer", "text", "uuid")
            for name in table.key
            if (stored := layout.column(name))
        )
        self.apply(policy)

    def apply(self, policy: Policy) -> None:
        """Takes up the list of forgotten rows, as it is now."""
        self._layout = policy.layout
        # A column that is not stored may still tell that a row is forgotten.
        telling = {name for check in policy.checks for name in (*check.columns, *check.where)}
        unstored = (name for name in telling & self._attribute.keys() if not policy.layout.column(name))
        self._forms = self._stored_forms | {name: _as_received(self._attribute[name]) for name in unstored}
        self._rows = self._plan(list(self._forms), policy)
        # Keys are wanted of forgotten rows too.
        unchecked = Policy(policy.layout, policy.pseudonym, policy.calendar, policy.suppression, [])
        self._keys = self._plan(self._table.key, unchecked)

    def estimate(self) -> int:
        [(rows,)] = self._query("SELECT reltuples::int8 FROM pg_class WHERE oid = $1::regclass", self._name)
        return max(int(rows), 0)

    def null_keys(self) -> int:
        """How many rows have a NULL in their key. No range holds them."""
        nullable = {name for (name,) in self._query(_NULLABLE, self._name)}
        tests = [f"{self._column(n)} IS NULL" for n in self._order if self._attribute[n].name in nullable]
        return int(self._query(f"SELECT count(*) {self._from} WHERE {' OR '.join(tests) or 'false'}")[0][0])

    def every_row(self) -> Iterator[Page]:
        return map(self._anonymized, self._ranges(self._rows))

    def rows_with(
        self, keys: Iterable[Sequence[Key]], among: Callable[[Sequence[Key]], set[Key]]
    ) -> Iterator[Page]:
        """`keys` lists the wanted rows, and `among` picks them out of others."""
        for source_keys in map(self._as_text, keys) if self._plain_key else self._searched(among):
            while source_keys:
                now, source_keys = source_keys[: self._page], source_keys[self._page :]
                if records := self._fetch(now):
                    yield self._anonymized(records)

    def _as_text(self, keys: Sequence[Key]) -> list[Record]:
        physical = [column.physical for name in self._order if (column := self._layout.column(name))]
        texts = (tuple(map(str, key)) for key in tuples(self.digests.key_table(keys), physical))
        return [key for key in texts if "\0" not in "".join(key)]

    def _searched(self, among: Callable[[Sequence[Key]], set[Key]]) -> Iterator[list[Record]]:
        """A pseudonym does not lead back to its row, so all keys are read and hashed again."""
        for records in self._ranges(self._keys):
            keys = self._stored_keys(records, self._keys)
            wanted = among([key for key in keys if key])
            yield [
                record[: len(self._order)] for record, key in zip(records, keys, strict=True) if key in wanted
            ]

    def _ranges(self, plan: Plan) -> Iterator[list[Record]]:
        """Rows that share a key come in one range, or the next would begin after some of them."""
        key = ", ".join(map(self._column, self._order))
        after = ", ".join(f"${place + 1}" for place in range(len(self._order)))
        condition = f"({key}) IS NOT NULL"
        last: Record = ()
        size = 100
        while records := self._query(
            f"{self._select(plan)} WHERE {condition} ORDER BY {key} FETCH FIRST {size} ROWS WITH TIES", *last
        ):
            condition, last = f"({key}) > ({after}) AND ({key}) IS NOT NULL", records[-1][: len(self._order)]
            sample = records[:: len(records) // 20 + 1]
            size = max(1, min(size * 10, PAGE_ROWS, PAGE_BYTES * len(sample) // len(repr(sample))))
            if plan is self._rows:
                self._page = size
            yield records

    def _fetch(self, source_keys: list[Record]) -> list[Record]:
        attributes = [self._attribute[name] for name in self._order]
        casts = (f"k{n}::{_PLAIN_KEYS.get(each.base, each.declared)}" for n, each in enumerate(attributes))
        lists = ", ".join(f"${place + 1}::text[]" for place in range(len(attributes)))
        names = ", ".join(f"k{place}" for place in range(len(attributes)))
        return self._query(
            f"{self._select(self._rows)} WHERE ({', '.join(map(self._column, self._order))}) "
            f"IN (SELECT {', '.join(casts)} FROM unnest({lists}) AS _given ({names}))",
            *map(list, zip(*source_keys, strict=True)),
        )

    def _select(self, plan: Plan) -> str:
        key = [f"concat({self._column(name)})" for name in self._order]
        fields = [self._forms[n].select(self._column(n), self._attribute[n].array) for n in plan.shape.fields]
        return f"SELECT {', '.join(key + fields)} {self._from}"

    def _anonymized(self, records: list[Record]) -> Page:
        rows, outcome = self._rows.rows(self._changes(records, self._rows), 0)
        keys = self._stored_keys([records[index] for index in outcome.failures], self._rows)
        return Page(
            rows,
            len(records),
            len(outcome.forgotten),
            list(zip(keys, outcome.failures.values(), strict=True)),
            outcome.sightings,
        )

    def _stored_keys(self, records: list[Record], selected: Plan) -> list[Key | None]:
        if not records:
            return []
        rows, outcome = self._keys.rows(self._changes(records, selected), 0)
        keys = iter(self.digests.keys(rows))
        return [None if index in outcome.failures else next(keys) for index in range(len(records))]

    def _changes(self, records: list[Record], selected: Plan) -> list[Change]:
        fields, start, nowhere = selected.shape.fields, len(self._order), Source()
        columns = (
            self._encoded(name, [record[start + n] for record in records]) for n, name in enumerate(fields)
        )
        return [
            Change(0, "r", dict(zip(fields, row, strict=True)), None, nowhere)
            for row in zip(*columns, strict=True)
        ]

    def _encoded(self, name: str, values: list[Any]) -> list[Any]:
        encode, array = self._forms[name].encode, self._attribute[name].array
        return [_encoded(value, encode, array) for value in values] if encode else values

    def _plan(self, names: Sequence[str], policy: Policy) -> Plan:
        schema = Schema({name: self._forms[name].wire for name in names})
        return Plan(Shape(self._table, tuple(names), schema, delete=False), policy)

    def _column(self, name: str) -> str:
        return self._quoted("_row", self._attribute[name].name)

    def _quoted(self, *names: str) -> str:
        return sql.Identifier(*names).as_string(self._postgres)

    def _query(self, query: str, *parameters: Any) -> list[Record]:
        try:
            return (
                psycopg.RawCursor(self._postgres)
                .execute(query.encode(), parameters, prepare=False)
                .fetchall()
            )
        except (psycopg.DataError, psycopg.errors.CannotCoerce):
            cause = f"A column of {self._name} has another type in Postgres than in ClickHouse."
            raise Halt("incompatible-type", cause, "`brew-cdc check` names it.") from None


def read_attributes(postgres: psycopg.Connection, table: TableSettings, name: str) -> dict[str, Attribute]:
    source, cursor = (
        sql.Identifier(*table.source_table(name)).as_string(postgres),
        psycopg.RawCursor(postgres),
    )
    if cursor.execute("SELECT to_regclass($1)", [source], prepare=False).fetchone() == (None,):
        raise BadUsage(f"Postgres has no table {source}. Set tables.{name}.source to its schema and name.")
    return {row[0]: Attribute(*row) for row in cursor.execute(_ATTRIBUTES, [source], prepare=False)}


def _as_received(attribute: Attribute) -> Form:
    """The worker matches such a column by Python's text of the event's value."""
    return Form("{x}" if attribute.base == "bool" else "concat({x})")


def _encoded(value: Any, encode: Callable[[Any], Any], array: bool) -> Any:
    if value is None:
        return None
    return [_encoded(element, encode, False) for element in value] if array else encode(value)
