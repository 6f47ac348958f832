"""Gives each change its place in time, such that it gets the same place whenever it is read again.

A change's position is its lsn or its commit position, whichever is higher: Postgres logs an insert before it waits
for the delete that frees its key. And it is never below that of the last snapshot read on its partition, which a
transaction that was open during the snapshot must still beat. docs/architecture.md has the reasons.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.debezium.batches import Commit, EventBatch
from pipeline.debezium.fast_reader import NeedsSlowPath
from pipeline.events.batch import numbers, repeated

_OUT_OF_TURN_MICROSECONDS = 10**6  # Postgres stamps a commit a moment before it takes its place in the log
_WORTH_CUTTING = 1000  # changes
_PLACED = "_epoch", "_position", "_commit"
_SNAPSHOT, _ONE = pa.scalar("r"), pa.scalar(1, pa.uint64())


class Mark(NamedTuple):
    """From this offset on, the partition has this epoch and floor."""

    offset: int
    epoch: int
    floor: int


class Furthest(NamedTuple):
    """The furthest offset in the ledger, and what was known there."""

    offset: int
    epoch: int
    high: int
    latest: int = 0


@dataclass
class Order:
    """One partition's state. `known` holds the stored marks still ahead, the nearest last."""

    known: list[Mark]
    epoch: int = 0
    floor: int = 0
    high: int = 0  # no change so far has a version above that of a snapshot's row at this position
    furthest: Furthest | None = None  # a replay from mid-topic may not see its high
    last_by_lsn: int = -1  # the last offset that an earlier release stored, which knew no commit positions
    deleted: int = 0  # no delete so far has a higher position
    # When the source committed that delete, in microseconds, or a change soon after it.
    latest: int = field(default=0, compare=False)
    new_marks: list[Mark] = field(default_factory=list)
    snapshot_repeated: bool = False
    # The record key of the last record read, if that deleted its row; else b"". None until one has been read.
    last_deleted: bytes | None = None
    # Lets a restarted worker skip the next tombstone. None begins inside a batch, so a later record outdates it.
    delete_mark: Mark | None = None

    @property
    def marks_to_store(self) -> list[Mark]:
        return [*self.new_marks, *filter(None, [self.delete_mark])]

    def copy(self) -> "Order":
        """Returns the state from which the next records are placed."""
        return replace(self, known=self.known.copy(), new_marks=[], snapshot_repeated=False, delete_mark=None)

    def place(self, batches: list[EventBatch]) -> list[EventBatch]:
        """Returns the batches of one run of records with their epochs and positions. May raise NeedsSlowPath."""
        if not batches:
            return []
        if placed := self._place_at_once(batches):
            return placed
        if sum(map(len, batches)) < _WORTH_CUTTING or not (cuts := _around_snapshot(batches)):
            return self.place_in_turn(batches)
        pieces: list[list[EventBatch]] = [[] for _ in batches]
        for start, stop in pairwise([0, *cuts, math.inf]):
            own = {
                index: piece for index, each in enumerate(batches) if (piece := _between(each, start, stop))
            }
            some = list(own.values())
            placed = some and (self._place_at_once(some) or self.place_in_turn(some))
            for index, piece in zip(own, placed, strict=True):
                pieces[index].append(piece)
        return [
            each.with_columns(**{name: pa.concat_arrays([piece[name] for piece in own]) for name in _PLACED})
            for each, own in zip(batches, pieces, strict=True)
        ]

    def _place_at_once(self, batches: list[EventBatch]) -> list[EventBatch] | None:
        """Does what `place_in_turn` would, or returns None where the floor may rise or a mark lies ahead."""
        first = min(each["_offset"][0].as_py() for each in batches)
        if max(each["_offset"][-1].as_py() for each in batches) >= self.reach(first):
            return None
        if first <= self.last_by_lsn:
            batches = [each.with_columns(_commit=repeated(0, pa.uint64(), len(each))) for each in batches]
        floor, high, deleted, latest, placed = self.floor, self.high, self.deleted, self.latest, []
        by_offset = committed = False
        for each in batches:
            lsns, commits = each["_lsn"], each["_commit"]
            (lowest, highest), commit = (
                (n.as_py() for n in pc.min_max(lsns).values()),
                pc.max(commits).as_py(),
            )
            top, is_delete = max(highest, commit + 1 if commit else 0), each.shape[1]
            if each.respelled:
                return None
            if is_delete and lowest and "_changed_at" in each.columns:
                latest = max(latest, pc.max(each["_changed_at"]).as_py())
            high, deleted = max(high, top), max(deleted, top * is_delete)
            committed |= bool(commit != 0 or commits.null_count)
            by_offset |= lowest == 0 if is_delete else pc.index(each["_op"], _SNAPSHOT).as_py() >= 0
            positions = pc.max_element_wise(lsns, commits, pa.scalar(floor, pa.uint64()))
            placed.append(
                each.with_columns(_epoch=repeated(self.epoch, pa.uint64(), len(each)), _position=positions)
            )
        if (by_offset and high > floor) or (committed and deleted > floor and not self._only_rise(placed)):
            return None
        self.high, self.deleted, self.latest = high, deleted, latest
        return placed

    def _only_rise(self, batches: list[EventBatch]) -> bool:
        """Whether no change lies below an earlier one, or below a delete from before these."""
        lsns, commits, offsets = (
            pa.concat_arrays([each[name] for each in batches]) for name in ("_lsn", "_commit", "_offset")
        )
        tops = pc.max_element_wise(lsns, pc.add(commits, _ONE), pa.scalar(self.floor, pa.uint64()))
        if len(batches) > 1:
            tops = tops.take(pc.sort_indices(offsets))
        return bool(tops[0].as_py() >= self.deleted and tops == pc.cumulative_max(tops))

    def place_in_turn(self, batches: list[EventBatch]) -> list[EventBatch]:
        """As `place`, change by change."""
        places: list[list[tuple[int, int, Commit]]] = [[] for _ in batches]
        changes: list[Any] = [
            (*change, batch, own)
            for batch, own in zip(batches, places, strict=True)
            for change in batch.tuples("_offset", "_op", "_lsn", "_commit")
        ]
        untimed, turn = any("_changed_at" not in each.columns for each in batches), -1.0
        for offset, op, lsn, commit, batch, own in sorted(changes, key=itemgetter(0)):
            if offset >= turn:
                turn = self.reach(offset)
            commit = commit if offset > self.last_by_lsn else 0
            position, top = (commit, commit + 1) if commit and commit >= lsn else (lsn - batch.respelled, lsn)
            # A snapshot's row, a tombstone and an insert that has waited are ordered by their offsets.
            by_offset = op == "r" or (op == "d" and not lsn)
            # Where an insert was read before, a mark has the answer.
            if op == "c" and commit != 0 and self.deleted > max(top, self.floor) and not self.furthest:
                if untimed:
                    raise NeedsSlowPath
                by_offset = self._is_new(batch["_changed_at"][len(own)].as_py(), commit, batch.enveloped)
            if by_offset and max(self.high, lsn) > self.floor:
                self.snapshot_repeated |= op == "r" and self.high > 0
                self.floor = max(self.high, lsn)
                self.new_marks.append(Mark(offset, self.epoch, self.floor))
            if top > self.high:
                self.high = top
            if batch.shape[1] and top > self.deleted:
                self.deleted = top
                if "_changed_at" in batch.columns:
                    self.latest = max(self.latest, batch["_changed_at"][len(own)].as_py())
            own.append((self.epoch, position if position > self.floor else self.floor, commit))
        return [
            batch.with_columns(
                _epoch=numbers(epochs), _position=numbers(at), _commit=pa.array(commits, pa.uint64())
            )
            for batch, own in zip(batches, places, strict=True)
            for epochs, at, commits in [zip(*own, strict=True)]
        ]

    def _is_new(self, microseconds: int, commit: Commit, enveloped: bool) -> bool:
        """Whether an insert that lies below a delete was yet committed after it, and so is no repeat.

        Its commit position is then missing or too low, as in the first transaction of a connector that has lost
        its offsets.
        """
        if commit:
            return microseconds > self.latest > 0
        # An envelope lacks the position in one transaction alone, with which a connector's repeat may well begin.
        return microseconds + (0 if enveloped else _OUT_OF_TURN_MICROSECONDS) >= self.latest

    def reach(self, offset: int) -> float:
        """Takes up what is stored for this offset, and returns the next offset with something stored."""
        while self.known and self.known[-1].offset <= offset:
            _, epoch, floor = self.known.pop()
            if epoch > self.epoch:
                self.epoch, self.floor, self.high = epoch, floor, floor
                self.deleted = self.latest = 0
            elif epoch == self.epoch:
                self.floor, self.high = max(self.floor, floor), max(self.high, floor)
        if self.furthest and self.furthest.offset < offset:
            if self.furthest.epoch == self.epoch:
                self.high = self.deleted = max(self.high, self.furthest.high)
                self.latest = self.furthest.latest
            self.furthest = None
        return min(
            self.known[-1].offset if self.known else math.inf,
            self.furthest.offset + 1 if self.furthest else math.inf,
            self.last_by_lsn + 1 if self.last_by_lsn >= offset else math.inf,
        )


def _around_snapshot(batches: list[EventBatch]) -> list[int]:
    """Returns the offsets that follow the first and the last snapshot read. Mostly only that first raises the floor."""
    reads = pa.concat_arrays([each["_offset"].filter(pc.equal(each["_op"], _SNAPSHOT)) for each in batches])
    return [end.as_py() + 1 for end in pc.min_max(reads).values()] if len(reads) else []


def _between(batch: EventBatch, start: float, stop: float) -> EventBatch:
    """Returns those of its changes that have these offsets. Their values are not cut, since placing reads none."""
    first, last = batch["_offset"].to_numpy().searchsorted([start, stop]).tolist()
    return replace(batch, columns={name: column[first:last] for name, column in batch.columns.items()})
