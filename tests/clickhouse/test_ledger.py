"""Many tables share the ledger's statements, and each gets its own answer."""

from unittest.mock import patch

from pipeline.clickhouse import ledger
from pipeline.clickhouse.inventory import Inventory
from pipeline.clickhouse.migrations import migrate
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import fence
from pipeline.debezium.order import Mark
from pipeline.events.offsets import Checkpoint
from pipeline.events.partition import Partition

PARTITIONS = [Partition("topic", "a/b", number, 2) for number in range(2)]


def test_only_an_entry_that_would_leave_a_gap_is_refused(site):
    server = Server(site.loaded_config().clickhouse)
    migrate(server)
    books = [ledger.Ledger(server, "group", f"it's {n} %s {{x:y}}", f"{n:032}") for n in range(150)]

    def entry(book, start, *, pass_=1):
        rows = [book.row(each, pass_, range(start, start + 5)) for each in PARTITIONS]
        return book.entry(rows, dict.fromkeys(PARTITIONS, Checkpoint(start, pass_, in_ledger=start > 0)))

    assert all(ledger.record([entry(book, 0) for book in books]))
    assert all(ledger.record([entry(book, 5) for book in books]))
    four = [entry(books[0], 10), entry(books[1], 11), entry(books[2], 10), entry(books[3], 10, pass_=2)]
    assert ledger.record(four) == [True, False, True, False]
    assert [book.progress()["a/b", 1].next_offset for book in books[:4]] == [15, 10, 15, 10]

    def holds(*offsets):
        checkpoints = {each: Checkpoint(at, 1) for each, at in zip(PARTITIONS, offsets, strict=True)}
        return server.value(f"SELECT {fence(books[1].holds(checkpoints))}")

    assert [holds(10, 10), holds(3, 10), holds(10, 11)] == [1, 1, 0]


def test_a_table_that_resumes_past_its_marks_needs_no_query_of_its_own(site):
    server = Server(site.loaded_config().clickhouse)
    migrate(server)
    first, second = PARTITIONS
    # The last one is outdated: a later epoch holds from an earlier offset.
    ledger.add_marks(
        server, "a", [(first, Mark(*each)) for each in [(0, 0, 0), (5, 0, 70), (8, 1, 9), (9, 0, 80)]]
    )
    ledger.add_marks(server, "b", [(first, Mark(0, 4, 0))])
    inventory = Inventory(server, ["a", "b"])
    inventory.load()
    ledger.add_marks(server, "a", [(second, Mark(0, 1, 0))])

    for start in range(12):
        starts = {first.by_id: start, second.by_id: 3}
        assert inventory.marks_from("a", starts) == ledger.marks_from(server, "a", starts)
    with patch.object(server, "query", side_effect=AssertionError):
        assert inventory.marks_from("a", {first.by_id: 9}) == {first.by_id: [Mark(9, 1, 9)]}
        assert inventory.marks_from("b", {first.by_id: 0}) == {first.by_id: [Mark(0, 4, 0)]}
