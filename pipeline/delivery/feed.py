"""Gathers each table's records into batches, and reads no faster than they are stored."""

import time
from dataclasses import dataclass, field

from pipeline.config.settings import BatchSettings
from pipeline.delivery.batch import Batch
from pipeline.delivery.cursor import Cursor
from pipeline.delivery.lane import Lane, Opening, Work
from pipeline.delivery.reader import Reader, Run
from pipeline.events.partition import Partition

_IN_FLIGHT = 2  # one batch is decoded while the last is written
_BATCHES_IN_MEMORY = 4  # of full size, for all tables together
_IDLE_SECONDS = 0.1


@dataclass(eq=False)
class Queue:
    """One table's records that have been read and are not stored yet."""

    opening: Opening
    reading: dict[Partition, Cursor] = field(default_factory=dict)
    batch: Batch | None = None
    sent: list[Work] = field(default_factory=list)


class Feed:
    def __init__(self, reader: Reader, lanes: list[Lane], limits: BatchSettings) -> None:
        self._reader = reader
        self._limits = limits
        self._queues = {lane: Queue(lane.opening) for lane in lanes}
        self._lanes: dict[Partition, Lane] = {}

    @property
    def drained(self) -> bool:
        return not any(queue.batch or queue.sent for queue in self._queues.values())

    def turn(self, *, reading: bool = True) -> list[tuple[Lane, Work]]:
        """Reads once, and returns the batches that are due. When not `reading`, all are."""
        for lane, queue in self._queues.items():
            queue.sent = [work for work in queue.sent if not work.done]
            self._follow(lane, queue)
        crowded = self._crowded()
        if reading and not crowded and not any(map(self._is_ahead, self._queues.values())):
            for run in self._reader.read(self._patience()):
                self._add(run)
        else:
            time.sleep(0.003)
        due = []
        for lane, queue in self._queues.items():
            if queue.batch and self._is_due(queue, queue.batch, hurry=crowded or not reading):
                queue.sent.append(Work(queue.opening, queue.batch))
                due.append((lane, queue.sent[-1]))
                queue.batch = None
        return due

    def note_ends(self) -> None:
        for queue in self._queues.values():
            for partition, cursor in queue.reading.items():
                cursor.end = max(cursor.end, self._reader.known_end(partition))

    def _follow(self, lane: Lane, queue: Queue) -> None:
        """Makes the reader read what the lane's opening wants, from where it wants."""
        opening = lane.opening
        wanted = {cursor.partition: cursor for cursor in opening.cursors if not cursor.halt}
        if opening is queue.opening and len(wanted) == len(queue.reading):
            return
        if opening is queue.opening and not opening.ended:
            self._reader.stop(queue.reading.keys() - wanted.keys())
        else:
            self._reader.stop(queue.reading)
            self._reader.start({partition: cursor.prepared for partition, cursor in wanted.items()})
            self._lanes |= dict.fromkeys(wanted, lane)
            queue.opening, queue.batch = opening, None
        queue.reading = wanted

    def _add(self, run: Run) -> None:
        lane = self._lanes[run.partition]
        queue = self._queues[lane]
        cursor = queue.reading[run.partition]
        if run.lost:
            lane.retry_later(queue.opening, f"Kafka cannot give the next record of {run.partition.topic}.")
            return
        if run.at_end and cursor.first_end is None:
            cursor.first_end = run.next_offset
        # An end beyond the last record passes a transaction's marker, which the ledger must cover too.
        if run.next_offset > cursor.read:
            cursor.read = run.next_offset
            queue.batch = queue.batch or Batch()
            queue.batch.add(run)

    def _is_ahead(self, queue: Queue) -> bool:
        """Reading and decoding share the interpreter, so doing both at once would only hold more records."""
        return self._is_full(queue.batch) or any(work.batch.messages for work in queue.sent)

    def _is_full(self, batch: Batch | None) -> bool:
        return batch is not None and (batch.records >= self._limits.rows or batch.size >= self._limits.bytes)

    def _is_due(self, queue: Queue, batch: Batch, hurry: bool) -> bool:
        if self._is_full(batch):
            return len(queue.sent) < _IN_FLIGHT
        # While ClickHouse is slow, batches grow instead of queueing.
        return not queue.sent and (hurry or time.monotonic() - batch.begun >= self._limits.seconds)

    def _crowded(self) -> bool:
        held = 0
        for queue in self._queues.values():
            held += sum(work.batch.size for work in queue.sent) + (queue.batch.size if queue.batch else 0)
        return held >= _BATCHES_IN_MEMORY * self._limits.bytes

    def _patience(self) -> float:
        return _IDLE_SECONDS if self.drained else 0.01
