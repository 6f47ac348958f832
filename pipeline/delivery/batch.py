"""A table's records, gathered until they are worth an insert."""

import time
from dataclasses import dataclass, field

from confluent_kafka import Message

from pipeline.delivery.reader import Run
from pipeline.events.partition import Partition


@dataclass(eq=False)
class Batch:
    messages: dict[Partition, list[Message]] = field(default_factory=dict)
    next_offsets: dict[Partition, int] = field(default_factory=dict)
    records: int = 0
    size: int = 0
    begun: float = field(default_factory=time.monotonic)

    def add(self, run: Run) -> None:
        self.messages.setdefault(run.partition, []).extend(run.messages)
        self.next_offsets[run.partition] = run.next_offset
        self.records += len(run.messages)
        self.size += run.size
