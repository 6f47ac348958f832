"""The fast path's reader, for the ordinary changes of one known shape.

An ordinary change is an insert, update, delete or snapshot read that has an lsn and keeps its key.
Of a table with no key, only an insert is.
The reader makes no `Change` and builds only the fields that it needs. It never decides what becomes of any
other record: it sets that aside for the slow path's `ChangeReader`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, compress, groupby, repeat
from operator import itemgetter, not_
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import Message
from msgspec import Meta, Raw, Struct, defstruct
from msgspec.structs import astuple
from numpy.typing import NDArray

from pipeline.debezium.batches import EventBatch, Offsets, ShapeKey, columns_of_tails, own_columns
from pipeline.debezium.changes import NEW_KEY_HEADER
from pipeline.debezium.tails import Tails, read_tails
from pipeline.events.avro_envelope import longs
from pipeline.events.batch import ENCODINGS, UPSERTS
from pipeline.events.envelope import Envelope, Expected, Source
from pipeline.events.text_format import SHORTEST_CUT, schema_of
from pipeline.rows.plan import RowPlan
from pipeline.types.json_text import exact_number

# So few records stay in the processor's cache while they are gone through again and again.
_HANDFUL = 400
_WORTH_A_MATRIX = 100  # records
_FLOAT = float | int | str | None  # NaN and the infinities come as text
_BRACE = ord("}")
# msgspec finds a field soonest if they are declared in the order in which Debezium writes them.
_SOURCE_ORDER = "name", "ts_ms", "db", "sequence", "ts_us", "schema", "table", "txId", "lsn"
_UNREAD = Envelope(op="")

Getter = Callable[[str], Sequence[Any]]  # gives some rows' values of a field
Flags = NDArray[np.bool_]


class NeedsSlowPath(Exception):
    """The whole run must take the slow path."""


class OrdinaryChanges(NamedTuple):
    """Those of a run of records, and what else it holds."""

    batches: Sequence[EventBatch] = ()  # the upserts and then the deletes, where there are any
    tombstones: Sequence[int] = ()  # their indexes in the run
    others: Sequence[Message] = ()  # the slow path's
    deletes: Sequence[int] = ()  # their offsets


class _Sources(NamedTuple):
    """All that is kept of some events beside their rows, so that they are freed while they are in the cache."""

    ops: Sequence[str]
    lsns: Sequence[int]
    sequences: Sequence[Any]
    transactions: Sequence[int | None]
    microseconds: Sequence[int]


class _Columns:
    """A batch in the making."""

    def __init__(self, fields: Iterable[str], in_arrow: Collection[str] = ()) -> None:
        self.values: dict[str, list[Any]] = {field: [] for field in fields if field not in in_arrow}
        self.pieces: dict[str, list[pa.Array]] = {field: [] for field in in_arrow}
        # Each item of these two is of the next few changes.
        self.offsets: list[Offsets] = []
        self.sources: list[Tails | _Sources] = []

    def batch(self, shape: ShapeKey, partition: int) -> EventBatch:
        parts, start = [], 0
        for are_tails, group in groupby(self.sources, lambda each: isinstance(each, Tails)):
            own: list[Any] = list(group)
            offsets = np.concatenate(self.offsets[start : (start := start + len(own))])
            if are_tails:
                parts.append(columns_of_tails(partition, offsets, own))
            else:  # it raises on an lsn that has over 64 bits
                ops, *others = (list(chain.from_iterable(each)) for each in zip(*own, strict=True))
                parts.append(own_columns(partition, ops, offsets.tolist(), *others))
        columns = (
            parts[0] if len(parts) == 1 else {n: pa.concat_arrays([p[n] for p in parts]) for n in parts[0]}
        )
        _require(not columns["_lsn"].null_count and pc.min(columns["_lsn"]).as_py() > 0)
        values, encoded = self.values, {field: pa.concat_arrays(each) for field, each in self.pieces.items()}
        return EventBatch(
            columns,
            lambda field: values[field] if field in values else encoded[field].to_pylist(),
            encoded,
            shape=shape,
        )


class FastReader:
    def __init__(
        self, plan: RowPlan, encodings: Mapping[str, type], max_bytes: int, expected: Expected, *, timed: bool
    ) -> None:
        """`plan` is for upserts. It takes only events of the `expected` source table, and their times if `timed`.

        In an upsert, a field of `encodings` must be NULL or of that type, and goes straight into Arrow.
        """
        schema, fields = plan.shape.schema, plan.shape.fields
        self.plan, self.encodings = plan, encodings
        self._max_bytes = min(max_bytes, schema.cut - 1) if schema and schema.cut else max_bytes
        self._has_numerics = any(family.startswith("numeric") for family in plan.families.values())
        self._timed, self._is_keyed = timed, bool(plan.shape.table.key)
        self._upserts = UPSERTS if self._is_keyed else {"c"}
        self._is_upsert = _flags(chr(byte) in self._upserts for byte in range(256))  # by the byte of an op
        self._fields = set(fields)
        self._shapes = [(schema, delete, fields) for delete in (False, True)]
        self._opening = schema.opening if schema else b""
        self._avro = schema.avro_reader(timed, expected) if schema and schema.avro_reader else None
        self._places = {field: place for place, field in enumerate(fields)}
        if not self._avro:
            key = {plan.shape.matched[name] for name in plan.shape.table.key}
            self._json, self._json_rows = _typed_json(
                fields, key, _source(timed, expected), plan.families, encodings
            )

    def read(self, messages: Sequence[Message], partition: int) -> OrdinaryChanges:
        """Raises NeedsSlowPath if none is ordinary, or too many are not."""
        wanted = self.plan.shape.needed
        upserts, deletes = _Columns(wanted, self.encodings), _Columns(wanted)
        tombstones: list[int] = []
        others: list[Message] = []
        seen = 0
        try:
            for start in range(0, len(messages), _HANDFUL):
                handful = list(messages[start : start + _HANDFUL])
                values: list[Any] = list(map(Message.value, handful))
                offsets = _offsets(handful)
                if not all(values):
                    present = _flags(values)
                    tombstones += (start + np.flatnonzero(~present)).tolist()
                    handful, values = list(compress(handful, values)), list(filter(None, values))
                    offsets = offsets[present]
                others += self._read(handful, values, offsets, upserts, deletes)
                seen += len(values)
                _require(len(others) <= _HANDFUL // 2 + seen - len(others))
            made = zip((upserts, deletes), self._shapes, strict=True)
            batches = [each.batch(shape, partition) for each, shape in made if each.offsets]
            _require(bool(batches))
        except Exception:  # whatever it was, the slow path will tell
            raise NeedsSlowPath from None
        deleted = [offset for each in deletes.offsets for offset in each.tolist()]
        return OrdinaryChanges(batches, tombstones, others, deleted)

    def _read(
        self, messages: list[Any], values: list[bytes], offsets: Offsets, upserts: _Columns, deletes: _Columns
    ) -> list[Message]:
        """Returns those that are not ordinary."""
        # Without a record key, Debezium sends a key change as one update.
        longest = max(map(len, values), default=0)
        _require(longest <= self._max_bytes and (not self._is_keyed or all(map(Message.key, messages))))
        if not self._opening:
            # Headers are slow to read, and only a numeric or a cut value could pass for one of another format.
            told = messages if self._has_numerics or longest >= SHORTEST_CUT else messages[:1] + messages[-1:]
            headers: list[Any] = list(map(Message.headers, told))
            unlike = headers[:1] if headers[1:] == headers[:-1] else headers
            _require(all(schema_of(each) is self.plan.shape.schema for each in unlike))
        events, tails = self._decoded(values)
        if tails:
            are_upserts = self._is_upsert[tails.ops]
        else:
            are_upserts = _flags([event.after and event.op in self._upserts for event in events])
        rows = [event.after for event in _chosen(events, are_upserts)]
        _require(all(rows))
        self._add(upserts, rows, are_upserts, events, tails, offsets)
        if not (rest := np.flatnonzero(~are_upserts).tolist()):
            return []
        ops = tails.ops.tobytes().decode() if tails else [event.op for event in events]
        rows = [self._deleted_row(ops[index], events[index], messages[index]) for index in rest]
        are_deletes = np.zeros_like(are_upserts)
        are_deletes[list(compress(rest, rows))] = True
        self._add(deletes, list(filter(None, rows)), are_deletes, events, tails, offsets)
        return [messages[index] for index in compress(rest, map(not_, rows))]

    def _deleted_row(self, op: str, event: Any, message: Message) -> Any:
        """None unless it is a delete, and no half of a key change."""
        if op != "d" or not self._is_keyed or NEW_KEY_HEADER in dict(message.headers() or ()):
            return None
        if not self._avro:
            return event.before
        row = event.before()
        return row if row and row.keys() == self._fields else None

    def _decoded(self, values: list[bytes]) -> tuple[list[Any], Tails | None]:
        """Returns _UNREAD for each that has another schema or shape. With tails, the events have only their rows."""
        if not self._avro and (found := self._rows_and_tails(values)):
            return found
        opening, length = self._opening, len(self._opening)
        if self._avro:
            values = [each if each.startswith(opening) else b"" for each in values]
        elif opening:  # most of the record is its schema, which is compared and neither parsed nor copied
            values = [
                each[length:-1] if each.startswith(opening) and each[-1] == _BRACE else b"" for each in values
            ]
        events: list[Any] = []
        decoded = map(self._avro or self._json, values)
        while len(events) < len(values):
            try:
                events += decoded  # it keeps those before a failure, and then goes on after it
            except Exception:
                events.append(_UNREAD)
        return events, None

    def _rows_and_tails(self, values: list[bytes]) -> tuple[list[Any], Tails] | None:
        """Returns the events with nothing but their rows, if all are ordinary and end alike."""
        opening = self._opening
        with suppress(msgspec.MsgspecError, ValueError, RecursionError):
            if (
                len(values) >= _WORTH_A_MATRIX
                and (tails := read_tails(values, timed=self._timed))
                and (not opening or all(map(bytes.startswith, values, repeat(opening))))
            ):
                self._json(values[0][len(opening) : -1] if opening else values[0])
                rows = map(itemgetter(slice(len(opening), -tails.length)), values)
                events = self._json_rows(b"}\n".join([*rows, b""]))
                return (events, tails) if len(events) == len(values) else None
        return None

    def _add(
        self,
        columns: _Columns,
        rows: list[Any],
        chosen: Flags,
        events: list[Any],
        tails: Tails | None,
        offsets: Offsets,
    ) -> None:
        """`rows` are those of the `chosen` events."""
        if not rows:
            return
        columns.sources.append(tails.among(chosen) if tails else self._sources(list(_chosen(events, chosen))))
        columns.offsets.append(offsets[chosen])
        getter = self._getter(rows)
        for field, values in columns.values.items():
            values += getter(field)
        for field, pieces in columns.pieces.items():
            kind, given = self.encodings[field], getter(field)
            # A union may have several types, and Arrow would convert some. JSON's decoder has refused them.
            _require(not self._avro or set(map(type, given)) <= {kind, NoneType})
            pieces.append(pa.array(given, ENCODINGS[kind]))

    def _sources(self, events: list[Any]) -> _Sources:
        if self._avro and not self._timed:
            ops, _, _, lsns, transactions, sequences = zip(*map(astuple, events), strict=True)
            return _Sources(ops, longs(lsns), sequences, longs(transactions), ())
        return _Sources(
            [event.op for event in events],
            [event.source.lsn for event in events],
            [event.source.sequence for event in events],
            [event.source.txId for event in events],
            [event.source.microseconds for event in events] if self._timed else [],
        )

    def _getter(self, rows: list[Any]) -> Getter:
        if self._avro:
            return lambda field: list(map(itemgetter(field), rows))
        by_place = list(zip(*map(astuple, rows), strict=True))
        return lambda field: by_place[self._places[field]]


def _offsets(messages: Sequence[Any]) -> Offsets:
    """They rise, and mostly by one."""
    first, last = messages[0].offset(), messages[-1].offset()
    if last - first == len(messages) - 1:
        return np.arange(first, last + 1, dtype=np.uint64)
    return np.fromiter(map(Message.offset, messages), np.uint64, len(messages))


def _flags(items: Iterable[Any]) -> Flags:
    return np.frombuffer(bytes(map(bool, items)), np.bool_)


def _chosen(items: Iterable[Any], flags: Flags) -> Iterator[Any]:
    return compress(items, flags.tobytes())


def _source(timed: bool, expected: Expected) -> type[Struct]:
    """msgspec checks a Literal without building its text."""
    literal: Any = Literal
    fields: list[Any] = [
        ("lsn", Annotated[int, Meta(gt=0)]),
        ("sequence", Any, None),
        ("txId", int | None, None),
    ]
    fields += [(name, literal[text]) if text else (name, literal["", None], None) for name, text in expected]
    fields += [("ts_ms", Any, None), ("ts_us", Any, None)] * timed
    fields.sort(key=lambda field: _SOURCE_ORDER.index(field[0]))
    return defstruct(
        "Source", fields, namespace={"microseconds": Source.microseconds}, kw_only=True, gc=False
    )


def _typed_json(
    fields: Sequence[str],
    key: set[str],
    source: type[Struct],
    families: Mapping[str, str],
    encodings: Mapping[str, type],
) -> tuple[Callable[[bytes], Any], Callable[[bytes], list[Any]]]:
    """Returns a decoder of an event, and one of lines of events that have only their rows.

    Each refuses a row that has other fields. A row has them in the order given.
    """
    attributes = {field: f"c{number}" for number, field in enumerate(fields)}
    rename = {attribute: field for field, attribute in attributes.items()}
    strict: dict[str, Any] = {"rename": rename, "forbid_unknown_fields": True, "kw_only": True, "gc": False}
    types: dict[str, Any] = {field: _FLOAT for field, family in families.items() if family == "float"}
    types |= {field: encoding | None for field, encoding in encodings.items()}
    try:
        columns: list[Any] = [(attribute, types.get(field, Any)) for attribute, field in rename.items()]
        after = defstruct("After", columns, **strict)
        before = defstruct("Before", [a if f in key else (a, Raw, None) for a, f in rename.items()], **strict)
    except ValueError:  # msgspec takes no name that JSON must escape
        raise NeedsSlowPath from None
    parts: list[Any] = [
        ("before", before | None, None),
        ("after", after | None, None),
        ("source", source),
        ("op", Literal["c", "u", "r", "d"]),
    ]
    # A call for each number costs time, so it is made only where a digit could be lost.
    exact = (
        exact_number if any(family.startswith(("numeric", "json")) for family in families.values()) else None
    )
    decoder = msgspec.json.Decoder(defstruct("Event", parts, kw_only=True, gc=False), float_hook=exact)
    rows = defstruct("Rows", parts[:2], forbid_unknown_fields=True, gc=False)
    return decoder.decode, msgspec.json.Decoder(rows, float_hook=exact).decode_lines


def _require(ordinary: bool) -> None:
    if not ordinary:
        raise NeedsSlowPath
