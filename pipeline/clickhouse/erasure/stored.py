"""Finds and deletes stored rows. Values travel as data, never in a statement's text, which ClickHouse logs."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.clickhouse import barrier, parts, tables, views
from pipeline.clickhouse.erasure import links
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifier, identifiers, literal
from pipeline.clickhouse.target import Target
from pipeline.clickhouse.upkeep.erasing import erasing_settled
from pipeline.clickhouse.version_sql import UNPACKED
from pipeline.events.cuts import loaded_position
from pipeline.rows.arrow import row_schema, rows_of, tuples
from pipeline.rows.forgotten import Identifier, Move, Values, last_place, place_of_row
from pipeline.rows.suppression import NOW, place_of
from pipeline.rows.version import REPAIR_BITS, Version, versions_of

_KEYS_PER_SCAN = 500_000


class StoredRow(NamedTuple):
    """One stored row of a key."""

    number: int
    place: int
    suffix: str  # of the table that has it
    deleted: bool
    values: Values  # of the columns that were asked for

    @property
    def shared_place(self) -> int:
        """Its place among other tables' changes. With no lsn, it has only its offset."""
        return (
            NOW if self.is_repair or self.place % 2**64 == Version.unpacked(self.number).turn else self.place
        )

    @property
    def is_repair(self) -> bool:
        return bool(Version.unpacked(self.number).repair % 2**REPAIR_BITS)

    @property
    def known_by(self) -> int:
        """A place by which the key was this row's. Unlike `place`, it is not early for a snapshot's row."""
        version = Version.unpacked(self.number)
        return max(self.place, place_of(version.epoch, version.position)) if self.place else 0

    @property
    def is_row(self) -> bool:
        return not self.deleted and self.suffix != tables.MOVED


def find_keys(target: Target, columns: Sequence[str], values: set[Values]) -> set[Values]:
    """The keys of all rows that have, or ever had, one of these values in these physical columns."""
    if not values:
        return set()
    found = read_among(
        target, _distinct(target, target.layout.key, target.among_given(columns)), columns, values
    )
    return set(tuples(found, target.layout.key))


def among_stored(target: Target, columns: Sequence[str], values: set[Values]) -> set[Values]:
    """Returns those of these values that any stored row has in these physical columns."""
    query = _distinct(target, columns, target.among_given(columns))
    return set(tuples(read_among(target, query, columns, values), columns)) if values else set()


def in_slices(target: Target, columns: Sequence[str]) -> Iterator[str]:
    """Yields queries that together give each stored value of these columns once. Slices bound memory."""
    rows = target.server.value(f"SELECT count() FROM {target.server.whole(target.layout.physical)}")
    slices = rows // _KEYS_PER_SCAN + 1
    for number in range(slices):  # no slice has a NULL
        yield _distinct(target, columns, f"sipHash64({identifiers(columns)}) % {slices} = {number}")


def texts_like(target: Target, column: str, folded: Collection[str]) -> list[str]:
    """Returns the column's stored texts that may be spellings of these. Only for ASCII can ClickHouse tell."""
    own = identifier(column)
    alike = f"lower(trimRight({own})) IN (SELECT lower(trimRight(k0)) FROM _given)"
    query = _distinct(target, [column], f"{alike} OR length({own}) != lengthUTF8({own})")
    return list(read_with_texts(target, query, folded)[column].to_pylist())


def versions(
    target: Target, key: Sequence[str], keys: Collection[Values], columns: Sequence[str] = ()
) -> dict[Values, list[StoredRow]]:
    """All that is stored under these keys, oldest first. `key` gives the order of their physical columns."""
    if not keys:
        return {}
    named = list(dict.fromkeys([*key, *columns]))
    each = (
        f"SELECT {identifiers(named)}, _version, _lsn, _deleted, "
        f"{literal(name.removeprefix(target.layout.physical))} AS _op "
        f"FROM {target.server.whole(name)} WHERE {target.among_given(key)}"
        for name in tables.family(target.layout)
    )
    query = f"SELECT {target.as_sent(named)}, {UNPACKED}, _lsn, _deleted, _op FROM ({' UNION ALL '.join(each)}) AS _row"
    rows, found = read_among(target, query, key, keys), defaultdict(list)
    facts = tuples(rows, ("_lsn", "_op", "_deleted"))
    values = tuples(rows, columns) if columns else [()] * len(rows)
    for row_key, version, (lsn, suffix, deleted), row_values in zip(
        tuples(rows, key), versions_of(rows), facts, values, strict=True
    ):
        place = _place(target, version, lsn)
        # A repair wrote the row as it was some time after the change that it replaced, even one that left the key.
        place += bool(place and version.repair % 2**REPAIR_BITS and not (deleted or suffix))
        found[row_key].append(StoredRow(version.packed, place, str(suffix), bool(deleted), row_values))
    # A loaded row has the lowest version, but is later than the links that its load has carried over.
    loaded = min((place_of(cut.epoch, cut.after - 1) for cut in target.layout.cuts), default=0)
    return {
        row_key: sorted(
            own, key=lambda each: (each.suffix != tables.MOVED or each.place >= loaded, each.number)
        )
        for row_key, own in found.items()
    }


