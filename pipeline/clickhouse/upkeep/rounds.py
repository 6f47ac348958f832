"""A round moves the rows that changed lately into the settled table.

A reader leaves out the settled rows of recent keys. A round touches only those, and moves the watermark last.
So it may stop after any statement, and the next one does it all again. Replicas take each table's changes in
any order, so every step waits until all of them have what it builds on.
"""

import random
import time
import uuid

from pipeline.clickhouse import barrier, parts, views, watermarks
from pipeline.clickhouse.failures import Stale
from pipeline.clickhouse.masking import mask
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import literal
from pipeline.clickhouse.upkeep.settled import Settled
from pipeline.clickhouse.watermarks import Watermark
from pipeline.errors import Halt

ERASED = "sipHash128({key}, _version)"

_MOST_MOVED = 100_000_000  # their keys must fit into the server's memory
_SHARE_MOVED = 0.25  # beyond it, filling the table anew costs less
_LISTED_SECONDS = (
    2  # for which system.processes may still have a statement that was answered, such as a claim
)
_AWAITED_THREADS = 2  # each holds a block of up to 256 MiB
_BUSY = "Another round of upkeep is under way. Try again."


def settle(settled: Settled, old: Watermark, basis: str, lag_seconds: float) -> bool:
    """Does a round. Says whether it filled the table anew.

    Rows that come within `lag_seconds` with a lower version than one before them cost readers nothing. With none,
    a command is waiting for the round, which may then take more than one core.
    """
    server, size = settled.server, _arrived(settled)
    since = old if old.build else Watermark(old.name)
    (seen,) = server.query(
        f"SELECT toString(greatest(max(_version), {since.top})) AS version, max({parts.LAST_BLOCK}) AS block, "
        f"max(_block_number) AS numbered, countIf({since.recent}) AS recent "
        f"FROM {settled.rows} WHERE {since.recent_parts}"
    )
    if seen["numbered"] > seen["block"]:
        cause = "Its parts were restored or attached, and their rows no longer tell which came last."
        raise Halt("restored-parts", cause, f"Run `brew-cdc rebuild {settled.layout.table} --from-stored`.")
    time.sleep(lag_seconds)
    older = max(size.next_block, since.older_block)
    block = max(_arrived(settled).next_block, older, since.block)
    anew = not old.build or seen["recent"] > min(_MOST_MOVED, size.rows * _SHARE_MOVED)
    if _is_busy(server, settled.name):
        raise Stale(_BUSY)
    claimed = _claim(server, old._replace(build="") if anew else old)
    new = claimed._replace(
        build=claimed.build or uuid.uuid4().hex,
        basis=basis,
        version=seen["version"],
        block=block,
        older_block=older,
    )
    held = watermarks.held(server, claimed)
    if anew:
        _empty(server, claimed)
        moved = views.live_rows(server, settled.layout)
    else:
        _mask(settled, claimed, _recent_keys(settled, old))
        moved = _recent_rows(settled, old, new)
    kept = settled.as_settled(f"SELECT * FROM ({moved}) WHERE {_is_not_being_erased(settled)}")
    threads = 1 if lag_seconds else _AWAITED_THREADS
    server.execute(
        f"INSERT INTO {settled.table} SELECT * FROM ({kept}) WHERE throwIf(NOT ({held})) = 0",
        max_partitions_per_insert_block=0,
        max_threads=threads,
        max_insert_threads=threads,
        max_final_threads=1,
    )
    # Also the stored rows: a key was left out if it had changed again on the replica that did the insert.
    barrier.wait_for_everyone(server, [settled.name, settled.layout.physical])
    # A reader who has seen this step knows that the settled table which it sees next is complete.
    complete = watermarks.store(server, claimed, held)
    own_block = parts.size(server, watermarks.TABLE).block
    watermarks.store(server, new._replace(step=complete.step, rows=own_block), held)
    return anew


def evict(server: Server, name: str, settled: Settled | None, more_keys: str = "") -> None:
    """Masks the replaced rows of a settled table, and those of `more_keys`. One that no view can use is emptied."""
    for lost, _ in enumerate(barrier.waiting(f"a turn to purge {name}", barrier.LONG_SECONDS)):
        time.sleep(random.uniform(0, min(lost, 10)))  # else two could take the claim from each other for ever
        wait_for_rounds(server, name)
        old = watermarks.load(server, name, settled.basis() if settled else "")[0]
        try:
            claimed = _claim(server, old)
        except Stale:
            continue
        if settled and old.build:
            _mask(settled, claimed, [*_recent_keys(settled, old), *filter(None, [more_keys])])
        else:
            _empty(server, claimed)
        if server.value(f"SELECT {watermarks.held(server, claimed)}"):
            return


