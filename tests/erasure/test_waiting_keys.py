"""One row leaves a key while another waits to take it. They are two people."""

import pytest

from pipeline.clickhouse import suppressed
from tests.erasure.shop import ID, TEXT, tie
from tests.support.events import event, key_change


def person(id, name):
    return {"id": id, "name": name}


@pytest.fixture
def shop(shop):
    shop.table("customers", {"id": ID, "name": TEXT}, partitions=2, history=True)
    shop.table("orders", {"id": ID, "name": TEXT, "parent": ID}, ties=[tie("customers", "parent")])
    shop.send("customers", *(event("c", person(*each), lsn=104, commit=96) for each in [(1, "a"), (2, "b")]))
    return shop


def hand_over(shop):
    """b's key change and order are logged first, and wait until a has left the key 1."""
    shop.send("customers", *key_change(1, person(3, "a"), 400, commit=200))
    shop.send("customers", *key_change(2, person(1, "b"), 304, commit=480))
    shop.send("orders", event("c", {"id": 1, "name": "b's", "parent": 1}, lsn=352, commit=560))


@pytest.mark.parametrize(
    ("before", "id", "left"), [(True, 1, {1: "b"}), (False, 3, {1: "b"}), (False, 1, {3: "a"})]
)
def test_forgetting_one_leaves_the_other(shop, before, id, left):
    shop.work()
    if before:
        shop.forget("customers", f"id={id}")
    hand_over(shop)
    shop.work()
    if not before:
        shop.forget("customers", f"id={id}")
    for _ in range(2):
        assert shop.shown("customers", "name") == left
        assert shop.stored("customers", "name") == set(left.values())
        assert shop.stored("orders", "name") == ({"b's"} if 1 in left else set())
        shop.replay()


def test_the_next_holder_keeps_their_orders_also_when_they_come_from_a_busier_partition(shop):
    shop.config["tables"]["orders"]["history"] = True
    shop.work()
    shop.forget("customers", "id=1")
    shop.send("customers", *key_change(1, person(3, "a"), 400, commit=200))
    shop.send("customers", *(event("u", person(2, "b"), lsn=500 + n, commit=480) for n in range(30)))
    shop.work()
    # With no commit position, the two halves are ordered by their offsets.
    shop.send("customers", *key_change(2, person(1, "b"), 904, commit=None))
    shop.work("customers")
    shop.send("orders", event("c", {"id": 1, "name": "b's", "parent": 1}, lsn=1000, commit=960))
    shop.work()
    assert shop.shown("orders", "name") == {1: "b's"}
    assert ("orders", "history-unsure") in shop.conditions()


@pytest.mark.parametrize("partitions", [(1, 0), (0, 1)], ids=["new keys first", "middle key first"])
def test_the_next_holder_of_a_middle_key_is_not_taken_along(shop, partitions):
    shop.work()
    shop.forget("customers", "id=1")
    for old, new, name in [(1, 4, "a"), (4, 3, "a"), (2, 4, "b"), (4, 5, "b"), (5, 7, "b")]:
        shop.send("customers", *key_change(old, person(new, name)))
    for number in partitions:
        shop.step("customers", number)
        assert "a" not in shop.stored("customers", "name")
    assert shop.shown("customers", "name") == {7: "b"} or ("customers", "incomplete") in shop.conditions()
    shop.replay()
    assert shop.shown("customers", "name") == {7: "b"}
    assert shop.stored("customers", "(id, name)::String") >= {f"({id},'b')" for id in (2, 4, 5, 7)}
    assert shop.stored("customers", "name") == {"b"}


def test_a_row_that_took_a_forgotten_persons_old_key_keeps_its_past(shop):
    shop.work()
    shop.forget("customers", "id=1")
    hand_over(shop)
    shop.step("customers", 0)  # b leaves the key 2, while 1 still seems to be a's
    shop.work()
    shop.forget("customers", "id=1")
    assert shop.stored("customers", "name") == set()


@pytest.mark.parametrize(("before", "left"), [(True, "b"), (False, "a")])
def test_a_row_that_moves_to_the_key_of_a_deleted_one_is_another_person(shop, before, left):
    shop.work()
    if before:
        shop.forget("customers", "id=1")
    shop.send("customers", event("d", {"id": 1}, lsn=400, commit=200))
    shop.send("customers", *key_change(2, person(1, "b"), 304, commit=480))
    shop.work()
    if not before:
        shop.forget("customers", "id=1")
    for _ in range(2):
        assert shop.shown("customers", "name") == ({1: "b"} if before else {})
        assert shop.stored("customers", "name") == {left}
        shop.replay()


@pytest.mark.parametrize(
    ("moves", "named", "updated"), [(True, "id=1", False), (True, "mail=b@x", False), (False, "id=1", True)]
)
def test_a_row_that_waited_is_erased_also_with_no_commit_position(shop, moves, named, updated):
    columns = {"id": ID, "name": TEXT, "mail": TEXT | {"rule": "hash"}}
    shop.table("folk", columns, partitions=2, history=not updated)

    def row(id, name):
        return person(id, name) | {"mail": f"{name}@x"}

    shop.send("folk", event("c", row(1, "a"), lsn=104), *[event("c", row(2, "b"), lsn=112)] * moves)
    shop.send("folk", *key_change(1, row(3, "a"), 400))
    waited = {"lsn": 304, "commit": None}
    shop.send("folk", *key_change(2, row(1, "b"), **waited) if moves else [event("c", row(1, "b"), **waited)])
    shop.send("folk", *[event("u", row(1, "b"), lsn=504)] * updated)
    shop.work("folk")
    assert shop.shown("folk", "name") == {1: "b", 3: "a"}
    assert shop.forget("folk", named)["removed"] == {"folk": 1}
    for _ in range(2):
        assert (shop.shown("folk", "name"), shop.stored("folk", "name")) == ({3: "a"}, {"a"})
        shop.replay("folk")
    shop.forget("folk", "id=3")
    shop.replay("folk")
    assert shop.stored("folk", "name") == set()


def test_a_span_of_an_earlier_release_still_covers_a_change_that_was_committed_after_its_end(shop):
    shop.work("orders")
    config = shop.opened()
    listed = suppressed.Suppression(suppressed.fix_key(shop.server, config))
    spans = [listed.entry("customers", {"id": "1"}, kind="span", number=number) for number in (1, 2 * 401)]
    suppressed.add(shop.server, spans)
    shop.send("customers", event("u", person(1, "a again"), lsn=304, commit=800))
    shop.send("customers", event("c", person(1, "c"), lsn=904, commit=880))
    shop.work()
    assert shop.stored("customers", "name") == {"b", "c"}
