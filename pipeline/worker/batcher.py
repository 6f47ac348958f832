"""Decides when one table's records go to its agent, and where each batch ends. It does no I/O."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.config.settings import BatchSettings
from pipeline.events.offsets import Checkpoint
from pipeline.events.partition import Partition
from pipeline.kafka import reader
from pipeline.worker.direct.reader import SlotRun
from pipeline.worker.threads import Clock

# Fewer are not worth a turn of the agent. A turn is paid for each column of each partition, so a wide table's
# should have more bytes, and these records count for each partition.
CHUNK_BYTES, _CHUNK_RECORDS = 2 * 2**20, 1500
_LARGE_CHUNK_BYTES = 5 * 2**20
_BACKLOG_OFFSETS, _BULK_RECORDS = 5000, 1000
_BACKLOG_PATIENCE = 10  # times batch.seconds

Run = reader.Run | SlotRun


@dataclass(eq=False)
class Chunk:
    """A few megabytes of records as the source gave them. Anonymized chunk by chunk, a batch takes little room."""

    messages: dict[Partition, list[Any]] = field(default_factory=dict)
    next_offsets: dict[Partition, int] = field(default_factory=dict)
    records: int = 0
    size: int = 0
    last: bool = False  # of its batch

    def add(self, run: Run) -> None:
        self.messages.setdefault(run.partition, []).extend(run.messages)
        self.next_offsets[run.partition] = run.next_offset
        self.records += run.records
        self.size += run.size


class Batcher:
    """One batch is gathered while the one before it is stored."""

    def __init__(
        self,
        limits: BatchSettings,
        clock: Clock,
        checkpoints: Mapping[Partition, Checkpoint],
        *,
        flush_early: bool = False,
    ) -> None:
        # The next to read, of each partition that it wants.
        self.offsets = {partition: each.offset for partition, each in checkpoints.items()}
        self.leader_epochs = {partition: each.leader_epoch for partition, each in checkpoints.items()}
        # The last batch was dropped. If the next one grew, a short-lived task might never store anything.
        self.flush_early = flush_early
        self.begun: float | None = None  # when the first record of the gathering batch came
        self.inserting = False  # the batch before it has ended, and its rows are not stored yet
        self._limits = limits
        self._large_chunk = min(max(limits.bytes // 3, CHUNK_BYTES), _LARGE_CHUNK_BYTES)
        self._clock = clock
        self._chunk = Chunk()
        self._sent: deque[Chunk] = deque()  # to the agent, which has not finished them
        self._records = self._size = 0  # of the gathering batch; the size is that of its anonymized rows
        self._storing: int | None = None  # the size of the batch before it, until that is stored
        self._has_backlog = self._is_at_end = False
        self._is_late = False  # its records come in bulk and are old already: the backlog is the connector's
        self._added_at = 0.0

    @property
    def held(self) -> int:
        """Bytes in memory, in whatever form."""
        return self._chunk.size + sum(each.size for each in self._sent) + self._size + (self._storing or 0)

    @property
    def busy(self) -> bool:
        """The agent or a store has yet to finish."""
        return bool(self._sent) or self._storing is not None

    @property
    def drained(self) -> bool:
        return self.begun is None and not self.busy

    @property
    def blocked(self) -> bool:
        """It can take no more records until the agent or a store has finished.

        Behind a backlog it reads one chunk ahead, so that the thread which does both never waits for its next job.
        """
        return len(self._sent) > (0 if self._is_at_end else 1) or self._is_full()

    def add(self, run: Run) -> None:
        self._is_at_end = run.at_end
        # An end beyond the last record passes a transaction's marker, which the ledger must cover too.
        # The slot's offset stays where it is while a large transaction comes in parts.
        if run.next_offset + bool(run.records) > self.offsets.get(run.partition, math.inf):
            self.offsets[run.partition] = run.next_offset
            self.begun = self._clock.now() if self.begun is None else self.begun
            if run.messages:
                self.leader_epochs[run.partition] = run.leader_epoch
            self._records += run.records
            self._added_at = self._clock.now()
            self._chunk.add(run)

    def next_chunk(self, ends: Mapping[Partition, int], *, hurry: bool, wait: bool = False) -> Chunk | None:
        """What the agent should get now. `ends` says where the partitions end.

        Told to `wait`, it does not end a batch for its age.
        """
        if self.begun is None:
            return None
        chunk = self._chunk
        # While ClickHouse is slow, a batch grows instead of queueing.
        chunk.last = self._storing is None and (
            hurry or self._is_full() or (not wait and self._clock.now() - self.begun >= self._patience(ends))
        )
        enough = CHUNK_BYTES if chunk.records >= _CHUNK_RECORDS * len(chunk.messages) else self._large_chunk
        if not chunk.last and chunk.size < enough:
            return None
        self._sent.append(chunk)
        self._chunk = Chunk()
        if chunk.last:
            self._is_late &= self._records >= _BULK_RECORDS
            self._storing, self.begun, self._records, self._size, self.flush_early = (
                self._size,
                None,
                0,
                0,
                False,
            )
            self.inserting = True
        return chunk

    def anonymized(self, batch_size: int, age: float = 0) -> None:
        """The agent has finished its oldest chunk, and that chunk's batch now has this size.

        `age` is how many seconds ago the source made the batch's last change.
        """
        chunk = self._sent.popleft()
        if chunk.records >= _BULK_RECORDS:
            self._is_late = age > self._limits.seconds * _BACKLOG_PATIENCE
        chunk.messages = {}  # an idle agent keeps its last chunk for as long as it is idle
        if chunk.last or any(later.last for later in self._sent):
            self._storing = batch_size
        else:
            self._size = batch_size

    def stored(self) -> None:
        self._storing, self.inserting = None, False

    def close(self) -> None:
        """Drops what it has gathered, and wants no more."""
        self.flush_early |= self.begun is not None
        self.offsets, self._chunk, self.begun, self._records, self._size = {}, Chunk(), None, 0, 0

    def _is_full(self) -> bool:
        # A chunk on its way through the agent is about to shrink, so it does not count.
        return self._records >= self._limits.rows or self._chunk.size + self._size >= self._limits.bytes

    def _patience(self, ends: Mapping[Partition, int]) -> float:
        """Behind a backlog the rows are old already, and large inserts cost ClickHouse far less."""
        unread = sum(max(ends[partition] - offset, 0) for partition, offset in self.offsets.items())
        # Once begun, a backlog lasts to its last record. Else those few would need a batch of their own.
        self._has_backlog = unread > (0 if self._has_backlog else _BACKLOG_OFFSETS)
        is_behind = self._has_backlog or (
            self._is_late and self._clock.now() - self._added_at < self._limits.seconds
        )
        return self._limits.seconds * (_BACKLOG_PATIENCE if is_behind and not self.flush_early else 1)