def wait_for_rounds(server: Server, name: str) -> None:
    """Waits for a running round, and a little longer, so that one which has taken hours can move its watermark."""
    for _ in barrier.waiting(f"a round of upkeep on {name}", barrier.LONG_SECONDS):
        if not _is_busy(server, name):
            return
        time.sleep(0.3)
        if not _is_busy(server, name):
            time.sleep(0.3)


def run_prefix(physical: str) -> str:
    """Of the runs in the table `erasing` that list rows which no round may copy."""
    return f"settled {physical.encode().hex()} "


def _is_not_being_erased(settled: Settled) -> str:
    """A condition on a stored row. With no erasure it is folded away, and no digest is computed."""
    runs = literal(run_prefix(settled.layout.physical))
    erasing = f"FROM {settled.server.cdc}.erasing WHERE startsWith(run, {runs})"
    return (
        f"(SELECT count() {erasing}) = 0 OR {ERASED.format(key=settled.key)} NOT IN (SELECT digest {erasing})"
    )


def _arrived(settled: Settled) -> parts.Size:
    """Returns the stored table's size, once every replica has all blocks up to its last. They commit in any order."""
    server, name = settled.server, settled.layout.physical
    size = parts.size(server, name)
    if barrier.cluster_of(server):
        if not parts.is_numbered_everywhere(server, name):
            raise Stale(f"A replica has yet to take the new settings of {name}. Try again.")
        barrier.wait_for_writers(server, [settled.layout], skip_down=False)
        barrier.wait_for_everyone(server, [name])
    return size


def _claim(server: Server, old: Watermark) -> Watermark:
    """A statement that the last holder had begun has passed its fence, so none may be running."""
    claimed = watermarks.claim(server, old)
    deadline = time.monotonic() + _LISTED_SECONDS
    while _inserts(server, old.name):
        if time.monotonic() > deadline:
            raise Stale(_BUSY)
        time.sleep(0.05)
    # Each replica checks a mutation's fence for itself.
    barrier.wait_for_everyone(server, [watermarks.TABLE, old.name])
    return claimed


def _is_busy(server: Server, name: str) -> bool:
    running = f"NOT is_done AND latest_fail_reason = '' AND {parts.own(server, name)}"
    return bool(_inserts(server, name) or barrier.on_each(server, "1", "system.mutations", running))


def _inserts(server: Server, name: str) -> set[str]:
    """Those running into the settled table, or of its watermark. The digest in its name needs no quoting."""
    return barrier.running_inserts(server, [name.rpartition("__settled_")[2]])


def _empty(server: Server, claimed: Watermark) -> None:
    if parts.size(server, claimed.name).rows:
        parts.remove(server, claimed.name, watermarks.held(server, claimed), everywhere=True)


def _mask(settled: Settled, claimed: Watermark, queries: list[str]) -> None:
    """Of the stored keys that these give."""
    keys, fence = settled.shown_keys(" UNION ALL ".join(queries)), watermarks.held(settled.server, claimed)
    mask(settled.server, settled.name, settled.key_types, keys, fence)


def _late_keys(settled: Settled, old: Watermark) -> str:
    late = f"{old.recent_parts} AND _block_number >= {old.block} AND _version <= {old.top}"
    return f"({settled.key}) IN (SELECT {settled.key} FROM {settled.rows} WHERE {late})"


def _recent_keys(settled: Settled, old: Watermark) -> list[str]:
    """Those whose last version is recent. A merge may remove any other row, and a reader would then miss its key."""
    key, rows = settled.key, settled.rows
    return [
        f"SELECT {key} FROM {rows} WHERE {old.recent_parts} AND _version > {old.top}",
        f"SELECT {key} FROM {rows} WHERE {_late_keys(settled, old)} GROUP BY {key} "
        f"HAVING argMax(_block_number, (_version, _block_number)) >= {old.block}",
    ]


def _recent_rows(settled: Settled, old: Watermark, new: Watermark) -> str:
    last = f"{views.live_rows(settled.server, settled.layout)} AND NOT {new.recent}"
    return (
        f"{last} AND {old.recent_parts} AND _version > {old.top} UNION ALL "
        f"{last} AND {_late_keys(settled, old)} AND _version <= {old.top} AND _block_number >= {old.block}"
    )
