"""What is read of Debezium's envelope. Fields that are not named here are skipped, not built."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw, Struct

from pipeline.types.wire import Wire


class Source(Struct, gc=False):
    lsn: int | str | None = None
    sequence: str | None = None
    ts_ms: int | None = None
    ts_us: int | None = None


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
