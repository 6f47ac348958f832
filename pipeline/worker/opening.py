"""Opens tables: brings each in line with the config, and finds where its partitions go on."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from pipeline.clickhouse import conditions, dead_letters, ledger
from pipeline.clickhouse.condition_kinds import (
    INCOMPLETE,
    TOPIC_RECREATED,
    UNERASED,
    WHOLE_TABLE,
    Condition,
    gap_notices,
)
from pipeline.clickhouse.erasure import pending
from pipeline.clickhouse.erasure.erase import restart_rebuilds
from pipeline.clickhouse.inventory import Inventory
from pipeline.clickhouse.ledger import Ledger
from pipeline.clickhouse.out_of_order.target import EventTarget
from pipeline.clickhouse.suppressed import TagLists
from pipeline.clickhouse.target import Target, open_target
from pipeline.debezium.changes import ChangeReader
from pipeline.debezium.order import Furthest, Mark, Order
from pipeline.debezium.transform import Transformer
from pipeline.errors import Fatal, Halt
from pipeline.events.offsets import Commit, LedgerState, Resume, resume
from pipeline.events.partition import Partition
from pipeline.rows.suppression import bearing_on
from pipeline.worker import metrics
from pipeline.worker.batch import BatchBuilder, Builder
from pipeline.worker.batch_log import BatchLog
from pipeline.worker.budget import DeadLetterBudget
from pipeline.worker.connections import Connections
from pipeline.worker.direct.builder import SlotBuilder
from pipeline.worker.direct.resuming import resume_slot
from pipeline.worker.name_guard import NameGuard
from pipeline.worker.rereading import Rereader
from pipeline.worker.restart_guard import RestartGuard
from pipeline.worker.table_pipeline import REWOUND, Halts, Opened, rewound
from pipeline.worker.task import TableTask

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    """What the servers say of the tables that are due together, so that fifty ask little more than one."""

    owned: Mapping[str, list[Partition]]  # this worker's partitions
    known: Mapping[str, list[Partition]]  # every worker's
    commits: Mapping[Partition, Commit]
    inventory: Inventory
    tag_lists: TagLists


def survey(
    connections: Connections,
    owned: Mapping[str, list[Partition]],
    known: Mapping[str, list[Partition]],
    tag_lists: TagLists,
) -> Survey:
    config = connections.config
    # Before the ledger, which is written before them.
    commits = connections.log.commits([partition for own in owned.values() for partition in own])
    connections.list_copies.keep_level(config)
    inventory = Inventory.take(connections.server, config, owned, tag_lists)
    inventory.load()
    bearing = {table for name in owned for table in bearing_on(config, name)}
    return Survey(owned, known, commits, inventory, inventory.tag_lists(bearing))


def open_table(connections: Connections, name: str, surveyed: Survey, halts: Halts) -> Opened:
    """Opens a task unless there are `halts`, and brings the table's stored halts up to date."""
    server, inventory = connections.server, surveyed.inventory
    revision = inventory.generations(name).revision
    opened = Opened(halts=halts)
    if any(each.kind == UNERASED.name for each in inventory.open_conditions(name)):
        _apply_the_list(connections, name)
    if not halts:
        try:
            for topic in {partition.topic for partition in surveyed.known[name]}:
                connections.config.owner(topic)
            target = open_target(server, connections.config, name, inventory=inventory)
            opened = open_task(connections, target, surveyed.owned[name], surveyed.commits, inventory)
        except Fatal:
            raise
        except Halt as halt:
            opened = Opened(halts={WHOLE_TABLE: Halt(halt.kind, halt.cause, halt.cure)})
    _update_halts(connections, name, surveyed, opened)
    return opened._replace(revision=revision)


def _apply_the_list(connections: Connections, name: str) -> None:
    """Erases the forgotten from a table that may have them. If it cannot, the table's notice stays."""
    try:
        restart_rebuilds(connections.server, [name])
        pending.apply(connections.server, connections.config, [name])
    except Fatal:
        raise
    except Halt as halt:
        log.warning("%s: forgotten people cannot be erased from it yet. %s", name, halt)


