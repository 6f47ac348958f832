"""Makes deletes physical: merges away what markers and truncates only hide, and expires history."""

import logging

from pipeline.clickhouse import catalog, conditions, dead_letters, ledger, tables, views
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import identifiers, literal
from pipeline.config.settings import Config
from pipeline.rows.layout import Layout

log = logging.getLogger(__name__)

PURGED = "purged"


def purge_if_due(server: Server, config: Config, layout: Layout) -> bool:
    """Twice in `purge_hours`, which leaves the other half for the merge and for old parts to leave the disk."""
    table = literal(layout.table)
    age = server.value(
        f"SELECT dateDiff('millisecond', greatest("
        f"(SELECT min(at) FROM {server.cdc}.catalog WHERE table = {table}), "
        f"(SELECT max(at) FROM {server.cdc}.conditions WHERE table = {table} AND kind = '{PURGED}')), now64(6))"
    )
    if age < config.privacy.purge_hours * 3_600_000 / 2:
        return False
    began = server.value("SELECT toString(now64(6, 'UTC'))")
    drop_retired(server, layout.table)
    _purge(server, config, layout)
    done = conditions.Condition(layout.table, *conditions.WHOLE_TABLE, PURGED, False, "", "")
    server.insert("conditions", [done._asdict() | {"open": False, "at": began}])
    log.info("%s: deleted rows are purged", layout.table)
    return True


def drop_retired(server: Server, table: str) -> None:
    """Drops what a rebuild has replaced or given up. It may hold values that today's rules forbid."""
    for layout in catalog.load(server, table).retired:
        for name in tables.comments(server, server.cdc_database, tables.family(layout)):
            server.run_file("drop.sql", kind="TABLE", name=server.table(name))
            if name == layout.physical:
                dead_letters.remove_all(server, layout)


def _purge(server: Server, config: Config, layout: Layout) -> None:
    rows, key = server.table(layout.physical), identifiers(layout.key)
    place = "(toUInt64(bitShiftRight(_version, 192)), _lsn)"
    epoch, lsn = ledger.last_truncate(server, layout.physical)
    if lsn:
        _delete_any(server, rows, f"{place} < ({epoch}, {lsn})")
    # A moved row has served once the create that it waited for, or anything later, is stored.
    moved = server.table(layout.physical + tables.MOVED)
    served = (
        f"SELECT {key}, _version FROM {moved} INNER JOIN (SELECT {key}, max({place}) AS _reached FROM {rows} "
        f"WHERE ({key}) IN (SELECT {key} FROM {moved}) GROUP BY {key}) AS _stored "
        f"USING ({key}) WHERE {place} <= _reached"
    )
    _delete_any(server, moved, f"({key}, _version) IN ({served}) OR {place} < ({epoch}, {lsn})")
    if layout.history:
        days = config.tables[layout.table].history_days
        oldest = f"toDateTime64({server.value('SELECT toUnixTimestamp(now())') - days * 86400}, 6)"
        history, change = server.table(layout.physical + tables.HISTORY), f"{key}, _epoch, _lsn, _op"
        # Deletes go last. A mutation takes the parts one by one, and a row whose delete is gone looks live.
        for expired in (f"_to < {oldest}", f"_deleted AND _from < {oldest}"):
            ended = f"SELECT {change} FROM ({views.history_rows(server, layout)}) WHERE {expired}"
            _delete_any(server, history, f"({change}) IN ({ended})")
    server.execute(f"OPTIMIZE TABLE {rows} FINAL", optimize_skip_merged_partitions=1)


def _delete_any(server: Server, table: str, condition: str) -> None:
    """A mutation rewrites parts even where it finds nothing, so look first."""
    if server.query(f"SELECT 1 FROM {table} WHERE {condition} LIMIT 1"):
        server.execute(f"ALTER TABLE {table} DELETE WHERE {condition}")
