"""What a stored table holds: its columns, the rule that made each, and what its stream has shown so far.

The catalog keeps layouts as JSON, so these fields are a stored format.
"""

from functools import reduce

from msgspec import Struct, json
from msgspec.structs import replace

from pipeline.config.tables import DIRECT, Filter, TableSettings
from pipeline.errors import Halt
from pipeline.events.cuts import SnapshotBoundary
from pipeline.events.lineage import Lineage
from pipeline.events.offsets import LedgerState
from pipeline.events.partition import Partition
from pipeline.privacy.rules import BaseRule, Drop, Keep
from pipeline.types.postgres import PgType, parse_type, widen

MAX_SHAPES = 100
# The stored key of a table that has none in Postgres, with its ClickHouse types. See rows/keyless.py.
SURROGATE_KEY = {"_digest": "String", "_added": "UInt64", "_copy": "UInt64"}


class Column(Struct, frozen=True):
    name: str
    physical: str  # it stays through renames
    source: str
    output: str
    rule: str
    secret: str = ""  # the secret's fingerprint, under a rule that uses it

    @property
    def source_type(self) -> PgType:
        return parse_type(self.source)

    @property
    def output_type(self) -> PgType:
        return parse_type(self.output)


class Seen(Struct, frozen=True):
    """A list of fields that events have had, and the (epoch, lsn) of one of those events."""

    fields: tuple[str, ...]
    place: tuple[int, int]


class Design(Struct, frozen=True, omit_defaults=True):
    """How a table's stored rows are shown. It never decides what is stored, so changing it needs no reload."""

    # Expressions over the view's columns. An index is "expression TYPE … GRANULARITY n", by its name.
    order_by: tuple[str, ...] = ()
    partition_by: str = ""
    ttl: str = ""
    indexes: dict[str, str] = {}
    where: dict[str, Filter] = {}  # by the view's column, with the values as they are stored
    synced_at: bool = False
    # These go by physical name.
    types: dict[str, str] = {}
    not_null: tuple[str, ...] = ()
    history_only: tuple[str, ...] = ()