def live_holders(
    target: Target, key: Sequence[str], columns: Sequence[str], values: Collection[Values]
) -> list[tuple[Values, Values]]:
    """The key and the values of each row that has one of these values now."""
    if not values:
        return []
    among, own_key = target.among_given(columns), identifiers(key)
    live = views.live_rows(target.server, target.layout, whole=True)
    ever = f"SELECT {own_key} FROM {target.server.whole(target.layout.physical)} WHERE {among}"
    query = (
        f"SELECT {target.as_sent(list(dict.fromkeys([*key, *columns])))} FROM (SELECT * FROM "
        f"({live}) WHERE ({own_key}) IN ({ever}) AND {among}) AS _row"
    )
    rows = read_among(target, query, columns, values)
    return list(zip(tuples(rows, key), tuples(rows, columns), strict=True))


def moves(target: Target, key: Sequence[str], keys: Collection[Values], *, in_journal: bool) -> list[Move]:
    """The key changes from and to these keys: those `in_journal`, and the older ones that a history shows."""
    layout, server, found = target.layout, target.server, []
    # With no lsn, the two halves in a history have nothing in common.
    sources = {tables.HISTORY: ("_epoch, _lsn", "_op != 'r'", "_deleted")} if layout.history else {}
    sources = {} if layout.offset_ordered else sources
    if in_journal:
        sources[tables.MOVED] = "_record, _partition", links.IS_LINK, links.LEAVES
    for suffix, (event, half, leaves) in sources.items() if keys else ():
        rows = f"FROM {server.whole(layout.physical + suffix)} WHERE {half}"
        query = (
            f"SELECT DISTINCT {target.as_sent(key)}, {UNPACKED}, _lsn, _leaves AS _deleted, _event AS _op FROM "
            f"(SELECT {identifiers(key)}, _version, _lsn, toUInt8({leaves}) AS _leaves, toString(({event})) AS _event "
            f"{rows} AND ({event}) IN (SELECT {event} {rows} AND {target.among_given(key)})) AS _row"
        )
        read = read_among(target, query, key, keys)
        events: dict[object, tuple[dict[Values, Any], dict[Values, Any]]] = defaultdict(lambda: ({}, {}))
        for row_key, (name, left, *place) in zip(
            tuples(read, key),
            tuples(read, ("_op", "_deleted", "_epoch", "_position", "_repair", "_lsn")),
            strict=True,
        ):
            events[name][bool(left)][row_key] = place
        for new, old in events.values():
            if len(new) == len(old) == 1 and new.keys() != old.keys():
                ((epoch, position, repair, lsn),) = old.values()
                moved = place_of_row(epoch, repair, lsn)
                arrived = 0 if layout.offset_ordered else moved
                found.append(
                    Move(Identifier(*old), Identifier(*new), last_place(epoch, position, moved), arrived)
                )
    return found


def delete(
    target: Target,
    keys: set[Values],
    single: Collection[tuple[Values, int]] = (),
    last_held: Collection[Values] = (),
    key: Sequence[str] = (),
) -> None:
    """Returns once no query on any replica can see these keys, or these `single` versions.

    The `last_held` keys leave the table of rows, but not its history.
    """
    server, layout, key = target.server, target.layout, key or target.layout.key
    marks = [(each, "") for each in keys] + [(each, "rows") for each in last_held]
    with marked(target, key, marks + [(each, str(version)) for each, version in single]) as is_marked:
        anywhere = ["''"] + ["toString(_version)"] * bool(single)
        conditions = {
            name: " OR ".join(map(is_marked, anywhere + ["'rows'"] * (name == layout.physical)))
            for name in tables.family(layout)
        }
        for shard in server.shards:
            with erasing_settled(shard, layout, conditions[layout.physical]):
                _remove_everywhere(shard, conditions)


