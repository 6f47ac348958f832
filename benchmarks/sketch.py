"""The least that Python can do for this one table. Arguments: brokers, topic, group, ClickHouse's URL, secret.

It uses the worker's libraries, with no Faust, no ledger and no checks, and orders rows by offset.
"""

import gc
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec
import pyarrow as pa
import urllib3
from confluent_kafka import Consumer

from pipeline.privacy.pseudonyms import DIGITS, KeyedHash

brokers, topic, group, url, secret = sys.argv[1:]


class Row(msgspec.Struct, gc=False):
    id: int
    email: str = ""
    full_name: str = ""
    status: str = ""
    updated_at: str = "1970-01-01T00:00:00Z"


class Event(msgspec.Struct, gc=False):
    before: Row | None
    after: Row | None


decode = msgspec.json.Decoder(Event).decode


def pseudonyms(texts: Iterable[str]) -> pa.Array:
    joined = KeyedHash(secret).joined(texts)
    return pa.Array.from_buffers(pa.binary(DIGITS), len(joined) // DIGITS, [None, pa.py_buffer(joined)])


def table_of(messages: list[Any]) -> pa.Table:
    events = [decode(message.value()) for message in messages]
    rows: list[Any] = [event.after or event.before for event in events]
    columns = {
        "id": pa.array([row.id for row in rows], pa.int64()),
        "email": pseudonyms([row.email.strip().lower() for row in rows]),
        "full_name": pseudonyms([row.full_name for row in rows]),
        "status": pa.array([row.status for row in rows], pa.string()),
        "updated_at": pa.array([row.updated_at for row in rows], pa.string()).cast(pa.timestamp("us", "UTC")),
        "version": pa.array([message.offset() for message in messages], pa.int64()),
        "deleted": pa.array([event.after is None for event in events], pa.bool_()),
    }
    return pa.table(columns)


def store(tables: list[pa.Table], positions: Any) -> Any:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, tables[0].schema) as writer:
        writer.write_table(pa.concat_tables(tables))
    insert = f"{url}/?async_insert=0&query=INSERT+INTO+{group}.stored+FORMAT+ArrowStream"
    answer = urllib3.request("POST", insert, body=memoryview(sink.getvalue()))  # type: ignore[arg-type]
    if answer.status != 200:
        raise RuntimeError(answer.data)
    return positions


gc.disable()
settings = {"auto.offset.reset": "earliest", "enable.auto.commit": False, "fetch.queue.backoff.ms": 10}
consumer = Consumer(
    {"bootstrap.servers": brokers, "group.id": group, "queued.min.messages": 20_000, **settings}
)
consumer.subscribe([topic])
storing, tables = ThreadPoolExecutor(1), []
stores: list[Future[Any]] = []
while True:
    if stores and stores[0].done():
        consumer.commit(offsets=stores.pop(0).result())
    if messages := consumer.consume(4000, 0.05):
        tables.append(table_of(list(filter(len, messages))))
        positions = consumer.position(consumer.assignment())
    if len(tables) == 25 or (tables and not messages):
        stores.append(storing.submit(store, tables, positions))
        tables = []
