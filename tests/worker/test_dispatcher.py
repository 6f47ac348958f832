"""Where batches end, and what one table's trouble costs the others."""

import asyncio
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from pipeline.config.settings import BatchSettings
from pipeline.events.offsets import Checkpoint
from pipeline.events.partition import Partition
from pipeline.kafka.reader import Run
from pipeline.worker.batcher import Batcher
from pipeline.worker.dispatcher import Dispatcher
from pipeline.worker.threads import Pool
from tests.worker.fakes import RECORD_BYTES, Clock, Core, Hangs, Kafka

MEGABYTE = 2**20


def test_a_trickle_is_stored_once_its_first_record_is_batch_seconds_old():
    with Core("a", batch={"seconds": 1}) as core:
        core.produce("a", 2)
        core.pass_time(0.5)
        core.produce("a", 1)
        core.pass_time(0.4)
        assert core.tables["a"].batches == []
        core.pass_time(0.2)
        assert core.tables["a"].batches == [[0, 1, 2]]


@pytest.mark.parametrize("limit", [{"rows": 16}, {"bytes": 16 * RECORD_BYTES}])
def test_a_batch_ends_at_its_rows_or_its_bytes(limit):
    with Core("a", batch={"seconds": 60} | limit) as core:
        core.produce("a", 40)
        core.pass_time(1)
        assert core.tables["a"].batches == [list(range(16)), list(range(16, 32))]


def test_behind_a_backlog_a_batch_takes_ten_times_as_long():
    with Core("a", batch={"seconds": 0.01, "bytes": 10**12}) as core:
        core.produce("a", 6000)
        core.pass_time(0.15)
        (first,) = core.tables["a"].batches
        assert len(first) in range(790, 830), "eight records come in each millisecond"


@pytest.mark.parametrize(("age", "records", "batches"), [(0.5, 2000, 19), (5, 2000, 3), (5, 10, 19)])
def test_so_does_one_of_many_changes_that_the_connector_sends_late(age, records, batches):
    """Two seconds of changes come with no pause, and the last batch ends as soon as they stop."""
    clock, partition = SimpleNamespace(now=lambda: tick / 100), Partition("t", "", 0, 1)
    batcher, ends = (
        Batcher(BatchSettings(rows=10**6, seconds=0.095), clock, {partition: Checkpoint(0, 1)}),
        [],
    )
    for tick in range(211):
        if tick < 200:
            messages = [SimpleNamespace(leader_epoch=int)] * records
            batcher.add(Run(partition, messages, (tick + 1) * records, records * 1100))
        if chunk := batcher.next_chunk({partition: 0}, hurry=False):
            batcher.anonymized(0, age)
            ends += [tick] * chunk.last
            batcher.stored()
    assert (len(ends), batcher.drained) == (batches, True)


@pytest.mark.parametrize(("at_end", "chunks"), [(False, 2), (True, 1)])
def test_it_reads_a_chunk_ahead_of_the_agent_only_behind_a_backlog(at_end, chunks):
    """At the end a read would wait for new records, and the chunk behind it."""
    partition, messages = Partition("t", "", 0, 1), [SimpleNamespace(leader_epoch=int)] * 2000
    batcher, sent = Batcher(BatchSettings(), Clock(), {partition: Checkpoint(0, 1)}), []
    while not batcher.blocked:
        batcher.add(Run(partition, messages, (len(sent) + 1) * len(messages), 3 * MEGABYTE, at_end))
        sent.append(batcher.next_chunk({partition: 0}, hurry=False))
    assert [chunk.records for chunk in sent] == [len(messages)] * chunks


@pytest.mark.parametrize("step", ["anonymize", "store"])
def test_tables_that_hang_hold_up_no_other_and_lose_nothing(step):
    hanging = [f"hangs{number}" for number in range(4)]
    with Core("fine", *hanging, batch={"bytes": 4 * MEGABYTE}) as core:
        for name in hanging:
            core.tables[name].faults[step].append(Hangs())
            core.produce(name, 500)
            core.pass_time(0.5)
        core.produce("fine", 1000)
        core.pass_time(2)
        assert core.tables["fine"].offsets == list(range(1000))
        assert not any(core.tables[name].batches for name in hanging)
        core.released.set()
        core.pass_time(5)
        assert all(core.tables[name].offsets == list(range(500)) for name in hanging)


def test_memory_stays_bounded_while_every_table_hangs():
    names = [f"t{number}" for number in range(8)]
    with Core(*names, batch={"bytes": 4 * MEGABYTE}) as core:
        for name in names:
            core.tables[name].faults["store"].append(Hangs())
            core.produce(name, 5000)
        core.pass_time(10)
        one_read = len(names) * 8 * RECORD_BYTES
        assert 16 * MEGABYTE <= core.most_held <= 8 * 4 * MEGABYTE + one_read


def test_tables_share_their_inserts_into_the_ledger():
    names = [f"t{number}" for number in range(20)]
    with Core(*names) as core:
        for name in names:
            core.produce(name, 2)
        core.pass_time(3)
        assert all(table.ledger == 2 for table in core.tables.values())
        assert sum(core.ledger_inserts) == 20
        assert len(core.ledger_inserts) <= 3


def test_a_ledger_insert_that_hangs_holds_up_no_later_one():
    with Core("hangs", "fine") as core:
        core.tables["hangs"].faults["ledger"].append(Hangs())
        for name in core.tables:
            core.produce(name, 2)
            core.pass_time(1)
        assert (core.tables["hangs"].ledger, core.tables["fine"].ledger) == (0, 2)
        core.released.set()
        core.pass_time(1)
        assert core.pipelines["hangs"].checkpoints[core.tables["hangs"].partition].offset == 2


def test_while_many_batches_wait_for_a_store_the_others_grow_and_the_oldest_goes_first():
    names = [f"t{number}" for number in range(10)]
    with Core(*names) as core:
        core.pass_time(0.1)
        turns = {name: asyncio.Event() for name in names}
        for pipeline in core.pipelines.values():
            pipeline.store = partial(in_turn, turns[pipeline.name], pipeline.store)
        for name in [*names[:8], "t9", "t8", "t9"]:
            core.produce(name, 1)
            core.pass_time(0.5)
        for name in ("t0", "t8", "t9"):
            turns[name].set()
        order = []
        for name in ("t8", "t9"):
            core.tables[name].batches = order
        core.pass_time(1)
        assert order == [[0, 1], [0]]


async def in_turn(turn, store, batch):
    await turn.wait()
    await store(batch)


def test_a_read_that_gives_up_its_place_lets_a_rule_run_but_keeps_the_consumer():
    answered, pool = threading.Event(), Pool("shared", 1, 0.01)
    kafka = Kafka(clock := Clock())
    kafka.read = lambda seconds: answered.wait(30) and []
    dispatcher = Dispatcher(kafka, pool, clock)

    async def story():
        reading = asyncio.create_task(dispatcher.turn([], BatchSettings()))
        asking = asyncio.create_task(dispatcher.note_ends())
        await asyncio.sleep(0.05)
        assert await pool.run(lambda: "anonymized") == "anonymized"
        asked = asking.done()
        answered.set()
        await asyncio.gather(reading, asking)
        assert not asked

    asyncio.run(story())
