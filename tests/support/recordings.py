"""Loads tests/recordings: real Debezium output, and the source tables that it should add up to."""

import base64
import gzip
import json
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

RECORDINGS = Path(__file__).parent.parent / "recordings"
_FILES = {"json": "json.jsonl", "json-schema": "json-schema.jsonl.gz", "avro": "avro.jsonl"}
FORMATS = tuple(_FILES)


class Record(NamedTuple):
    topic: str
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]


def names():
    """Those of Postgres. The rest are such as "other/mysql"."""
    return sorted(folder.name for folder in RECORDINGS.iterdir() if (folder / "connector.json").exists())


def formats(name):
    return [format for format, file in _FILES.items() if (RECORDINGS / name / file).exists()]


def load(name, format="json"):
    """A recording's records, in the order that Debezium emitted them."""
    to_bytes = base64.b64decode if format == "avro" else str.encode
    return [
        Record(
            line["topic"],
            None if line["key"] is None else to_bytes(line["key"]),
            None if line["value"] is None else to_bytes(line["value"]),
            [(header, None if text is None else text.encode()) for header, text in line["headers"].items()]
            + [(header, base64.b64decode(text)) for header, text in line.get("binary_headers", {}).items()],
        )
        for line in _json_lines(RECORDINGS / name / _FILES[format])
    ]


def expected(name):
    """{table: its final rows, ordered by key}. Numbers are int or Decimal, so no digit is lost."""
    return {file.stem: _json_lines(file) for file in sorted((RECORDINGS / name / "expected").iterdir())}


def registered(name):
    """{schema id: {"subject": ..., "schema": its text}}. Ids restart in each recording."""
    schemas = json.loads((RECORDINGS / name / "registry.json").read_bytes())
    return {int(schema_id): entry for schema_id, entry in schemas.items()}


def partition_of(key, partitions):
    """Where Kafka's Java producer puts a key. Keyless records (truncates) all go to partition 0."""
    return 0 if key is None else (_murmur2(key) & 0x7FFFFFFF) % partitions


def spread(records, partitions):
    """{(topic, partition): its records in order}. A record's index is its offset."""
    logs = {}
    for record in records:
        logs.setdefault((record.topic, partition_of(record.key, partitions)), []).append(record)
    return logs


def _json_lines(file):
    data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    return [json.loads(line, parse_float=Decimal) for line in data.splitlines()]


def _murmur2(data):
    def mix(number):
        return number * 0x5BD1E995 & 0xFFFFFFFF

    state = 0x9747B28C ^ len(data)
    for start in range(0, len(data), 4):
        chunk = data[start : start + 4]
        word = int.from_bytes(chunk, "little")
        if len(chunk) == 4:
            word = mix(word)
            state = mix(state) ^ mix(word ^ word >> 24)
        else:
            state = mix(state ^ word)
    state = mix(state ^ state >> 13)
    return state ^ state >> 15
