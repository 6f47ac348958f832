"""Stores what is wrong with a connector, so that `freshness` knows what `check` knows."""

from collections.abc import Sequence
from contextlib import suppress

from pipeline.clickhouse import catalog, conditions, freshness
from pipeline.clickhouse.condition_kinds import (
    CHANGES_MISSED,
    CONNECTOR_FAILED,
    INCOMPLETE,
    LOSSY_SOURCE,
    gap_notices,
)
from pipeline.clickhouse.server import Server
from pipeline.config.settings import Config
from pipeline.errors import Problem
from pipeline.tools.check.connect import WITHOUT_OLD_ROWS, check_connect
from pipeline.tools.check.findings import Finding


def review(config: Config, server: Server) -> None:
    """Asks Connect, and stores the outcome. Where a server cannot be asked, what is stored stays."""
    with suppress(Problem):
        record(config, server, list(check_connect(config)))


def record(config: Config, server: Server, findings: Sequence[Finding]) -> None:
    """Takes all findings of the section `connect`. Once a fault is gone, its tables are still due a comparison."""
    if not config.uses_connect:
        return
    kinds = LOSSY_SOURCE.name, CONNECTOR_FAILED.name
    standing = [each for each in conditions.open_conditions(server) if each.kind in kinds]
    if not (standing or any(each.spoils or each.stops for each in findings)):
        return
    stored = {
        name: each for name, each in freshness.read(server).items() if each.table_id and name in config.tables
    }
    failed = {
        name: CONNECTOR_FAILED.of(name, each.message, each.fix)
        for each in findings
        for name in stored.keys() & each.stops
    }
    lossy = {}
    for name, verdict in stored.items():
        own = [each for each in findings if name in each.spoils]
        if faults := [each for each in own if each.kind not in WITHOUT_OLD_ROWS]:
            cause, cure = (" ".join(part) for part in zip(*((f.message, f.fix) for f in faults), strict=True))
            lossy[name] = LOSSY_SOURCE.of(name, cause, cure)
        elif own and not (verdict.filled or verdict.loading or verdict.notice):
            conditions.add(server, [INCOMPLETE.of(name, own[0].message)])
    conditions.add(server, (each for each in (*lossy.values(), *failed.values()) if each not in standing))
    gone = [
        each
        for each in standing
        if each.kind == LOSSY_SOURCE.name and each.table in stored.keys() - lossy.keys()
    ]
    for each in gone:
        verdict, table = stored[each.table], config.tables[each.table]
        why = f"its connector was lossy for a while. {each.cause.removesuffix('.')}"
        if verdict.begun and (live := catalog.load(server, each.table).live):
            conditions.add(server, gap_notices(live, table, why))
        if table.envelope != "outbox" and (verdict.begun or verdict.looked_at):
            conditions.add(server, [CHANGES_MISSED.of(each.table, f"For a while: {each.cause}")])
    mended = stored.keys() - failed.keys()
    gone += [each for each in standing if each.kind == CONNECTOR_FAILED.name and each.table in mended]
    conditions.close(server, gone)
