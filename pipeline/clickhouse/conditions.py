"""Halts and notices, stored with their cures so that `status` can show them with no worker running."""

from collections.abc import Iterable
from typing import NamedTuple

from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import literal
from pipeline.errors import Halt

WHOLE_TABLE = ("", -1)

# Kinds that sql/clickhouse/freshness_rows.sql reads. The first two count while open; the others are stored closed.
DRIFT = "drift"  # its cause says what changed in the source
LOADING = "loading"  # its cause gives the progress of a load straight from Postgres
VERIFIED = "verified"  # a comparison found the table equal
SNAPSHOT = "snapshot"  # a partition began with the rows of a snapshot, taken at that time
SHARED_KEYS = "shared-keys"  # its topic is the name of the stored table that it holds for
# The notices under which a table is not trusted.
DOUBTS = ("incomplete", SHARED_KEYS, "source-restored", "stale-values", "topic-recreated", "unknown-values")


class Condition(NamedTuple):
    table: str
    topic: str
    partition: int
    kind: str
    halted: bool
    cause: str
    cure: str


def halted(table: str, place: tuple[str, int], halt: Halt) -> Condition:
    return Condition(table, *place, halt.kind, True, halt.cause, halt.cure)


def add(server: Server, conditions: Iterable[Condition]) -> None:
    server.insert("conditions", [condition._asdict() | {"open": True} for condition in conditions])


def open_conditions(server: Server, table: str | None = None) -> list[Condition]:
    only = "" if table is None else f"AND table = {literal(table)}"
    sql = f"SELECT {', '.join(Condition._fields)} FROM {server.cdc}.conditions FINAL WHERE open {only} ORDER BY ALL"
    return [Condition(**row) for row in server.query(sql)]


def close(server: Server, conditions: Iterable[Condition]) -> None:
    server.insert("conditions", [condition._asdict() | {"open": False} for condition in conditions])