@contextmanager
def marked(
    target: Target, key: Sequence[str], marks: Collection[tuple[Values, str]]
) -> Iterator[Callable[[str], str]]:
    """Stores digests of keys and their marks for a while, since ClickHouse keeps a mutation's text.

    Gives a function from an SQL expression to the condition that a row's key has that mark.
    """
    server, run = target.server, uuid.uuid4().hex
    given, structure = target.given(_table(target, key, [each for each, _ in marks]), key)
    server.insert_arrow(
        f"{server.cdc}.erasing (run, digest) SELECT '{run}', sipHash128({target.given_values(key)}, mark) "
        f"FROM input({literal(structure + ', mark String')})",
        given.append_column("mark", pa.array([mark for _, mark in marks], pa.string())),
    )
    # Each replica runs the mutation against its own copy of that list.
    barrier.wait_for_rows(server, f"{server.cdc}.erasing", f"run = '{run}'")
    digests = f"(SELECT digest FROM {server.cdc}.erasing WHERE run = '{run}')"
    yield lambda mark: f"sipHash128({identifiers(key)}, {mark}) IN {digests}"
    server.execute(f"ALTER TABLE {server.cdc}.erasing DROP PARTITION '{run}'")


def _remove_everywhere(server: Server, conditions: dict[str, str]) -> None:
    """Deletes until no replica has such a row: one may lag, and a replay may have stored a single version again."""
    for name, condition in conditions.items():
        for _ in barrier.waiting(f"every replica to delete the rows of {name}", barrier.LONG_SECONDS):
            if not barrier.on_each(server, "DISTINCT 1", server.table(name), condition):
                break
            parts.remove(server, name, condition)


def as_deletes(target: Target, key: Sequence[str], single: Collection[tuple[Values, int]]) -> pa.Table | None:
    """Returns deletes to replace those that are updates in the history, or the version before would seem to last."""
    if not (single and target.layout.history):
        return None
    history = target.server.whole(target.layout.physical + tables.HISTORY)
    query = (
        f"SELECT {target.as_sent(key)}, {UNPACKED}, _lsn, toUnixTimestamp64Micro(_row._changed_at) AS _changed_at FROM "
        f"(SELECT * EXCEPT _epoch FROM {history} WHERE _op = 'u' AND {target.among_given(key)}) AS _row"
    )
    rows = read_among(target, query, key, {each for each, _ in single})
    own = zip(tuples(rows, key), (each.packed for each in versions_of(rows)), strict=True)
    rows = rows.filter(pa.array([each in single for each in own], pa.bool_()))
    fixed = {
        "_op": pa.array(["d"] * len(rows), pa.string()),
        "_deleted": pa.array([1] * len(rows), pa.uint8()),
    }
    return rows_of(rows.schema, len(rows), {name: rows[name] for name in rows.column_names} | fixed)


def _place(target: Target, version: Version, lsn: Any) -> int:
    """Returns a stored row's place. A loaded row has its snapshot's number for an lsn, and takes that one's place."""
    (epoch, _, turn, repair), cuts = version, target.layout.cuts
    if cuts and not (epoch or turn) and lsn <= loaded_position(cuts):
        return place_of(cuts[lsn // 2].epoch, cuts[lsn // 2].after - 1)
    return place_of_row(epoch, repair, lsn)


def read_among(target: Target, query: str, columns: Sequence[str], values: Collection[Values]) -> pa.Table:
    """Runs a query that refers to these values of these physical columns as `_given`."""
    return target.read(query, _table(target, columns, values), columns)


def read_with_texts(target: Target, query: str, texts: Collection[str]) -> pa.Table:
    """Runs a query that refers to these texts as the column k0 of `_given`."""
    found = target.server.query_arrow(
        query, pa.table({"k0": pa.array(list(texts), pa.string())}), "k0 String"
    )
    schema = row_schema(target.layout)
    return pa.table({name: found[name].cast(schema.field(name).type) for name in found.column_names})


def _distinct(target: Target, columns: Sequence[str], condition: str) -> str:
    each = (
        f"SELECT {identifiers(columns)} FROM {target.server.whole(name)} WHERE {condition}"
        for name in tables.family(target.layout)
    )
    return f"SELECT DISTINCT {target.as_sent(columns)} FROM ({' UNION ALL '.join(each)}) AS _row"


def _table(target: Target, columns: Sequence[str], values: Collection[Values]) -> pa.Table:
    schema = row_schema(target.layout)
    by_column = zip(columns, zip(*values, strict=True), strict=True)
    return pa.table({name: pa.array(column, schema.field(name).type) for name, column in by_column})
