"""Reads one table's key changes from a temporary copy of the slot."""

from collections.abc import Iterator
from contextlib import closing

from pipeline.clickhouse.target import Target
from pipeline.errors import Unavailable
from pipeline.events.partition import Partition
from pipeline.rows.forgotten import Move
from pipeline.worker.connections import Connections
from pipeline.worker.direct.reader import SlotReader
from pipeline.worker.direct.transform import SlotTransformer


def key_changes(
    connections: Connections, target: Target, partition: Partition, lsns: range, epoch: int
) -> Iterator[Move]:
    """Yields those that were committed among these lsns, as far as the slot still has them, and maybe a few later."""
    transformer = SlotTransformer(target, epoch, connections.rereads)
    with closing(SlotReader(connections.config)) as reader:
        reader.connect("keys")
        reader.start({partition: max(lsns.start, reader.position)})
        while reader.position < lsns.stop:
            for changes in (each for run in reader.read(1) for each in run.messages):
                yield from transformer.key_changes(changes)
            if not reader.connected:
                raise reader.failure or Unavailable("The slot's copy has ended.", "Run this again.")