def open_task(
    connections: Connections,
    target: Target,
    partitions: list[Partition],
    commits: Mapping[Partition, Commit],
    inventory: Inventory | None = None,
) -> Opened:
    """May raise Halt. A hole on one partition makes the others' rows no more use, so it too gives no task."""
    config, server, layout = connections.config, target.server, target.layout
    # A newer catalog may name another stored table, whose ledger the inventory read too early.
    if not inventory or inventory.generations(layout.table).revision != target.revision:
        inventory = Inventory(server, [layout.table], config.kafka.group)
    book = Ledger(server, config.kafka.group, layout.table, target.id)
    if config.postgres.direct:
        resumes, epoch = resume_slot(connections, target, book, partitions, inventory)
        return _opened(
            connections, target, book, resumes, inventory, partial(SlotBuilder, connections, target, epoch)
        )
    progress = inventory.progress(layout.table, target.id)
    retained, resumes = connections.cluster.retained(partitions), {}
    for each in partitions:
        _refuse_added_partitions(target, each)
        beginning = layout.starts.get(each.in_catalog, 0)
        resumes[each] = resume(retained[each], commits.get(each), progress.get(each.by_id), beginning)
    stored_halts = inventory.open_conditions(layout.table)
    holes = {
        p.by_name: _hole(layout.table, p, r, progress.get(p.by_id), stored_halts) for p, r in resumes.items()
    }
    if halts := {place: halt for place, halt in holes.items() if halt}:
        return Opened(halts=halts)
    if layout.live and layout.loaded_into not in ("", target.id) and not progress:
        cause = "Its table was dropped, with the rows that were loaded from Postgres."
        conditions.warn(server, INCOMPLETE.of(layout.table, cause))
    for each, found in resumes.items():
        if found.skipped and each.by_id in progress and layout.live and layout.history:
            why = f"offsets of {each} were passed over"
            conditions.add(server, gap_notices(layout, config.tables[layout.table], why))
        _account_for(target, book, each, found, commits.get(each))
    orders = load_orders(
        target, {each: found.checkpoint.offset for each, found in resumes.items()}, inventory
    )
    builder = partial(BatchBuilder, new_transformer(connections, target), orders=orders)
    return _opened(connections, target, book, resumes, inventory, builder)


def _opened(
    connections: Connections,
    target: Target,
    book: Ledger,
    resumes: Mapping[Partition, Resume],
    inventory: Inventory,
    new_builder: Callable[[DeadLetterBudget, dict[Partition, int]], Builder],
) -> Opened:
    config, server, layout = connections.config, target.server, target.layout
    offsets = {each: found.checkpoint.offset for each, found in resumes.items()}
    budget = _budget(connections, target, offsets, inventory)
    target = EventTarget.of(target, had_dead_letters=bool(budget.count))
    builder = new_builder(budget, offsets)
    names = NameGuard(config, server, layout, connections.column_numbers)
    restarts = RestartGuard(config, server, connections.column_numbers)
    return Opened(
        TableTask(
            target, book, builder, BatchLog(layout.table, config.tables[layout.table]), names, restarts
        ),
        checkpoints={each: found.checkpoint for each, found in resumes.items()},
        ends={each: found.retained.stop for each, found in resumes.items()},
        dead_letters=budget.count,
    )


def new_transformer(connections: Connections, target: Target) -> Transformer:
    config, layout = connections.config, target.layout
    table, limit = config.tables[layout.table], config.limits.event_bytes
    reader = ChangeReader(
        table, connections.writers, limit, wrapped=layout.wrapped, unwrapped=layout.unwrapped
    )
    return Transformer(table, reader, target.policy, Rereader(target, connections.rereads).mend)


def load_orders(target: Target, starts: dict[Partition, int], inventory: Inventory) -> dict[Partition, Order]:
    """Returns each partition's state at its start.

    A partition that is read for the first time gets its epoch here. A topic made anew gets the next one.
    """
    server, table = target.server, target.layout.table
    epochs, progress = inventory.epochs(table), inventory.progress(table, target.id)
    first_marks = []
    for partition in starts:
        if partition.by_id not in epochs:
            siblings = [epoch for (topic_id, _), epoch in epochs.items() if topic_id == partition.topic_id]
            first_marks.append(
                (partition, Mark(0, max(siblings, default=max(epochs.values(), default=-1) + 1), 0))
            )
    read_before = {topic_id for topic_id, _ in epochs}
    for topic, topic_id in {(p.topic, p.topic_id) for p in starts if p.topic_id not in read_before}:
        if epochs and ledger.topic_ids(server, table, topic) - {topic_id}:
            cause = (
                f"{topic} was deleted and made again. Changes that were not read from it are lost, "
                "so deleted rows may remain."
            )
            conditions.warn(server, TOPIC_RECREATED.of(table, cause))
    ledger.add_marks(server, table, first_marks)
    marks = inventory.marks_from(table, {p.by_id: offset for p, offset in starts.items()})
    return {
        each: Order(
            marks[each.by_id],
            furthest=Furthest(known.furthest, known.epoch, known.high, known.changed_at) if known else None,
            last_by_lsn=inventory.last_by_lsn(target.id, each.by_id),
        )
        for each in starts
        for known in [progress.get(each.by_id)]
    }


