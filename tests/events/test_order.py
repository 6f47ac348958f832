"""Changes get the same places whether they are placed one by one, or column by column."""

from random import Random

import pytest

from pipeline.events.changes import Change
from pipeline.events.columns import Columns
from pipeline.events.envelope import Source
from pipeline.events.order import Mark, Order


def stream(chance):
    """Stretches of snapshot and of changes, whose lsn now and then falls back."""
    changes, offset, lsn = [], 0, 100
    while len(changes) < 600:
        snapshot = chance.random() < 0.3
        for _ in range(chance.choice([1, 5, 200])):
            offset += chance.choice([1, 1, 2])
            lsn = max(lsn + (0 if snapshot else chance.choice([3, 3, 3, -4])), 1)
            op = "r" if snapshot else chance.choice("ccud")
            lone = chance.random() < 0.003
            changes.append(Change(offset, "d" if lone else op, {}, None, Source(), 0 if lone else lsn, lone))
    return changes


@pytest.mark.parametrize("seed", range(40))
def test_columns_are_placed_as_their_changes_are(seed):
    chance = Random(seed)
    changes = stream(chance)
    offsets = sorted(chance.sample(range(800), chance.randrange(4)), reverse=True)
    marks = [Mark(offset, offset // 300, chance.randrange(900)) for offset in offsets]
    one_by_one = Order(marks, furthest=chance.choice([None, (chance.randrange(800), 0, 700)]))
    together = one_by_one.copy()
    one_by_one.place(changes)
    wanted = {change.offset: (change.epoch, change.position) for change in changes}

    others, upserts, deletes = [], [], []
    for change in changes:
        change.epoch = change.position = -1
        odd = change.tombstone or chance.random() < 0.01
        (others if odd else deletes if change.op == "d" else upserts).append(change)
    groups = [Columns.of(each, (), timed=False) for each in (upserts, deletes) if each]
    together.place_columns(groups, others)

    found = {change.offset: (change.epoch, change.position) for change in others}
    for each in groups:
        found |= zip(each.offsets, zip(each.epochs, each.positions, strict=True), strict=True)
    assert (found, together) == (wanted, one_by_one)
