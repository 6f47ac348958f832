"""Reads one table's changes ahead of the worker, from a temporary copy of the slot."""

from collections.abc import Generator, Iterator
from contextlib import closing

from pipeline.clickhouse.target import Target
from pipeline.config.settings import Config
from pipeline.errors import Unavailable
from pipeline.events.partition import Partition
from pipeline.rows.forgotten import Move
from pipeline.source.pgoutput import Changes
from pipeline.worker.connections import Connections
from pipeline.worker.direct.reader import SlotReader
from pipeline.worker.direct.transform import SlotTransformer


def has_changes(config: Config, partition: Partition, lsns: range) -> bool:
    with closing(_changes(config, partition, lsns)) as changes:
        return next(changes, None) is not None


def key_changes(
    connections: Connections, target: Target, partition: Partition, lsns: range, epoch: int
) -> Iterator[Move]:
    transformer = SlotTransformer(target, epoch, connections.rereads)
    for changes in _changes(connections.config, partition, lsns):
        yield from transformer.key_changes(changes)


def _changes(config: Config, partition: Partition, lsns: range) -> Generator[Changes, None, None]:
    """Yields those that were committed among these lsns, as far as the slot still has them, and maybe a few later."""
    with closing(SlotReader(config)) as reader:
        reader.connect("peek")
        reader.start({partition: max(lsns.start, reader.position)})
        while reader.position < lsns.stop:
            yield from (each for run in reader.read(1) for each in run.messages)
            if not reader.connected:
                raise reader.failure or Unavailable("The slot's copy has ended.", "Run this again.")
