"""Confluent-framed Avro: a zero byte, a schema id, and the record."""

import io
import json
from typing import Any

import fastavro

from pipeline.errors import Unusable
from pipeline.events.envelope import Envelope, Schema, Source
from pipeline.events.registry import Registry
from pipeline.types.wire import avro_branch, from_avro

_HEADER = 5
_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")


class Writer:
    """One writer schema, ready to read with."""

    def __init__(self, text: str) -> None:
        named: dict[str, Any] = {}
        given = json.loads(text)
        top = avro_branch(fastavro.parse_schema(given, named), named)
        self._plain = fastavro.parse_schema(_without_annotations(given))
        fields = {field["name"]: avro_branch(field["type"], named) for field in top.get("fields", ())}
        self._enveloped = "op" in fields and fields.get("after", {}).get("type") == "record"
        columns = (fields["after"] if self._enveloped else top).get("fields", ())
        self.schema = Schema(
            {column["name"]: from_avro(column["type"], named) for column in columns},
            {column["name"]: column["aliases"] for column in columns if "aliases" in column},
        )

    def read(self, data: bytes, envelopes: bool) -> Any:
        stream = io.BytesIO(data)
        stream.seek(_HEADER)
        record: Any = fastavro.schemaless_reader(stream, self._plain)
        if stream.tell() != len(data):
            raise ValueError("written with another schema")
        if not (envelopes and self._enveloped):
            return record
        source = record.get("source") or {}
        position = Source(source.get("lsn"), source.get("sequence"), source.get("ts_ms"), source.get("ts_us"))
        return Envelope(record["op"], record["after"], position, record.get("before"))


class Writers:
    """Fetches each writer schema once."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._known: dict[bytes, Writer] = {}

    def of(self, data: bytes) -> Writer:
        return self._known.get(data[:_HEADER]) or self._fetch(data[:_HEADER])

    def _fetch(self, header: bytes) -> Writer:
        if len(header) < _HEADER or header[1] > 127:
            raise Unusable("malformed")
        if not self._registry.url:
            raise Unusable("avro_without_registry")
        text = self._registry.schema(int.from_bytes(header))
        if text is None:
            raise Unusable("unknown_schema")
        try:
            writer = self._known[header] = Writer(text)
        except Exception:
            raise Unusable("bad_schema") from None
        return writer


def _without_annotations(schema: Any) -> Any:
    """Leaves out logical types, so that values arrive as in JSON: fastavro cannot hold an infinite date."""
    if isinstance(schema, list):
        return [_without_annotations(branch) for branch in schema]
    if not isinstance(schema, dict):
        return schema
    if schema["type"] in _PRIMITIVES:
        return schema["type"]
    plain = {name: value for name, value in schema.items() if name != "logicalType"}
    if "fields" in plain:
        plain["fields"] = [
            {"name": field["name"], "type": _without_annotations(field["type"])} for field in plain["fields"]
        ]
    for part in {"items", "values"} & plain.keys():
        plain[part] = _without_annotations(plain[part])
    if plain.get("items") == "null":  # such items take no bytes, so a few bytes could claim billions
        raise ValueError("an array of nothing")
    return plain
