"""Finds where a table goes on in the slot. What the slot no longer has, a comparison with Postgres makes up for."""

from pipeline.clickhouse import conditions, ledger
from pipeline.clickhouse.condition_kinds import INCOMPLETE, SOURCE_RESTORED, Condition, gap_notices
from pipeline.clickhouse.inventory import Inventory
from pipeline.clickhouse.ledger import Ledger
from pipeline.clickhouse.target import Target
from pipeline.config.tables import TableSettings
from pipeline.debezium.order import Mark
from pipeline.errors import Halt
from pipeline.events.offsets import Checkpoint, Resume
from pipeline.events.partition import Partition
from pipeline.rows.layout import Layout
from pipeline.worker.connections import Connections

OUTRUN = "offsets-lost"


def resume_slot(
    connections: Connections, target: Target, book: Ledger, partitions: list[Partition], inventory: Inventory
) -> tuple[dict[Partition, Resume], int]:
    """Returns where to go on, and in which epoch. The ledger has that place by then, and so the slot keeps it."""
    if not partitions:  # a standby
        return {}, 0
    server, layout, (partition,) = target.server, target.layout, partitions
    known, epochs = (
        inventory.progress(layout.table, target.id).get(partition.by_id),
        inventory.epochs(layout.table),
    )
    wanted, retained = layout.next_offset(partition, known), connections.log.offsets(partition)
    gone_back, pass_ = wanted > retained.stop, known.last_pass if known else 1
    lost = gone_back or wanted < retained.start or (not known and layout.loaded_into not in ("", target.id))
    start = retained.start if lost else wanted
    if lost and not layout.live:
        raise Halt(OUTRUN, f"The slot has lost changes that came after the load of {layout.table} began.", "")
    if lost:
        table = connections.config.tables[layout.table]
        for notice in _notices(layout, table, gone_back=gone_back, has_begun=bool(epochs)):
            conditions.warn(server, notice)
    epoch = epochs.get(partition.by_id)
    if epoch is None or gone_back:  # these lsns cannot be compared with the stored ones
        epoch = max(epochs.values(), default=-1) + 1
        ledger.add_marks(server, layout.table, [(partition, Mark(start, epoch, 0))])
    if lost or not known:
        skipped = range(wanted if known and not gone_back else start, start)
        book.add([book.row(partition, pass_ + gone_back, skipped, outcome="skipped", epoch=epoch)])
    return {partition: Resume(Checkpoint(start, pass_ + gone_back), retained)}, epoch


def _notices(live: Layout, table: TableSettings, *, gone_back: bool, has_begun: bool) -> list[Condition]:
    """Those of a table that cannot go on where it was."""
    gaps = gap_notices(live, table, "the slot no longer has all of its changes") * has_begun
    if table.envelope == "outbox":
        return gaps
    if gone_back:
        cause = "Postgres has gone back behind the copy, which may have rows that Postgres has lost."
        return [*gaps, SOURCE_RESTORED.of(live.table, cause)]
    cause = "The slot no longer has all of its changes." if has_begun else "It has not been loaded yet."
    return [*gaps, INCOMPLETE.of(live.table, cause)]
