"""An erasure must wait for every server that has the tables, and each shows only its own inserts and mutations."""

import time
from collections.abc import Iterable
from functools import lru_cache

from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import literal, literals
from pipeline.errors import Fatal

# In ClickHouse Cloud, the first has all the services that share the data, and the second only this one.
_CLOUD_CLUSTERS = "all_groups.default", "default"


@lru_cache(maxsize=8)
def cluster_of(server: Server) -> str:
    """The cluster of all replicas, or nothing for a lone server. Raises Fatal where there are some that none names."""
    if server.settings.cluster:
        return server.settings.cluster
    engine = server.value(
        f"SELECT any(engine) FROM system.tables WHERE database = {literal(server.cdc_database)} AND name = 'suppressed'"
    )
    if not engine.startswith(("Shared", "Replicated")):
        return ""
    # A Replicated database is a cluster of its own name.
    own = f"all_groups.{server.cdc_database}", server.cdc_database
    names = (*(_CLOUD_CLUSTERS if engine.startswith("Shared") else ()), *own)
    rows = server.query(f"SELECT DISTINCT cluster FROM system.clusters WHERE cluster IN ({literals(names)})")
    if found := next((name for name in names if {"cluster": name} in rows), None):
        return found
    raise Fatal(
        "clickhouse-access",
        f"The tables of {server.cdc_database} are replicated, and no cluster is known to list the replicas. "
        "An erasure could miss an insert on one of them.",
        "Set clickhouse.cluster.",
    )


def on_each(server: Server, selected: str, table: str, condition: str = "1") -> list[dict[str, object]]:
    """Each replica's own rows. One that does not answer is an error, whatever the user's profile says."""
    if not (cluster := cluster_of(server)):
        return server.query(f"SELECT {selected} FROM {table} WHERE {condition}")
    return server.query(
        f"SELECT {selected} FROM clusterAllReplicas({literal(cluster)}, {table}) WHERE {condition} "
        "SETTINGS skip_unavailable_shards = 0, select_sequential_consistency = 0"
    )


def wait_for_inserts(server: Server, tables: Iterable[str] | None = None) -> None:
    """Those that began before the suppression list grew. Any later one is refused by its fence."""
    names = [server.cdc] if tables is None else [server.table(name)[:-1] for name in tables]
    into = " OR ".join(f"position(query, {literal(name)}) > 0" for name in names)

    def running() -> set[object]:
        rows = on_each(server, "query_id", "system.processes", f"query_kind = 'Insert' AND ({into})")
        return {row["query_id"] for row in rows}

    earlier = running()
    while earlier:
        time.sleep(0.1)
        earlier &= running()


def wait_for_rows(server: Server, table: str, condition: str) -> None:
    """Until every replica has them. They must have come in one insert."""
    if cluster_of(server):
        everyone = {row["host"] for row in on_each(server, _HOST, "system.one")}
        while everyone - {row["host"] for row in on_each(server, f"DISTINCT {_HOST}", table, condition)}:
            time.sleep(0.1)
            everyone &= {row["host"] for row in on_each(server, _HOST, "system.one")}  # Cloud scales down


_HOST = "concat(hostName(), ':', toString(tcpPort())) AS host"
