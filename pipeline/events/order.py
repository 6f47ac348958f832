"""Gives each change its place in time, such that it gets the same place whenever it is read again.

A row's version is (epoch, position, offset, repair). The position is the change's lsn, but never below
that of the last snapshot read on its partition: a transaction that was open during a snapshot arrives
after it with a lower lsn, and must still win. docs/architecture.md has the reasons.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from pipeline.events.changes import Change
from pipeline.events.columns import Columns

_FEW = 64  # changes, which are placed one by one sooner than halved


class Mark(NamedTuple):
    """From this offset on, the partition has this epoch and floor."""

    offset: int
    epoch: int
    floor: int


class _StandIn(Struct, gc=False):
    """As much of a change as decides its place."""

    offset: int
    op: str
    lsn: int
    tombstone: bool = False
    respelled: bool = False
    epoch: int = 0
    position: int = 0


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
    # The record key of the last record read, if that deleted its row; else b"". None until one has been read.
    last_deleted: bytes | None = None
    # Says that to a worker which begins here. None begins inside a batch, so a later record outdates it.
    delete_mark: Mark | None = None

    @property
    def marks_to_store(self) -> list[Mark]:
        return [*self.new_marks, *filter(None, [self.delete_mark])]

    def copy(self) -> "Order":
        return Order(
            self.known.copy(),
            self.epoch,
            self.floor,
            self.high,
            self.furthest,
            last_deleted=self.last_deleted,
        )

    def place(self, changes: Sequence[Change | _StandIn]) -> None:
        """Sets each change's epoch and position."""
        epoch, floor, high, turn = self.epoch, self.floor, self.high, -1.0
        for change in changes:
            if change.offset >= turn:
                self.floor, self.high = floor, high
                turn = self.reach(change.offset)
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
            change.position = lsn - change.respelled if lsn > floor else floor
        self.floor, self.high = floor, high

    def place_columns(self, groups: list[Columns], others: Sequence[Change] = ()) -> None:
        """As `place`, for all of these together. Mostly they have one epoch and floor, and need no turns."""
        offsets = [each.offsets[end] for each in groups for end in (0, -1)] + [each.offset for each in others]
        turn = self.reach(min(offsets))
        lsns = chain((max(each.lsns) for each in groups), (each.lsn for each in others))
        floor, high = self.floor, max(self.high, *lsns)
        if max(offsets) >= turn or (
            high > floor
            and (any("r" in each.ops for each in groups) or any(c.op == "r" or c.tombstone for c in others))
        ):
            if sum(map(len, groups)) > _FEW:
                self._place_in_halves(groups, others, (min(offsets) + max(offsets)) // 2 + 1)
            else:
                self._place_in_turn(groups, others)
            return
        self.place(others)
        self.high = high
        for each in groups:
            each.epochs = [self.epoch] * len(each.lsns)
            each.positions = (
                each.lsns if min(each.lsns) >= floor else [lsn if lsn > floor else floor for lsn in each.lsns]
            )

    def _place_in_halves(self, groups: list[Columns], others: Sequence[Change], middle: int) -> None:
        cuts = [(each, bisect_left(each.offsets, middle)) for each in groups]
        early = [Columns({}, each.ops[:cut], each.offsets[:cut], each.lsns[:cut]) for each, cut in cuts]
        late = [Columns({}, each.ops[cut:], each.offsets[cut:], each.lsns[cut:]) for each, cut in cuts]
        for half in (early, late):
            beside = [each for each in others if (each.offset < middle) == (half is early)]
            self.place_columns(list(filter(None, half)), beside)
        for each, first, second in zip(groups, early, late, strict=True):
            each.epochs, each.positions = first.epochs + second.epochs, first.positions + second.positions

    def _place_in_turn(self, groups: list[Columns], others: Sequence[Change]) -> None:
        stand_ins = [list(map(_StandIn, each.offsets, each.ops, each.lsns)) for each in groups]
        every: Iterable[Change | _StandIn] = chain(*stand_ins, others)
        self.place(sorted(every, key=attrgetter("offset")))
        for each, placed in zip(groups, stand_ins, strict=True):
            each.epochs, each.positions = [one.epoch for one in placed], [one.position for one in placed]

    def reach(self, offset: int) -> float:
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
