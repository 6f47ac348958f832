"""Turns a run of changes of one shape into anonymized rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from pipeline.errors import Unusable
from pipeline.events.changes import Change
from pipeline.events.columns import Columns
from pipeline.privacy.pseudonyms import KeyedHash
from pipeline.rows.arrow import OWN_FIELDS, equally_long, numbers, repeated, row_schema, rows_of
from pipeline.rows.column import ColumnPlan
from pipeline.rows.evolution import Shape
from pipeline.rows.fit import note_misfits
from pipeline.rows.layout import Layout, rule_of
from pipeline.rows.suppression import Check, Entry, Suppression, normal_form
from pipeline.types.temporal import Calendar
from pipeline.types.values import as_text

Values = dict[str, list[Any]]  # by field


class LazyValues(Values):
    """Makes a field's values when they are first wanted."""

    def __init__(self, make: Callable[[str], list[Any]]) -> None:
        self._make = make

    def __missing__(self, name: str) -> list[Any]:
        return self.setdefault(name, self._make(name))


@dataclass(frozen=True)
class Policy:
    """All that decides what becomes of one table's values."""

    layout: Layout
    pseudonym: KeyedHash
    calendar: Calendar
    suppression: Suppression
    checks: list[Check]


@dataclass
class Outcome:
    """What became of the changes that gave no row, by their index."""

    failures: dict[int, Unusable] = field(default_factory=dict)
    forgotten: set[int] = field(default_factory=set)
    # Rows found forgotten by another column than their key. From now on the key says so too.
    newly_forgotten: dict[int, list[Entry]] = field(default_factory=dict)


