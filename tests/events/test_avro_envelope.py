"""The compiled envelope reader gives what fastavro gives."""

import io
import json

import fastavro
import pytest

from pipeline.events.avro import Writer, _without_annotations
from pipeline.events.avro_envelope import longs
from pipeline.events.decode import before_of
from pipeline.events.envelope import Envelope
from tests.support import recordings


def compare(writer, schema, data):
    wanted = fastavro.schemaless_reader(io.BytesIO(data[5:]), schema)
    found = writer.read(data, True)
    source = {name: getattr(found.source, name) for name in found.source.__struct_fields__}
    # As text, since NaN equals nothing.
    assert repr((found.op, found.after, before_of(found))) == repr(
        (wanted["op"], wanted["after"], wanted["before"])
    )
    assert source == {name: wanted["source"].get(name) for name in source}


def test_every_recorded_envelope_reads_as_in_fastavro():
    compared = 0
    for name in (name for name in recordings.names() if "avro" in recordings.formats(name)):
        texts = {schema_id: entry["schema"] for schema_id, entry in recordings.registered(name).items()}
        writers = {schema_id: Writer(text) for schema_id, text in texts.items()}
        for value in filter(None, (record.value for record in recordings.load(name, "avro"))):
            schema_id = int.from_bytes(value[:5])
            if type(writers[schema_id].read(value, True)) is Envelope:
                compare(writers[schema_id], _without_annotations(json.loads(texts[schema_id])), value)
                compared += 1
    assert compared > 300


def test_odd_names_and_types_stay_data_and_a_cut_record_is_refused():
    columns = {
        "'); import os #": ["null", "string"],
        "{}": ["long", "string", "null"],
        "d": {"type": "map", "values": "long"},
        "p": {"type": "enum", "name": "Roast", "symbols": ["light", "dark"]},
        "n": "Roast",
        "long": "long",
    }
    row = {
        "type": "record",
        "name": "Row",
        "fields": [{"name": n, "type": kind} for n, kind in columns.items()],
    }
    source = {"type": "record", "name": "Source", "fields": [{"name": "scn", "type": "string"}]}
    parts = {"before": ["null", row], "after": ["null", "Row"], "source": source, "op": "string"}
    schema = {
        "type": "record",
        "name": "Envelope",
        "fields": [{"name": n, "type": k} for n, k in parts.items()],
    }
    values = dict(zip(columns, ["é" * 9000, "x", {"a": -1}, "dark", "light", -(2**63)], strict=True))
    stream = io.BytesIO()
    fastavro.schemaless_writer(
        stream, schema, {"before": values, "after": values, "source": {"scn": "1"}, "op": "u"}
    )
    data, writer = b"\0\0\0\0\1" + stream.getvalue(), Writer(json.dumps(schema))
    compare(writer, schema, data)
    for damaged in (data[:-1], data[:100], data + b"\0"):
        with pytest.raises((ValueError, IndexError, EOFError)):
            writer.read(damaged, True)


def test_numbers_read_together_are_those_that_fastavro_wrote():
    def encoded(number):
        fastavro.schemaless_writer(stream := io.BytesIO(), "long", number)
        return stream.getvalue()

    numbers = [sign * (2**bits - less) for bits in range(62) for less in (0, 1) for sign in (1, -1)]
    assert longs([b"", *map(encoded, numbers)]) == [0, *numbers]
