"""Rebuilds a table from its stored rows, with their versions. It needs neither Kafka nor Postgres.

Parts are copied in the order of their inserts, so that between equal versions the later row still wins. Writers go on
meanwhile, and are paused only for the last few parts and the swap. The new table is spread over all of today's shards.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product

from msgspec.structs import replace

from pipeline.clickhouse import barrier, catalog, parts, sharding, tables, watermarks
from pipeline.clickhouse.failures import Missing, Stale
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifiers, literal, literals
from pipeline.clickhouse.topology import SERVER_ID
from pipeline.clickhouse.upkeep.keep_up import follow_catalog
from pipeline.errors import BadUsage, Unavailable
from pipeline.rows.arrow import ORIGINS
from pipeline.rows.layout import Layout

_SLICE_BYTES = 128 * 2**20  # unpacked, for one statement
_LATE_ROWS = 100_000  # that may be stored between a look at the last parts and their copy
_SPARE = 1.25  # times the old table's size, which must be free on the disk
_PASSES = 5  # before the pause. Each copies what was stored during the one before.

ShowRows = Callable[[str, int, int], None]  # a table, how many of its rows are copied, and how many there are


class NoRoom(Unavailable):
    """The disk cannot take a second copy of the table."""


def rewrite(server: Server, table: str, show: ShowRows = lambda *_: None, attempts: int = 20) -> Layout:
    """Returns the new live table, and leaves the old one to `drop_retired`. It resumes an interrupted run."""
    (live,) = copy_and_swap(server, server, [table], show, attempts)
    follow_catalog(server, live, -1)
    return live


def copy_and_swap(
    server: Server, target: Server, names: Sequence[str], show: ShowRows, attempts: int = 20
) -> list[Layout]:
    """Swaps in all these tables or none, and leaves their views as they are. `target` makes and fills the new ones."""
    for _ in range(attempts):
        with suppress(Stale, Missing):
            return _attempt(server, [_Copy(server, target, name, show) for name in names])
    raise Stale(
        f"{', '.join(names)} was changed {attempts} times while it was copied. Run this again: it resumes."
    )


def _attempt(server: Server, copies: list["_Copy"]) -> list[Layout]:
    for copy in copies:
        copy.begin()
    for _ in range(_PASSES):
        began = time.monotonic()
        for copy in copies:
            copy.copy_rows()
        if (seconds := time.monotonic() - began) < len(copies):
            break
    olds = [copy.old for copy in copies]
    with barrier.paused(server, olds, barrier.PAUSE_SECONDS + 3 * seconds + len(olds)) as still_paused:
        lives, fences = zip(*(copy.finish() for copy in copies), strict=True)
        catalog.add_all(server, list(lives), " AND ".join([still_paused, *fences]))
    return list(lives)


class _Copy:
    """One attempt. Any other change to the table's catalog entry ends it with Stale, so only one copy ever writes."""

    def __init__(self, server: Server, target: Server, table: str, show: ShowRows) -> None:
        self._server, self._target, self._show = server, target, show
        generations = catalog.load_if_any(server, table)
        if not (old := generations.live) or not (old_id := tables.identity(server, old)):
            raise BadUsage(f"{table} has no stored rows. Use `brew-cdc run`, or rebuild it --from-postgres.")
        sharding.require(server, old)
        # A table that was restored or made anew has another uuid, and other block numbers.
        basis = server.shards[0].value(
            "SELECT toString(arraySort(groupArray(uuid))) FROM system.tables "
            f"WHERE database = {literal(server.cdc_database)} AND name IN ({literals(tables.family(old))})"
        )
        shadow, shards = generations.shadow, tuple(target.topology.slots)
        resumes = shadow and (shadow.basis, shadow.shards) == (basis, shards)
        self._new = replace(
            old,
            generation=generations.layouts[-1].generation + (not resumes),
            live=False,
            basis=basis,
            loaded_into="",
            pause=(0, 0),
            copy_of=old.first_generation,
            shards=shards,
        )
        self.old, self._old_id, self._new_id, self._revision = old, old_id, "", generations.revision
        self._pairs = list(zip(tables.family(old), tables.family(self._new), strict=True))

    @property
    def _fence(self) -> str:
        return catalog.at_revision(self._server, self.old.table, self._revision)

    def begin(self) -> None:
        server = self._server
        for shard in server.shards:
            self._refuse_full_disk(shard)
        barrier.announce(server, self._new, self._fence)
        self._revision += 1
        self._new_id = tables.reconcile(self._target, self._new)
        server.run_file("watermarks.sql")
        for shard, (source, copy) in product(server.shards, self._pairs):
            parts.keep_small(shard, source)
            parts.keep_small(self._writer(shard), copy, expected=parts.size(shard, source))

    def finish(self) -> tuple[Layout, str]:
        """Once writers are paused. Returns the live layout, and the condition under which it has every row."""
        self._revision += 1
        # Before the rows, so that the ledger never vouches for one that was not copied.
        self._copy_records(self._old_id, self._new_id)
        complete, loaded_into = self.copy_rows(), self.old.loaded_into
        live = replace(
            self._new, live=True, loaded_into=self._new_id if loaded_into == self._old_id else loaded_into
        )
        return live, f"{self._fence} AND {complete}"

    def copy_rows(self) -> str:
        """Copies what has been stored so far. Returns a condition: nothing has been stored since."""
        server, unchanged = self._server, []
        sizes = [(shard, parts.sizes(shard, tables.family(self.old))) for shard in server.shards]
        barrier.wait_for_writers(server, [self.old])  # on replicas, an earlier block may still be on its way
        for source, copy in self._pairs:
            ends = [self._copy_parts(shard, source, copy, own.get(source)) for shard, own in sizes]
            later = f"{server.whole(source)} WHERE {parts.LAST_BLOCK} >= {ends}[greatest(shardNum(), 1)]"
            unchanged.append(f"(SELECT count() FROM {later}) = 0")
        return " AND ".join(unchanged)

    def _copy_parts(self, shard: Server, source: str, copy: str, size: parts.Size | None) -> int:
        """Copies one shard's parts, up to the last block of `size`. Returns the first block that is not copied."""
        if not size:
            return 0
        done, _ = watermarks.load(shard, f"copy of {source} into {copy}", self._new_id)
        while done.block <= size.block and (left := parts.from_block(shard, source, done.block)):
            if sum(part.unpacked_bytes for part in left) <= _SLICE_BYTES:
                reached = done._replace(build="", rows=0, block=size.block + 1)
                copied = self._copy_rest(shard, source, copy, done.block, sum(part.rows for part in left))
            else:
                part = left[0]
                start = done.rows if done.build == part.name else 0
                stop = start + max(part.rows * _SLICE_BYTES // max(part.unpacked_bytes, 1), 1)
                block = part.block + 1 if stop >= part.rows else done.block
                reached = done._replace(build=part.name, rows=stop, block=block)
                copied = self._copy_slice(shard, source, copy, part, range(start, stop))
            if copied:
                done = watermarks.store(shard, reached, self._fence)
            self._show(self.old.table, _rows(self._target, self._new), _rows(self._server, self.old))
        return done.block

    def _copy_rest(self, shard: Server, source: str, copy: str, block: int, rows: int) -> bool:
        """Copies all parts from `block` on in one statement, so that it outruns a writer of many small ones.

        False if they have come to hold far more than `rows`, as by a merge with a large one.
        """
        among = f"{parts.LAST_BLOCK} >= {block}"
        few = f"(SELECT count() FROM {shard.table(source)} WHERE {among}) <= {2 * rows + _LATE_ROWS}"
        return self._insert(shard, source, copy, few, f"{among} ORDER BY {parts.LAST_BLOCK}, _part_offset")

    def _copy_slice(self, shard: Server, source: str, copy: str, part: parts.Part, rows: range) -> bool:
        """False unless the replica that read the slice had this part throughout.

        A merge or a mutation may replace the part, and behind a balancer another replica may have been asked for it.
        """
        having = f"active AND {parts.own(shard, source)} AND name = {literal(part.name)}"

        def holders() -> set[str]:
            found = barrier.on_each(shard, f"{SERVER_ID} AS id", "system.parts", having, skip_down=True)
            return {row["id"] for row in found}

        before = holders()
        is_here = f"has([{literals(before)}], {SERVER_ID})"
        among = (
            f"_part = {literal(part.name)} AND _part_offset >= {rows.start} AND _part_offset < {rows.stop}"
        )
        return self._insert(shard, source, copy, is_here, among) and before <= holders()

    def _insert(self, shard: Server, source: str, copy: str, given: str, among: str) -> bool:
        """Copies the rows that `among` selects, unless the condition `given` fails. Says whether it did."""
        writer, columns = self._writer(shard), tables.column_types(shard, [source, copy])
        if ORIGINS in columns[source].keys() - columns[copy].keys():
            tables.track_origins(self._target, self._new)
            columns |= tables.column_types(shard, [copy])
        shared = identifiers(columns[source].keys() & columns[copy].keys())
        try:
            writer.execute(
                f"INSERT INTO {sharding.into(writer, self._new, copy)} ({shared}) "
                f"SELECT {shared} FROM {shard.table(source)} "
                f"WHERE (SELECT throwIf(NOT ({self._fence} AND {given}))) = 0 AND {among}",
                max_threads=1,
            )
        except Stale:
            if not shard.value(f"SELECT {self._fence}"):
                raise
            return False
        return True

    def _writer(self, shard: Server) -> Server:
        """The connection that reads this shard's rows into the new table."""
        return shard if self._target is self._server else self._target

    def _copy_records(self, old_id: str, new_id: str) -> None:
        """Copies the ledger, and the dead letters, truncates and notices that name the old table."""
        server, old, new = self._server, self.old, self._new
        own = f"table = {literal(old.table)}"
        for name, among, column, before, after in (
            ("processed_offsets", own, "table_id", literal(old_id), literal(new_id)),
            ("dead_letters", own, "generation", old.generation, new.generation),
            ("truncations", "1", "physical", literal(old.physical), literal(new.physical)),
            ("conditions", own, "topic", literal(old.physical), literal(new.physical)),
        ):
            parts.remove_any(
                server, name, f"{among} AND {column} = {after} AND {self._fence}"
            )  # an earlier attempt's
            server.execute(
                f"INSERT INTO {server.table(name)} SELECT * REPLACE ({after} AS {column}) "
                f"FROM (SELECT * FROM {server.table(name)} FINAL WHERE {among} AND {column} = {before}) "
                f"WHERE throwIf(NOT ({self._fence})) = 0"
            )

    def _refuse_full_disk(self, shard: Server) -> None:
        names = literals(tables.family(self.old))
        copied = sum(size.bytes for size in parts.sizes(shard, tables.family(self._new)).values())
        lacking = shard.value(
            f"SELECT sum(bytes_on_disk) * {_SPARE} - {copied} - min(filesystemUnreserved(disk_name)) FROM system.parts "
            f"WHERE active AND database = {literal(shard.cdc_database)} AND table IN ({names})"
        )
        if lacking > 0:
            raise NoRoom(
                f"To copy {self.old.table}, free {lacking / 2**30:.1f} GiB more of ClickHouse's disk."
            )


def _rows(server: Server, layout: Layout) -> int:
    return sum(parts.size(shard, layout.physical).rows for shard in server.shards)
