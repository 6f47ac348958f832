"""Reads the key changes that no worker has read yet. A table that is filled from a snapshot never will."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from confluent_kafka import Message

from pipeline.clickhouse import catalog, ledger, tables
from pipeline.clickhouse.erasure.learning import before_storing
from pipeline.clickhouse.target import Target
from pipeline.debezium.batches import batches_of
from pipeline.debezium.changes import ChangeReader
from pipeline.debezium.moves import moves, with_key_change
from pipeline.debezium.order import Order
from pipeline.errors import Unavailable
from pipeline.events.envelope import Schema
from pipeline.events.partition import Partition
from pipeline.kafka.reader import Reader
from pipeline.rows.evolution import Shape
from pipeline.rows.forgotten import Identifier, Move
from pipeline.rows.plan import RowPlan, VersionedRows
from pipeline.worker.connections import Connections
from pipeline.worker.direct.unread import key_changes


def follow_unread_key_changes(connections: Connections, shadow: Target) -> None:
    """Follows those that the new table skips. If the list learns from them, the rebuild starts over."""
    layout = shadow.layout
    if not (layout.from_snapshot and shadow.id and any(check.by == "key" for check in shadow.policy.checks)):
        return
    if connections.config.postgres.direct:
        cut = layout.cuts[0]
        unread = unread_offsets(connections, layout.table, dict.fromkeys(layout.starts, cut.after))
        found = [
            move for each in unread.items() for move in key_changes(connections, shadow, *each, cut.epoch)
        ]
    else:
        found = unread_key_changes(connections, shadow, layout.starts)
    before_storing(shadow, [VersionedRows(moves=found)])


def unread_key_changes(
    connections: Connections, target: Target, ends: dict[str, int] | None = None
) -> list[Move]:
    """Returns the table's key changes that no worker has read, up to these `ends` or to the topic's."""
    config, layout = connections.config, target.layout
    table, epochs = config.tables[layout.table], ledger.epochs(connections.server, layout.table)
    limit, found = config.limits.event_bytes, list[Move]()
    reader = ChangeReader(
        table, connections.writers, limit, wrapped=layout.wrapped, unwrapped=layout.unwrapped
    )
    for partition, messages in _key_change_records(
        connections, unread_offsets(connections, layout.table, ends)
    ):
        changes = reader.read(messages).changes
        placed = Order([], epochs.get(partition.by_id, 0)).place(batches_of(changes, partition.number))
        found += moves(changes, placed, messages, reader, partial(_key_of, target), partition.siblings)
    return found


def unread_offsets(
    connections: Connections, name: str, ends: dict[str, int] | None = None
) -> dict[Partition, range]:
    """Returns those that the live table lacks and the source still has, up to these `ends` or to the last."""
    server = connections.server
    live = catalog.load(server, name).live
    identity = tables.identity(server, live) if live else ""
    progress = ledger.Ledger(server, connections.config.kafka.group, name, identity).progress()
    unread = {}
    for partition, retained in connections.log.retained(connections.partitions_of(name)).items():
        known = progress.get(partition.by_id)
        read = known.furthest + 1 if known else live.starts.get(partition.in_catalog, 0) if live else 0
        end = retained.stop if ends is None else ends.get(partition.in_catalog, 0)
        if offsets := range(max(read, retained.start), end):
            unread[partition] = offsets
    return unread


def _key_change_records(
    connections: Connections, unread: dict[Partition, range]
) -> Iterator[tuple[Partition, list[Message]]]:
    if not unread:
        return
    with closing(Reader(connections.config.kafka)) as reader:
        reader.start({partition: offsets.start for partition, offsets in unread.items()})
        while unread:
            for run in reader.read(0.1):
                if run.lost:
                    raise Unavailable(
                        f"Kafka cannot give the next record of {run.partition.topic}. Run this again."
                    )
                if (offsets := unread.get(run.partition)) is None:
                    continue
                yield (
                    run.partition,
                    with_key_change([each for each in run.messages if each.offset() in offsets]),
                )
                if run.next_offset >= offsets.stop or run.at_end:
                    del unread[run.partition]
                    reader.stop([run.partition])


def _key_of(target: Target, row: dict[str, Any], schema: Schema | None) -> Identifier | None:
    table = target.config.tables[target.layout.table]
    plan = RowPlan(Shape(table, tuple(row), schema, delete=True), target.policy)
    return plan.screen.known(table.key, row.__getitem__)