class Plan:
    def __init__(self, shape: Shape, policy: Policy) -> None:
        self.shape = shape
        self._policy = policy
        self._schema = row_schema(policy.layout)
        table = shape.table
        self.columns = {
            name: ColumnPlan(
                column,
                rule_of(table, name),
                shape.wire(name, column.source_type),
                table.modes,
                policy.calendar,
                policy.pseudonym,
                key=name in table.key,
                infinite_ends=policy.layout.infinite_ends,
            )
            for name in shape.stored
            if (column := policy.layout.column(name))
        }

    @property
    def families(self) -> dict[str, str]:
        """{stored field: its type's family}, with [] after that of an array."""
        stored = self.shape.stored
        return {
            stored[name]: plan.source.family + "[]" * plan.source.array for name, plan in self.columns.items()
        }

    @property
    def new_ends(self) -> dict[str, bool]:
        """The rows that it has made may be stored only once these are among the layout's `infinite_ends`."""
        return {end: infinite for plan in self.columns.values() for end, infinite in plan.new_ends.items()}

    def rows(self, changes: list[Change], partition: int) -> tuple[pa.Table, Outcome]:
        return self.convert(
            Columns.of(changes, self.shape.needed, timed=self._policy.layout.history), partition
        )

    def convert(self, changes: Columns, partition: int) -> tuple[pa.Table, Outcome]:
        return self._convert(changes.values, self._own_columns(changes, partition))

    def convert_loaded(
        self, printed: dict[str, pa.Array], values: Values, length: int, position: int, microseconds: int
    ) -> tuple[pa.Table, Outcome]:
        """For rows that come straight from Postgres. `values` is asked only for fields that `printed` cannot settle."""
        fixed = dict.fromkeys(("_epoch", "_offset", "_repair", "_deleted", "_partition"), 0)
        fixed |= {"_position": position, "_lsn": position, "_changed_at": microseconds}
        arrays = {name: repeated(n, OWN_FIELDS[name], length) for name, n in fixed.items()}
        arrays["_op"] = equally_long(b"r" * length, 1)
        for name, plan in self.columns.items():
            texts = printed.get(self.shape.stored[name])
            if texts is not None and (array := plan.convert_printed(texts)) is not None:
                arrays[plan.column.physical] = array
        return self._convert(values, arrays)

    def _convert(self, values: Values, arrays: dict[str, pa.Array]) -> tuple[pa.Table, Outcome]:
        """`arrays` has our own columns, and any others that are ready."""
        outcome, indexes = Outcome(), range(len(arrays["_op"]))
        unknown: dict[int, list[str]] = {}
        arrays = arrays | {
            plan.column.physical: plan.convert(values[self.shape.stored[name]], outcome.failures, unknown)
            for name, plan in self.columns.items()
            if plan.column.physical not in arrays
        }
        note_misfits(self._policy.layout, arrays, unknown, outcome.failures)
        if unknown:
            arrays["_unknown"] = pa.array(list(map(unknown.get, indexes)), pa.list_(pa.string()))
        rows = rows_of(self._schema, len(indexes), arrays)
        if self._policy.checks:
            self._find_forgotten(values, rows, outcome)
        if outcome.failures or outcome.forgotten:
            left_out = outcome.failures.keys() | outcome.forgotten
            rows = rows.filter(pa.array([index not in left_out for index in indexes]))
        return rows, outcome

    def _own_columns(self, changes: Columns, partition: int) -> dict[str, pa.Array]:
        length, lsns = len(changes), changes.lsns
        if not all(lsns):
            lsns = [lsn or offset for lsn, offset in zip(lsns, changes.offsets, strict=True)]
        own_lsns, epochs = numbers(lsns), changes.epochs
        one_epoch = length and epochs[0] == epochs[-1]  # they never fall
        return {
            "_epoch": repeated(epochs[0], pa.uint64(), length) if one_epoch else numbers(epochs),
            "_position": own_lsns if changes.positions is lsns else numbers(changes.positions),
            "_offset": numbers(changes.offsets),
            "_repair": repeated(0, pa.uint64(), length),
            "_lsn": own_lsns,
            "_deleted": repeated(self.shape.delete, pa.uint8(), length),
            "_op": equally_long("".join(changes.ops).encode(), 1),
            "_partition": repeated(partition, pa.int32(), length),
        } | ({"_changed_at": pa.array(changes.microseconds, pa.int64())} if changes.microseconds else {})

    def _find_forgotten(self, values: Values, rows: pa.Table, outcome: Outcome) -> None:
        suppression, name, key = self._policy.suppression, self._policy.layout.table, self.shape.table.key
        for check in self._policy.checks:
            by_key = check.table == name and set(check.columns) == set(key)
            # Beside its key, a delete may hold made-up values.
            if (self.shape.delete and not by_key) or not self.shape.matched.keys() >= {
                *check.columns,
                *check.where,
            }:
                continue
            columns = [
                self._source_texts(column, values[self.shape.matched[column]])
                if check.form == "source"
                else self._stored_texts(column, rows)
                for column in check.columns
            ]
            for index, tag in enumerate(suppression.tags(check.table, zip(*columns, strict=True))):
                if tag not in check.tags or index in outcome.forgotten:
                    continue
                found = {c: values[self.shape.matched[c]][index] for c in (*check.where, *key)}
                if any(str(found[column]) != text for column, text in check.where.items()):
                    continue
                outcome.forgotten.add(index)
                outcome.failures.pop(index, None)
                if not (by_key and check.form == "source") and self.shape.table.envelope != "outbox":
                    outcome.newly_forgotten[index] = self._key_tags(found, rows.slice(index, 1))

    def _key_tags(self, values: dict[str, Any], row: pa.Table) -> list[Entry]:
        suppression, name, key = self._policy.suppression, self._policy.layout.table, self.shape.table.key
        source = {column: next(self._source_texts(column, [values[column]])) for column in key}
        stored = {column: next(self._stored_texts(column, row)) for column in key}
        pseudonymous = [suppression.entry(name, stored, "stored")] if stored != source else []
        return [suppression.entry(name, source), *pseudonymous]

    def _source_texts(self, name: str, values: list[Any]) -> Iterator[str]:
        plan = self.columns.get(name)
        read = plan.read if plan else str
        normal = normal_form(rule_of(self.shape.table, name), plan.source) if plan else str
        for value in values:
            try:
                yield _NULL if value is None else normal(read(value))
            except Exception:
                yield _NULL

    def _stored_texts(self, name: str, rows: pa.Table) -> Iterator[str]:
        plan = self.columns.get(name)
        stored = rows[plan.column.physical].to_pylist() if plan else [None] * len(rows)
        return (_NULL if value is None else as_text(value) for value in stored)


_NULL = "\0"  # no Postgres text holds it
