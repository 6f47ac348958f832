"""Changes get the same places whether they are placed one by one, or all at once."""

from random import Random
from unittest.mock import patch

import pytest

from pipeline.debezium.batches import batches_of
from pipeline.debezium.changes import Change
from pipeline.debezium.order import Furthest, Mark, Order
from pipeline.events.envelope import Source
from tests.support.events import sequence


def stream(chance):
    """Stretches of snapshot and of changes, whose lsn and commit position now and then fall back."""
    changes, offset, lsn, commit = [], 0, 100, None
    while len(changes) < 600:
        snapshot = chance.random() < 0.3
        for _ in range(chance.choice([1, 5, 200])):
            offset += chance.choice([1, 1, 2])
            lsn = max(lsn + (0 if snapshot else chance.choice([3, 3, 3, -4])), 1)
            commit = chance.choices([max(commit or 0, lsn + 9), commit, None, lsn // 2], [60, 60, 1, 1])[0]
            op = "r" if snapshot else chance.choice("ccud")
            source = Source(lsn, sequence(commit, lsn), ts_ms=offset + chance.choice([0, 0, -50]))
            lone = chance.random() < 0.003
            changes.append(Change(offset, "d" if lone else op, {}, None, source, 0 if lone else lsn, lone))
    return changes


def places(batches):
    return [list(each.tuples("_offset", "_epoch", "_position", "_commit")) for each in batches]


@pytest.mark.parametrize("seed", range(40))
def test_a_run_is_placed_as_its_changes_are(seed):
    chance = Random(seed)
    changes = stream(chance)
    offsets = sorted(chance.sample(range(800), chance.randrange(4)), reverse=True)
    marks = [Mark(offset, offset // 300, chance.randrange(900)) for offset in offsets]
    furthest = chance.choice([None, Furthest(chance.randrange(800), 0, 700, 1)])
    order = Order(marks, furthest=furthest, last_by_lsn=chance.choice([-1, chance.randrange(800)]))
    runs, in_turn = range(0, len(changes), 6), 0
    for start in runs:
        batches, one_by_one, order = batches_of(changes[start : start + 6], 0), order.copy(), order.copy()
        with patch.object(order, "place_in_turn", wraps=order.place_in_turn) as watched:
            assert places(order.place(batches)) == places(one_by_one.place_in_turn(batches))
        assert order == one_by_one
        in_turn += watched.called
    assert in_turn < len(runs)


@pytest.mark.parametrize("seed", range(20))
def test_so_is_one_that_is_cut_around_its_snapshot(seed, monkeypatch):
    monkeypatch.setattr("pipeline.debezium.order._WORTH_CUTTING", 0)
    changes, order = stream(Random(seed)), Order([Mark(300, seed % 2, 500)][: seed % 3])
    for start in range(0, len(changes), 40):
        batches, one_by_one, order = batches_of(changes[start : start + 40], 0), order.copy(), order.copy()
        assert places(order.place(batches)) == places(one_by_one.place_in_turn(batches))
        assert order == one_by_one


def test_of_a_snapshot_and_the_changes_after_it_only_the_first_read_is_placed_by_itself():
    ops = ["r"] * 600 + ["c", "u", "d"] * 200
    lsns = [100 + offset * (op != "r") for offset, op in enumerate(ops)]
    changes = [
        Change(offset, op, {}, None, Source(lsn, sequence(lsn - 1, lsn)), lsn)
        for offset, (op, lsn) in enumerate(zip(ops, lsns, strict=True))
    ]
    order, batches = Order([]), batches_of(changes, 0)
    with patch.object(order, "place_in_turn", wraps=order.place_in_turn) as watched:
        assert places(order.place(batches)) == places(Order([]).place_in_turn(batches))
    assert [sum(map(len, call.args[0])) for call in watched.call_args_list] == [1]