class Layout(Struct, frozen=True):
    table: str
    stream: str
    generation: int = 0
    live: bool = True  # False while a rebuild fills it
    key: tuple[str, ...] = ()  # physical names
    columns: tuple[Column, ...] = ()
    history: bool = False
    shapes: tuple[Seen, ...] = ()
    wrapped: bool = False
    unwrapped: bool = False
    # For a source with no lsn, {topic id: its partitions}: offsets order a key only while that number stays.
    offset_ordered: dict[str, int] = {}
    # For a rebuilt table, {"topic id/partition": the offset that it began at}.
    starts: dict[str, int] = {}
    from_snapshot: bool = False
    history_switches: int = 0  # how often `history` has changed, so that a stale row cannot change it back
    sources: tuple[tuple[str, ...], ...] = ()  # the first two source tables that events have named
    truncated: bool = False  # set before a truncate is stored, since the view looks for none until then
    # {"physical key column/first" or "/last": whether that end of the calendar stands for an infinity in it}
    infinite_ends: dict[str, bool] = {}
    # Of a table that is loaded straight from Postgres: a digest of what the load depends on, its snapshots, and
    # once it is complete, the id of the stored table that has its rows. Of a copy, `basis` names the tables copied.
    basis: str = ""
    cuts: tuple[SnapshotBoundary, ...] = ()
    loaded_into: str = ""
    design: Design = Design()
    design_switches: int = 0  # as `history_switches`
    # {"topic id/partition": offset}: the events before it were stored before a type was last narrowed.
    fitted_to: dict[str, int] = {}
    lineage: Lineage = Lineage()
    first_source_known: bool = False  # every row from before the second of `sources` came is the first one's
    overtaking: bool = False  # a large value was filled in where another partition may yet bring a newer one
    # How often writers have been paused or let go, and the Unix time at which the pause ends, or 0.
    pause: tuple[int, int] = (0, 0)
    moves: int = 0  # between Kafka and the direct source, each of which changes `stream`
    copy_of: int | None = None  # if rebuilt from the stored rows, the generation that first stored them
    shards: tuple[str, ...] = ()  # on a cluster, the {shard} of each that the rows are spread over
    # Of a table with no key: the fingerprint of its digests' secret, and whether its columns have ever changed.
    digest_secret: str = ""
    reshaped: bool = False
    # The epoch and lsn below which its markers are purged; and since when, as a Unix time, the next ones wait.
    horizon: tuple[int, int] = (0, 0)
    next_horizon: tuple[int, int, int] = (0, 0, 0)
    # By physical name, the value of a change from before its column was added, as `packed_value` gives it.
    defaults: dict[str, bytes] = {}
    # And an LSN at which the column was there. A change after it lacks the column only if that was dropped.
    defaults_until: dict[str, int] = {}

    @property
    def keyless(self) -> bool:
        return self.key == tuple(SURROGATE_KEY)

    @property
    def first_generation(self) -> int:
        return self.generation if self.copy_of is None else self.copy_of

    @property
    def physical(self) -> str:
        return f"{self.table}__{self.generation}" if self.generation else self.table

    @property
    def ready(self) -> bool:
        """False until the key's types are known: where the config leaves them out, the first event tells."""
        return bool(self.columns) and self.clickhouse_types().keys() >= set(self.key)

    @property
    def knows_every_shape(self) -> bool:
        return len(self.shapes) < MAX_SHAPES

    def next_offset(self, partition: Partition, known: LedgerState | None) -> int:
        """Returns where the ledger ends, or else where a rebuild began; 0 for a partition that is new to it."""
        return known.next_offset if known else self.starts.get(partition.in_catalog, 0)

    def column(self, name: str) -> Column | None:
        return next((column for column in self.columns if column.name == name), None)

    def clickhouse_type(self, column: Column) -> str:
        return column.output_type.clickhouse(key=column.physical in self.key)

    def clickhouse_types(self) -> dict[str, str]:
        """By physical name."""
        types = {column.physical: self.clickhouse_type(column) for column in self.columns}
        return types | SURROGATE_KEY if self.keyless else types

    @property
    def viewed(self) -> list[Column]:
        """The columns of the table's view. A history's views have all."""
        return [column for column in self.columns if column.physical not in self.design.history_only]

    def with_design(self, design: Design) -> "Layout":
        return replace(self, design=design, design_switches=self.design_switches + (design != self.design))

    def with_column(self, column: Column) -> "Layout":
        columns = {known.physical: known for known in self.columns} | {column.physical: column}
        return replace(self, columns=tuple(columns.values()))


def changes_source(layout: Layout, table: TableSettings) -> bool:
    """Whether the config has moved the table between Kafka and the direct source."""
    return layout.stream.startswith(DIRECT) != table.stream.startswith(DIRECT)


def rule_of(table: TableSettings, name: str) -> BaseRule:
    if name in table.columns:
        return table.columns[name].rule
    return Keep() if table.unlisted == "keep" else Drop()


def new_layout(name: str, table: TableSettings, generation: int = 0) -> Layout:
    key = tuple(map(_physical, table.key)) or tuple(SURROGATE_KEY)
    return Layout(name, table.stream, generation, live=generation == 0, key=key)


