"""Turns a run of changes of one shape into anonymized rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import Unusable
from pipeline.events.changes import Change
from pipeline.privacy.pseudonyms import KeyedHash
from pipeline.privacy.suppression import Check, Entry, Suppression, normal_form
from pipeline.rows.arrow import row_schema, rows_of
from pipeline.rows.column import ColumnPlan
from pipeline.rows.evolution import Shape
from pipeline.rows.layout import Layout, rule_of
from pipeline.types.temporal import Calendar
from pipeline.types.values import as_text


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
            )
            for name in shape.stored
            if (column := policy.layout.column(name))
        }

    def rows(self, changes: list[Change], partition: int) -> tuple[pa.Table, Outcome]:
        outcome = Outcome()
        unknown: dict[int, list[str]] = {}
        values = list(map(attrgetter("row"), changes))
        arrays = {
            plan.column.physical: plan.convert(
                list(map(itemgetter(self.shape.stored[name]), values)), outcome.failures, unknown
            )
            for name, plan in self.columns.items()
        }
        arrays |= self._own_columns(changes, partition)
        if unknown:
            arrays["_unknown"] = pa.array(
                [unknown.get(index) for index in range(len(changes))], pa.list_(pa.string())
            )
        rows = rows_of(self._schema, len(changes), arrays)
        if self._policy.checks:
            self._find_forgotten(values, rows, outcome)
        if outcome.failures or outcome.forgotten:
            left_out = outcome.failures.keys() | outcome.forgotten
            rows = rows.filter(pa.array([index not in left_out for index in range(len(changes))]))
        return rows, outcome

    def _own_columns(self, changes: list[Change], partition: int) -> dict[str, pa.Array]:
        def column(name: str, kind: pa.DataType) -> pa.Array:
            return pa.array(list(map(attrgetter(name), changes)), kind)

        def constant(value: int, kind: pa.DataType) -> pa.Array:
            return pa.repeat(pa.scalar(value, kind), len(changes))

        one_epoch = changes[0].epoch == changes[-1].epoch
        offsets, lsns = column("offset", pa.uint64()), column("lsn", pa.uint64())
        return {
            "_epoch": constant(changes[0].epoch, pa.uint64()) if one_epoch else column("epoch", pa.uint64()),
            "_position": column("position", pa.uint64()),
            "_offset": offsets,
            "_repair": constant(0, pa.uint64()),
            "_lsn": pc.if_else(pc.equal(lsns, pa.scalar(0, pa.uint64())), offsets, lsns),
            "_deleted": constant(int(self.shape.delete), pa.uint8()),
            "_op": column("op", pa.string()),
            "_partition": constant(partition, pa.int32()),
        } | ({"_changed_at": column("microseconds", pa.int64())} if self._policy.layout.history else {})

    def _find_forgotten(self, values: list[dict[str, Any]], rows: pa.Table, outcome: Outcome) -> None:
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
                self._source_texts(column, values)
                if check.form == "source"
                else self._stored_texts(column, rows)
                for column in check.columns
            ]
            for index, texts in enumerate(zip(*columns, strict=True)):
                if index in outcome.forgotten or suppression.tag(check.table, texts) not in check.tags:
                    continue
                if any(str(values[index][self.shape.matched[c]]) != text for c, text in check.where.items()):
                    continue
                outcome.forgotten.add(index)
                outcome.failures.pop(index, None)
                if not (by_key and check.form == "source") and self.shape.table.envelope != "outbox":
                    outcome.newly_forgotten[index] = self._key_tags(values[index], rows.slice(index, 1))

    def _key_tags(self, value: dict[str, Any], row: pa.Table) -> list[Entry]:
        suppression, name, key = self._policy.suppression, self._policy.layout.table, self.shape.table.key
        source = {column: next(self._source_texts(column, [value])) for column in key}
        stored = {column: next(self._stored_texts(column, row)) for column in key}
        pseudonymous = [suppression.entry(name, stored, "stored")] if stored != source else []
        return [suppression.entry(name, source), *pseudonymous]

    def _source_texts(self, name: str, values: list[dict[str, Any]]) -> Iterator[str]:
        plan, source_field = self.columns.get(name), self.shape.matched[name]
        read = plan.read if plan else str
        normal = normal_form(rule_of(self.shape.table, name), plan.source) if plan else str
        for row in values:
            try:
                yield _NULL if row[source_field] is None else normal(read(row[source_field]))
            except Exception:
                yield _NULL

    def _stored_texts(self, name: str, rows: pa.Table) -> Iterator[str]:
        plan = self.columns.get(name)
        stored = rows[plan.column.physical].to_pylist() if plan else [None] * len(rows)
        return (_NULL if value is None else as_text(value) for value in stored)


_NULL = "\0"  # no Postgres text holds it
