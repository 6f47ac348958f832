"""Debezium's envelope, and what tells it from other records. Fields that are not named here are skipped."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from msgspec import Raw, Struct

from pipeline.types.wire import Wire

ORIGIN = ("name", "db", "schema", "table")  # the fields of `source` that tell one source table from another
Expected = tuple[tuple[str, str], ...]  # some of those fields, each with its value; "" for none
Kind = Literal[
    "envelope", "row", "cloud_event", "heartbeat", "transaction_marker", "logical_message", "not_an_event"
]
ADDED = "__"  # how the fields begin that ExtractNewRecordState adds to a row

Field = TypeVar("Field")


class Source(Struct, gc=False):
    lsn: int | str | None = None
    sequence: Any = None
    ts_ms: Any = None
    ts_us: Any = None
    name: Any = None
    db: Any = None
    schema: Any = None
    table: Any = None
    txId: Any = None

    @property
    def origin(self) -> tuple[str, ...] | None:
        """The source table, by the fields of ORIGIN, if the event names it."""
        if not self.table or type(self.table) is not str:
            return None
        return tuple(
            part if type(part) is str else "" for part in (self.name, self.db, self.schema, self.table)
        )

    @property
    def microseconds(self) -> int:
        """When the source made the change, or 0."""
        moment = self.ts_us or (type(self.ts_ms) is int and self.ts_ms * 1000)
        return moment if type(moment) is int and 0 < moment < 2**53 else 0


class Envelope(Struct, gc=False):
    op: str
    after: dict[str, Any] | None = None
    source: Source | None = None
    before: Raw = Raw(b"null")  # parsed only for a delete; Avro puts a function here


@dataclass(eq=False)
class Schema:
    """The row's columns, as one writer schema describes them."""

    wires: dict[str, Wire]
    aliases: dict[str, list[str]] = field(default_factory=dict)
    opening: bytes = b""  # how its records begin: an Avro header, or JSON up to the payload
    avro_reader: Callable[..., Callable[[bytes], Any]] | None = None  # `envelope_reader`, from `whole` on
    cut: int = 0  # only of the format json-text, which describes no column: see text_format.py


def kind_of(value: Any, key: Collection[str] = ()) -> Kind:
    """Of a record's value, without its converter's wrapper. `key` is the table's, where that is known."""
    if type(value) is Envelope:
        return "envelope"
    if type(value) is not dict:
        return "not_an_event"
    if value.keys() == {"ts_ms"} and "ts_ms" not in key:
        return "heartbeat"
    if "event_count" in value and "data_collections" in value and value.get("status") in ("BEGIN", "END"):
        return "transaction_marker"
    if value.get("op") == "m" and "source" in value and type(value.get("message")) is dict:
        return "logical_message"
    if "specversion" in value and not is_marked(value):
        from_debezium = "iodebeziumop" in value or str(value.get("source")).startswith("/debezium/")
        return "cloud_event" if from_debezium else "row"
    return "row"


def is_envelope(candidate: Envelope) -> bool:
    """Of JSON with a field named op. An unwrapped row may have such a column."""
    return candidate.after is not None or bool(candidate.source) or bytes(candidate.before).startswith(b"{")


def describes_envelope(fields: Mapping[str, Field], type_of: Callable[[Field], object]) -> bool:
    """Of a schema's fields, in Avro's or Kafka Connect's words."""
    op, after = (type_of(fields[name]) if name in fields else None for name in ("op", "after"))
    return op in ("string", "enum") and after in ("record", "struct")


def is_wrapper(value: Any, *, bare: bool) -> bool:
    """What the JSON converter puts around a key or a value. If `bare`, it may lack its schema."""
    if type(value) is not dict:
        return False
    if value.keys() == {"payload"}:
        return bare and type(value["payload"]) is dict
    return value.keys() == {"schema", "payload"} and (
        value["schema"] is None or type(value["schema"]) is dict
    )


def is_marked(row: dict[str, Any]) -> bool:
    """The row shows that ExtractNewRecordState made it."""
    return "__op" in row or "__deleted" in row


def op_of(row: dict[str, Any]) -> Any:
    """Of an unwrapped row."""
    return "d" if row.get("__deleted") in ("true", True) else row.get("__op") or "u"
