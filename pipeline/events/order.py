"""Gives each change its place in time, such that it gets the same place whenever it is read again.

A row's version is (epoch, position, offset, repair). The position is the change's lsn, but never below
that of the last snapshot read on its partition: a transaction that was open during a snapshot arrives
after it with a lower lsn, and must still win. docs/architecture.md has the reasons.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.events.changes import Change
from pipeline.events.columns import Columns


class Mark(NamedTuple):
    """From this offset on, the partition has this epoch and floor."""

    offset: int
    epoch: int
    floor: int


@dataclass
class Order:
    """One partition's state. `known` holds the stored marks still ahead, the nearest last."""

    known: list[Mark]
    epoch: int = 0
    floor: int = 0
    high: int = 0  # the highest lsn so far
    # The furthest (offset, epoch, high) in the ledger. A replay from mid-topic may not see that high.
    furthest: tuple[int, int, int] | None = None
    new_marks: list[Mark] = field(default_factory=list)
    snapshot_repeated: bool = False

    def copy(self) -> "Order":
        return Order(self.known.copy(), self.epoch, self.floor, self.high, self.furthest)

    def place(self, changes: list[Change]) -> None:
        """Sets each change's epoch and position."""
        epoch, floor, high, turn = self.epoch, self.floor, self.high, -1.0
        for change in changes:
            if change.offset >= turn:
                self.floor, self.high = floor, high
                turn = self._reach(change.offset)
                epoch, floor, high = self.epoch, self.floor, self.high
            lsn = change.lsn
            # A tombstone has no lsn, so it too must be ordered by its offset.
            if (change.op == "r" or change.tombstone) and max(high, lsn) > floor:
                self.snapshot_repeated |= change.op == "r" and high > 0
                floor = max(high, lsn)
                self.new_marks.append(Mark(change.offset, epoch, floor))
            if lsn > high:
                high = lsn
            change.epoch = epoch
            change.position = lsn if lsn > floor else floor
        self.floor, self.high = floor, high

    def place_alike(self, groups: list[Columns]) -> bool:
        """As `place`, where all have one epoch and floor. If they do not, this order is of no more use."""
        first, last = min(each.offsets[0] for each in groups), max(each.offsets[-1] for each in groups)
        turn = self._reach(first)
        self.high = max(self.high, *(max(each.lsns) for each in groups))
        if turn <= last or (self.high > self.floor and any("r" in each.ops for each in groups)):
            return False
        floor = self.floor
        for each in groups:
            each.epochs = [self.epoch] * len(each.lsns)
            each.positions = [lsn if lsn > floor else floor for lsn in each.lsns]
        return True

    def _reach(self, offset: int) -> float:
        """Takes up what is stored for this offset, and returns the next offset with something stored."""
        while self.known and self.known[-1].offset <= offset:
            _, epoch, floor = self.known.pop()
            if epoch > self.epoch:
                self.epoch, self.floor, self.high = epoch, floor, floor
            elif epoch == self.epoch:
                self.floor, self.high = max(self.floor, floor), max(self.high, floor)
        if self.furthest and self.furthest[0] < offset:
            if self.furthest[1] == self.epoch:
                self.high = max(self.high, self.furthest[2])
            self.furthest = None
        return min(
            self.known[-1].offset if self.known else math.inf,
            self.furthest[0] + 1 if self.furthest else math.inf,
        )