def _hole(
    table: str, partition: Partition, found: Resume, known: LedgerState | None, stored: list[Condition]
) -> Halt | None:
    # New records soon hide that the partition was cut short, so only a reset ends that halt.
    if known and found.checkpoint.pass_ == known.last_pass:
        for each in stored:
            if (each.kind, each.topic, each.partition) == (REWOUND, *partition.by_name):
                return Halt(each.kind, each.cause, each.cure)
    if found.expired:
        cause = (
            f"Offsets {found.expired[0]} to {found.expired[-1]} of {partition} expired before they were read."
        )
        cure = (
            f"Run `brew-cdc rebuild {table} --snapshot`. Or go on without them: stop the workers, run "
            f"`brew-cdc replay --from earliest --table {table}`, and later `brew-cdc verify --repair`."
        )
        return Halt("offsets-lost", cause, cure)
    if found.rewound:
        return rewound(
            table,
            f"{partition} ends at offset {found.retained.stop}, and the ledger at {found.checkpoint.offset}",
        )
    return None


def _account_for(
    target: Target, book: Ledger, partition: Partition, found: Resume, commit: Commit | None
) -> None:
    """Says why reading begins elsewhere than the group or the ledger had got to."""
    table, start = target.layout.table, found.checkpoint.offset
    if found.skipped:
        why = "had expired" if start == found.retained.start else "were skipped by a reset of the group"
        cause = f"The copy may be incomplete: offsets {found.skipped[0]} to {start - 1} of {partition} {why}."
        conditions.warn(target.server, INCOMPLETE.of(table, cause, place=partition.by_name))
        book.add([book.row(partition, found.checkpoint.pass_, found.skipped, outcome="skipped")])
    elif commit and commit.is_reset:
        log.info("%s: replaying %s from offset %d", table, partition, start)
    elif commit and commit.offset > start:
        log.warning("%s: the ledger is behind the group; reading %s again from %d", table, partition, start)
    elif commit and commit.offset < start and found.checkpoint.in_ledger:
        metrics.REDELIVERIES.labels(table).inc(start - commit.offset)
        log.info("%s: the ledger covers offsets %d to %d of %s", table, commit.offset, start - 1, partition)


def _budget(
    connections: Connections, target: Target, offsets: dict[Partition, int], inventory: Inventory
) -> DeadLetterBudget:
    tallies = inventory.open_letters(target.layout)
    ahead = (
        letter
        for each, offset in offsets.items()
        if each.by_id in tallies and tallies[each.by_id].last_offset >= offset
        for letter in dead_letters.load_from(target.server, target.layout, each.by_id, offset)
    )
    count = sum(tally.letters for tally in tallies.values())
    return DeadLetterBudget(connections.config.limits, target.layout, count, ahead)


def _refuse_added_partitions(target: Target, partition: Partition) -> None:
    before = target.layout.offset_ordered.get(partition.topic_id, partition.siblings)
    if before != partition.siblings:
        raise Halt(
            "partitions-added",
            f"{partition.topic} went from {before} to {partition.siblings} partitions, and its events have "
            "no lsn to order a key across them.",
            f"Run `brew-cdc rebuild {target.layout.table} --snapshot`.",
        )


def _update_halts(connections: Connections, name: str, surveyed: Survey, opened: Opened) -> None:
    """A halt that a batch raised is closed here, and stored again by the next batch if its cause is still there."""
    standing = [conditions.halted(name, place, halt) for place, halt in opened.halts.items()]
    stored = [each for each in surveyed.inventory.open_conditions(name) if each.halted]
    owned, known = surveyed.owned[name], surveyed.known[name]
    if (
        owned or not known
    ):  # a worker with no share of the table cannot tell, unless there is no topic to share
        of_others = {each.by_name for each in known if each not in owned}
        gone = (
            each
            for each in stored
            if (each.topic, each.partition) not in of_others
            and (owned or (each.topic, each.partition) == WHOLE_TABLE)  # Kafka may only have been silent
            and each[:4] not in (other[:4] for other in standing)
            # While another halt keeps the partitions from being looked at, theirs may well stand too.
            and not (WHOLE_TABLE in opened.halts and each.kind == REWOUND)
        )
        conditions.close(connections.server, gone)
    conditions.add(connections.server, (each for each in standing if each not in stored))
