"""The Faust agent that one would write first. Arguments: brokers, topic, group, ClickHouse's URL, a folder."""

import json
import sys
from datetime import datetime
from typing import Any

import clickhouse_connect
import faust

from benchmarks.topics import pseudonym

brokers, topic_name, name, url, folder = sys.argv[1:]
app = faust.App(
    name,
    broker=f"kafka://{brokers}",
    web_enabled=False,
    topic_disable_leader=True,
    topic_allow_declare=False,
    broker_commit_interval=0.5,
    datadir=f"{folder}/{name}",
)
client = clickhouse_connect.get_client(dsn=url)


def row_of(event: Any) -> list[Any] | None:
    if not event.value:
        return None
    change, offset = json.loads(event.value), event.message.offset
    if change["op"] == "d":
        return [change["before"]["id"], None, None, None, None, offset, 1]
    after = change["after"]
    hashed = pseudonym(after["email"].strip().lower()), pseudonym(after["full_name"])
    return [after["id"], *hashed, after["status"], datetime.fromisoformat(after["updated_at"]), offset, 0]


@app.agent(app.topic(topic_name, key_serializer="raw", value_serializer="raw", allow_empty=True))
async def copy(stream: Any) -> None:
    async for events in stream.take_events(10_000, within=1):
        client.insert(f"{name}.stored", list(filter(None, map(row_of, events))), settings={"async_insert": 0})


app.finalize()
faust.Worker(app, loglevel="error", quiet=True).execute_from_commandline()
