"""Turns a batch of changes into anonymized rows that are ready to be stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from types import NoneType
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.tables import type_objection
from pipeline.errors import Halt, Unusable
from pipeline.events.batch import ChangeBatch, Stop, repeated
from pipeline.privacy.pseudonyms import KeyedHash, fingerprint
from pipeline.rows.arrow import row_schema, rows_of, unpacked_value
from pipeline.rows.column import ColumnPlan
from pipeline.rows.evolution import Shape
from pipeline.rows.fit import note_misfits
from pipeline.rows.forgotten import Match, Move, Screen
from pipeline.rows.keyless import with_digests
from pipeline.rows.layout import Layout, incompatible, rule_of, typed
from pipeline.rows.mentions import MentionScreen
from pipeline.rows.suppression import Check, Suppression
from pipeline.rows.version import version_columns
from pipeline.types.postgres import widen
from pipeline.types.shown import shown_type
from pipeline.types.temporal import Calendar


class _LazyValues(dict[str, list[Any]]):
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
class LeftOut:
    """What became of the changes that gave no row, by their index."""

    failures: dict[int, Unusable] = field(default_factory=dict)
    forgotten: set[int] = field(default_factory=set)
    # Those that had a forgotten person's address, and whether in their key. The others give a row without it.
    mentions: dict[int, bool] = field(default_factory=dict)
    matches: list[Match] = field(default_factory=list)

    def newly_tied(self, changes: ChangeBatch) -> list[int]:
        """Returns the updates that tie a row to a forgotten person. Each must take its earlier state away too."""
        tied = (each.row for each in self.matches if each.by in ("tie", "value"))
        return [index for index in tied if changes["_op"][index].as_py() == "u"]


@dataclass
class Replacement:
    """Anonymized values of one column, which take the place of those that some changes came with."""

    indexes: list[int] = field(default_factory=list)
    values: pa.Array | None = None
    failures: dict[int, Unusable] = field(default_factory=dict)  # by index
    excused: list[int] = field(default_factory=list)  # a NULL there may not be the source's

    def applied(self, old: pa.Array | None, length: int) -> pa.Array | None:
        if self.values is None:
            return old
        places = dict(zip(self.indexes, count(length)))
        both = pa.concat_arrays([pa.nulls(length, self.values.type) if old is None else old, self.values])
        return both.take(pa.array([places.get(index, index) for index in range(length)], pa.int64()))


class RowPlan:
    def __init__(self, shape: Shape, policy: Policy, *, from_events: bool = True) -> None:
        """Only values `from_events` can be Debezium's placeholders."""
        self.shape = shape
        self._policy = policy
        self._schema = row_schema(policy.layout)
        table = shape.table
        self.columns = {
            name: ColumnPlan(
                column,
                rule_of(table, name),
                shape.wire(name, column.source_type),
                shape.modes,
                policy.calendar,
                policy.pseudonym,
                key=name in table.key,
                infinite_ends=policy.layout.infinite_ends,
                from_events=from_events,
            )
            for name in shape.stored
            if (column := policy.layout.column(name))
        }
        own = {plan.column.physical for plan in self.columns.values()}
        self._defaults = {
            physical: unpacked_value(packed, self._schema.field(physical).type)
            for physical, packed in policy.layout.defaults.items()
            if not (shape.delete or physical in own)
        }
        self.screen = Screen(shape, self.columns, policy.suppression, policy.checks)
        self._mentions = MentionScreen(
            {name: plan.column for name, plan in self.columns.items() if rule_of(table, name).uses_secret()}
            | {
                each.name: each
                for each in policy.layout.columns
                if each.secret and each.physical in self._defaults
            },
            table.key,
            policy.suppression,
            policy.checks,
            fingerprint(policy.pseudonym),
            lambda: RowPlan(shape, replace(policy, pseudonym=policy.suppression.hash, checks=[])).columns,
        )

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

    def encodings(self, changes: ChangeBatch) -> dict[str, type]:
        """Returns, by field, the one type that these have there, if its column can be converted in Arrow."""
        found = {}
        for name, plan in self.columns.items():
            source_field = self.shape.stored[name]
            kinds = set(map(type, changes.values(source_field))) - {NoneType}
            if len(kinds) == 1 and kinds <= plan.readers.keys():
                found[source_field] = kinds.pop()
        return found

    def widened(self, changes: ChangeBatch, failed: list[int], secret: str) -> Layout:
        """Returns the layout that holds the values of the `failed` changes, as a schema would have told.

        It is for the format json-text. Raises Stop at a value that shows a type which its column cannot take on.
        """
        layout, values = self._policy.layout, _LazyValues(changes.values)
        for index in failed:
            for name, plan in self.columns.items():
                value, column = values[self.shape.stored[name]][index], layout.column(name)
                if column is None or plan.can_read(value):
                    continue
                rule, shown = rule_of(self.shape.table, name), shown_type(value, column.source_type)
                try:
                    if (wider := widen(column.source_type, shown)) and type_objection(rule, wider):
                        raise incompatible(layout.table, name, column.source, shown)
                    if wider != column.source_type:
                        layout = typed(layout, name, rule, secret, wider, shown)
                except Halt as halt:
                    raise Stop(changes["_offset"][index].as_py(), halt) from None
        return layout

    def convert(
        self, changes: ChangeBatch, replacements: Mapping[str, Replacement] | None = None
    ) -> tuple[pa.Table, LeftOut]:
        """Applies each column's rule, and then the `replacements` by column. No value in the clear goes further."""
        values, outcome, indexes = _LazyValues(changes.values), LeftOut(), range(len(changes))
        unknown: dict[int, list[str]] = {}
        arrays = {**changes.columns, **version_columns(changes)}
        arrays["_deleted"] = repeated(self.shape.delete, pa.uint8(), len(changes))
        if not self._policy.layout.history:
            arrays.pop("_changed_at", None)
        for physical, value in self._defaults.items():
            until = pa.scalar(self._policy.layout.defaults_until.get(physical, 2**64 - 1), pa.uint64())
            is_earlier = pc.less_equal(changes["_position"], until)
            arrays[physical] = pa.repeat(value, 1).take(pc.if_else(is_earlier, 0, None))
        for name, plan in self.columns.items():
            source_field, array = self.shape.stored[name], None
            if source_field in changes.encoded:
                array = plan.convert_encoded(changes.encoded[source_field])
            elif source_field in changes.printed:
                array = plan.convert_printed(changes.printed[source_field])
            if array is None:
                array = plan.convert(values[source_field], outcome.failures, unknown)
            arrays[plan.column.physical] = array
            for index in changes.unchanged.get(source_field, ()):
                unknown.setdefault(index, []).append(plan.column.physical)
        excused = dict(unknown)
        for column in self._policy.layout.columns if replacements else ():
            if replacements and (new := replacements.get(column.name)):
                if (array := new.applied(arrays.get(column.physical), len(changes))) is not None:
                    arrays[column.physical] = array
                outcome.failures = new.failures | outcome.failures
                for index in unknown.keys() & new.indexes:
                    unknown[index] = [each for each in unknown[index] if each != column.physical]
                excused |= {index: [*excused.get(index, ()), column.physical] for index in new.excused}
        note_misfits(self._policy.layout, arrays, excused, outcome.failures)
        if unknown:
            arrays["_unknown"] = pa.array(
                [unknown.get(index) or None for index in indexes], pa.list_(pa.string())
            )
        rows = rows_of(self._schema, len(indexes), arrays)
        if self._policy.checks:
            blanked, outcome.mentions = self._mentions.blank(
                lambda name: values[self.shape.stored[name]], rows
            )
            named = {index for index, in_key in outcome.mentions.items() if in_key}
            (outcome.forgotten, outcome.matches), rows = self.screen.look(values, rows, named), blanked
            for index in outcome.forgotten:
                outcome.failures.pop(index, None)
        if outcome.failures or outcome.forgotten:
            left_out = outcome.failures.keys() | outcome.forgotten
            rows = rows.filter(pa.array([index not in left_out for index in indexes]))
        if self._policy.layout.keyless:
            rows = with_digests(rows, self._policy.layout, self._policy.pseudonym)
        return rows, outcome


class Truncate(NamedTuple):
    epoch: int
    lsn: int  # or its offset, where it has none
    offset: int
    microseconds: int


@dataclass(kw_only=True)
class VersionedRows:
    """Anonymized rows with their versions, from whatever source, and what must be stored along with them."""

    rows: list[pa.Table] = field(default_factory=list)
    truncates: list[Truncate] = field(default_factory=list)
    matches: list[Match] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)  # only where some row of the table is forgotten
    # Only for a table with no key, from Kafka:
    doubts: set[str] = field(default_factory=set)  # why the events may not tell how many rows there are
    high: int = 0  # the highest position of their partition before them
    stored_to: int = -1  # in a replay, the last offset whose change was applied before
    is_shared: bool = False  # other workers may be storing other partitions
