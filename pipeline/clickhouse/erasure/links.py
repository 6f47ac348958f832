"""Keeps the links between a row's keys through a load. Other tables' histories still refer to the earlier keys."""

from pipeline.clickhouse import parts, sharding, tables
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifiers, literal, literals
from pipeline.rows.layout import Layout
from pipeline.rows.origins import LEFT, MOVED

# Comes before the _op of a link that was carried over. No TOAST value may follow such a link: the load has them all.
_EARLIER = "earlier "
LEAVES = f"_op IN ({literals([LEFT, _EARLIER + LEFT])})"
IS_LINK = f"_op IN ({literals([LEFT, MOVED, _EARLIER + LEFT, _EARLIER + MOVED])})"


def has_links(server: Server, layout: Layout) -> bool:
    """Says whether any row of the table is known to have changed its key."""
    return tables.tracks_origins(server, layout) and parts.has_row(
        server, layout.physical + tables.MOVED, LEAVES
    )


def carry_over(server: Server, old: Layout, new: Layout) -> None:
    """Copies them without values, unless the keys are stored in another form now. It can be done again."""
    if _key_forms(old) != _key_forms(new) or not has_links(server, old):
        return
    tables.track_origins(server, new)
    rest = "_version, _deleted, _lsn, _record, _partition"
    server.execute(
        f"INSERT INTO {sharding.into(server, new, new.physical + tables.MOVED)} ({identifiers(new.key)}, {rest}, _op) "
        f"SELECT {identifiers(old.key)}, {rest}, concat({literal(_EARLIER)}, if({LEAVES}, '{LEFT}', '{MOVED}')) "
        f"FROM {server.whole(old.physical + tables.MOVED)} WHERE {IS_LINK}"
    )


def _key_forms(layout: Layout) -> list[tuple[str, ...]]:
    columns = {each.physical: each for each in layout.columns}
    return [(c.name, c.output_type.family, c.rule, c.secret) for c in map(columns.get, layout.key) if c]