def typed(
    layout: Layout, name: str, rule: BaseRule, secret: str, source: PgType | None, seen: PgType | str
) -> Layout:
    """Adds the column, or widens it to `source`. That is None where it cannot hold what was `seen`."""
    known = layout.column(name)
    if source is None:
        raise incompatible(layout.table, name, known.source if known else "", seen)
    output = rule.output(source.element)
    column = Column(
        name,
        known.physical if known else _free_physical(layout, name),
        str(source),
        str(output) + "[]" * source.array,
        str(rule),
        secret if rule.uses_secret() else "",
    )
    if known is None:
        return layout.with_column(column)
    fixed = column.physical in layout.key and layout.clickhouse_type(known) != layout.clickhouse_type(column)
    # A number's text has as many decimals as its type, so more of them would change its pseudonym.
    rehashed = column.secret and (known.source_type.decimal or (0, 0))[1] != (source.decimal or (0, 0))[1]
    if fixed or rehashed or widen(known.output_type, column.output_type) is None:
        raise incompatible(layout.table, name, known.source, seen)
    return layout.with_column(column)


def incompatible(table: str, column: str, known: PgType | str, seen: PgType | str) -> Halt:
    return Halt(
        "incompatible-type",
        f"Column {column!r} is {known}, and cannot also hold {seen}.",
        f"Set its type in the config to what the source has now. Then run `brew-cdc rebuild {table}`, "
        "with --snapshot if it has had changes of both types.",
    )


def merged(layouts: list[Layout]) -> Layout:
    """One generation's catalog rows as one layout. It only ever grows, so workers need no lock to add to it."""
    return reduce(_merge, layouts)


def _merge(old: Layout, new: Layout) -> Layout:
    if not old.columns:
        old = replace(old, key=new.key, digest_secret=new.digest_secret)
    types = old.columns and old.keyless and old.clickhouse_types()
    known = {column.physical: column for column in old.columns}
    for column in (each for each in new.columns if each != known.get(each.physical)):
        if first := known.get(column.physical):
            source = widen(first.source_type, column.source_type) or first.source
            output = widen(first.output_type, column.output_type) or first.output
            column = replace(first, name=column.name, source=str(source), output=str(output))
        old = old.with_column(column)
    added = tuple(seen for seen in new.shapes if all(seen.fields != other.fields for other in old.shapes))
    switches, history = max((each.history_switches, each.history) for each in (old, new))
    designer = max(old, new, key=lambda each: (each.design_switches, json.encode(each.design)))
    return replace(
        old,
        design=designer.design,
        design_switches=designer.design_switches,
        fitted_to=designer.fitted_to,
        live=old.live or new.live,
        history=history,
        history_switches=switches,
        sources=tuple(dict.fromkeys(old.sources + new.sources))[:2],
        truncated=old.truncated or new.truncated,
        infinite_ends=new.infinite_ends | old.infinite_ends,
        shapes=(old.shapes + added)[:MAX_SHAPES],
        wrapped=old.wrapped or new.wrapped,
        unwrapped=old.unwrapped or new.unwrapped,
        offset_ordered=new.offset_ordered | old.offset_ordered,
        cuts=max(old.cuts, new.cuts, key=len),
        loaded_into=old.loaded_into or new.loaded_into,
        lineage=old.lineage.merged(new.lineage),
        first_source_known=old.first_source_known or new.first_source_known,
        overtaking=old.overtaking or new.overtaking,
        pause=max(old.pause, new.pause),
        stream=new.stream if new.moves > old.moves else old.stream,
        defaults=old.defaults | new.defaults,
        defaults_until=old.defaults_until | new.defaults_until,
        moves=max(old.moves, new.moves),
        reshaped=old.reshaped or new.reshaped or bool(types and types != old.clickhouse_types()),
        horizon=max(old.horizon, new.horizon),
        next_horizon=max(old.next_horizon, new.next_horizon),
        shards=old.shards or new.shards,
    )


def _physical(name: str) -> str:
    """Ours and ClickHouse's own columns start with _, and a dot makes a column part of another."""
    return "_c_" + name.replace(".", "_") if name.startswith("_") or "." in name else name


def _free_physical(layout: Layout, name: str) -> str:
    physical = _physical(name)
    while any(column.physical == physical for column in layout.columns):
        physical = f"_c_{physical}"
    return physical
