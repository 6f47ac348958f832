"""What Postgres's catalog said of each table when its copy was last known to match. Here it is only text."""

import math
import time
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import literal, literals

TABLE = "fingerprints__0"
RECENT_SECONDS = 5

_last_loads: WeakKeyDictionary[Server, tuple[float, dict[str, dict[int, str]]]] = WeakKeyDictionary()


def save(server: Server, table: str, generation: int, text: str) -> None:
    save_all(server, {(table, generation): text})


def save_all(server: Server, texts: Mapping[tuple[str, int], str]) -> None:
    server.insert(
        TABLE, [{"table": t, "generation": g, "fingerprint": text} for (t, g), text in texts.items()]
    )


def load(server: Server) -> dict[str, dict[int, str]]:
    """By table and generation. It only reads, so it also works before the migration has run."""
    found: dict[str, dict[int, str]] = {}
    if exists(server, TABLE):
        for row in server.query(f"SELECT table, generation, fingerprint FROM {server.table(TABLE)} FINAL"):
            found.setdefault(row["table"], {})[row["generation"]] = row["fingerprint"]
    return found


def latest(server: Server, table: str, generation: int) -> str:
    """That of this generation, or else of the last one before it. Empty if there is none."""
    own = f"table = {literal(table)} AND generation <= {generation}"
    return str(
        server.value(f"SELECT argMax(fingerprint, (generation, at)) FROM {server.table(TABLE)} WHERE {own}")
    )


def recent(server: Server, table: str, generation: int, since: float = -math.inf) -> str:
    """As `latest`, as of at most RECENT_SECONDS ago, and not before the monotonic time `since`.

    All tables share the query.
    """
    now, (asked_at, texts) = time.monotonic(), _last_loads.get(server, (-math.inf, {}))
    if asked_at < max(since, now - RECENT_SECONDS):
        _last_loads[server] = now, (texts := load(server))
    own = texts.get(table, {})
    return own.get(max((each for each in own if each <= generation), default=-1), "")


def saved_since(server: Server, tables: list[str]) -> dict[tuple[str, int], list[str]]:
    """Returns, for each table's last generation, those that earlier ones were given after it was begun."""
    own = f"table IN ({literals(tables)})"
    begun = (
        f"SELECT table, generation AS last, min(at) AS began FROM {server.cdc}.catalog WHERE {own} "
        "GROUP BY table, generation ORDER BY last DESC LIMIT 1 BY table"
    )
    rows = server.query(
        f"SELECT table, last, groupArray(fingerprint) AS texts FROM {server.table(TABLE)} AS saved "
        f"JOIN ({begun}) AS begun USING table WHERE generation < last AND at > began GROUP BY table, last"
    )
    return {(row["table"], row["last"]): row["texts"] for row in rows}


def exists(server: Server, table: str) -> bool:
    named = f"database = {literal(server.cdc_database)} AND name = {literal(table)}"
    return bool(server.value(f"SELECT count() FROM system.tables WHERE {named}"))
