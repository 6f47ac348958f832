"""What `sync` does for the direct source: makes its slot, and moves tables between it and Kafka."""

import time
from collections.abc import Iterator
from contextlib import suppress

import psycopg
from msgspec.structs import replace

from pipeline.clickhouse import catalog, conditions, freshness, ledger, tables
from pipeline.clickhouse.condition_kinds import INCOMPLETE, gap_notices
from pipeline.config.settings import Config
from pipeline.debezium.order import Mark
from pipeline.events.partition import Partition
from pipeline.rows.layout import Layout
from pipeline.source import replication, slot
from pipeline.source.connector_settings import HEARTBEAT_QUERY
from pipeline.tools.sync.survey import Survey
from pipeline.worker.connections import Connections

_OLD_WORKER_SECONDS = 40  # longer than between two heartbeats


def slot_work(postgres: psycopg.Connection, config: Config) -> str:
    """Returns what the slot needs, in words; empty if nothing."""
    if not (config.postgres.direct and config.tables):
        return ""
    if not slot.slot_state(postgres, config.slot).confirmed:
        return f"Create the slot {config.slot}."
    reading = {"publication.name": config.publication, "plugin.name": "pgoutput"}
    if replication.outlived_publication(postgres, replication.slots(postgres)[config.slot], reading):
        return f"Move the slot {config.slot} past the time when it had no publication."
    return ""


def renew_slot(postgres: psycopg.Connection, config: Config) -> None:
    """Makes it begin at the present. Each table finds out by itself that it lacks the earlier changes."""
    if (state := slot.slot_state(postgres, config.slot)).confirmed:
        slot.advance(postgres, config.slot, state.end)
    else:
        replication.require_logical_wal(postgres)
        slot.create_slot(postgres, config.slot)


def leftover_slot(postgres: psycopg.Connection, seen: Survey) -> list[str]:
    """Returns advice on the slot of the source that the tables have left, if it is still there."""
    config = seen.config
    old = config.connect.slot if config.postgres.direct else config.postgres.slot
    has_moved = any(each.moves for name in config.tables if (each := seen.live(name)))
    if not (has_moved and old in replication.slots(postgres)):
        return []
    cure = (
        "`brew-cdc connector delete`"
        if config.postgres.direct
        else f"SELECT pg_drop_replication_slot('{old}');"
    )
    return [
        f"The slot {old} no longer feeds the copy. Unless something else reads it, remove it with: {cure}"
    ]


def moving(connections: Connections, postgres: psycopg.Connection, names: list[str]) -> Iterator[str]:
    """Has stored tables go on at the present end of the config's source, whose changes beat all earlier ones.

    A worker of the old source first stores what came before that end, so that no change falls between the two.
    It yields each table's name just before that table moves.
    """
    server, config = connections.server, connections.config
    ends = {name: connections.log.retained(connections.partitions_of(name)) for name in names}
    behind = _not_stored_until_now(connections, postgres, names)
    for name in names:
        live, table = catalog.load(server, name).live, config.tables[name]
        assert live
        why = "it has moved to another source while no worker followed it"
        notices = gap_notices(live, table, why) * (name in behind)
        if table.envelope != "outbox":
            cause = "It has moved to another source, and has not been compared since."
            notices.append(INCOMPLETE.of(name, cause))
        conditions.add(server, notices)
        _go_on_at(connections, live, {each: kept.stop for each, kept in ends[name].items()})
        yield name
        catalog.add(server, replace(live, stream=table.stream, moves=live.moves + 1))


def _go_on_at(connections: Connections, live: Layout, offsets: dict[Partition, int]) -> None:
    """Begins a new epoch and a new pass at these offsets."""
    server, name = connections.server, live.table
    book = ledger.Ledger(server, connections.config.kafka.group, name, tables.identity(server, live))
    epoch, progress = max(ledger.epochs(server, name).values(), default=-1) + 1, book.progress()
    ledger.add_marks(server, name, ((each, Mark(offset, epoch, 0)) for each, offset in offsets.items()))
    rows = []
    for each, offset in offsets.items():
        known = progress.get(each.by_id)
        skipped = range(min(known.next_offset, offset) if known else offset, offset)
        rows.append(
            book.row(each, known.last_pass + 1 if known else 1, skipped, outcome="skipped", epoch=epoch)
        )
    book.add(rows)


def _not_stored_until_now(
    connections: Connections, postgres: psycopg.Connection, names: list[str]
) -> set[str]:
    """Waits for a worker of the old source. Returns the tables that it has not brought up to the present."""
    [(now,)] = postgres.execute("SELECT date_trunc('milliseconds', statement_timestamp())")  # as in an event
    with suppress(psycopg.errors.InsufficientPrivilege):
        postgres.execute(HEARTBEAT_QUERY.encode())
    behind, deadline = set(names), time.monotonic() + _OLD_WORKER_SECONDS
    while behind and time.monotonic() < deadline:
        time.sleep(1)
        found = freshness.read(connections.server)
        behind -= {name for name, each in found.items() if each.current_as_of and each.current_as_of >= now}
    return behind
