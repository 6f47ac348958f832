"""What stands behind `clickhouse.url`: one server, a cluster of replicas and shards, or ClickHouse Cloud."""

import random
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from pipeline.clickhouse.sql import identifier, literal, literals
from pipeline.common.side_by_side import side_by_side
from pipeline.config.settings import ClickHouseSettings
from pipeline.errors import Fatal, Problem

Query = Callable[[str], list[dict[str, Any]]]

SERVER_ID = "concat(hostName(), ' ', toString(serverUUID()))"
ADDRESS = "concat(host_name, ':', toString(port))"  # of a row of system.clusters
ON_EVERY_SERVER = "'/clickhouse/tables/all/"  # in the definition of a table that is not spread over shards
SHARD_NAME = "SELECT max(substitution) AS name FROM system.macros WHERE macro = 'shard'"
# A frozen server would hold up every statement. One that is left out by mistake is only not read from.
OF_RUNNING = (
    "skip_unavailable_shards = 1, connect_timeout_with_failover_ms = 500, handshake_timeout_ms = 500, "
    "connections_with_failover_max_tries = 1"
)
_NO_PORT = "BAD_GET", "CLUSTER_DOESNT_EXIST"  # what getServerPort throws for a port that is not open
_SAMPLES = 10  # a balancer that picks one of two servers by chance hides the other once in 1,000 times


class Member(NamedTuple):
    """A row of system.clusters."""

    shard_num: int
    shard_weight: int
    replica_num: int
    host_name: str
    port: int
    is_local: bool


class Topology:
    """As one server tells it. It is read again with each connection."""

    def __init__(
        self, settings: ClickHouseSettings, query: Query, *, cloud: bool, moving: bool = False
    ) -> None:
        """With `moving`, it is that of the cluster to which a copy on one server is being moved."""
        self._settings, self._query = settings, query
        self._is_spread = False
        self.cloud = cloud  # it replicates by itself, so it is used as one server is
        cdc = f"{settings.database}_cdc"
        self._databases = cdc, settings.database
        (found,) = query(
            f"SELECT {SERVER_ID} AS server, max(engine_full) AS catalog, "
            "(SELECT groupArray(name) FROM system.databases "
            f"WHERE name IN ({literals(self._databases)}) AND engine = 'Replicated') AS databases "
            f"FROM system.tables WHERE database = {literal(cdc)} AND name = 'catalog'"
        )
        self.server: str = found["server"]
        self._replicated = found["catalog"].startswith("Replicated")
        self._keeper_path = found["catalog"].split("'")[1] if self._replicated else ""
        # A copy that was begun on one server stays there until a rebuild moves it.
        alone = cloud or (found["catalog"] and not self._replicated and not moving)
        # Those of ours with the engine Replicated. Each spreads its own DDL, and is a cluster of its own name.
        self.replicated_databases = [] if alone else [n for n in self._databases if n in found["databases"]]
        self.cluster = "" if alone else settings.cluster or next(iter(self.replicated_databases), "")

    @cached_property
    def members(self) -> list[Member]:
        rows = (
            self._query(
                f"SELECT {', '.join(Member._fields)} FROM system.clusters WHERE cluster = {literal(self.cluster)} "
                "ORDER BY shard_num, replica_num"
            )
            if self.cluster
            else []
        )
        return [Member(**row) for row in rows]

    @property
    def is_sharded(self) -> bool:
        return len({member.shard_num for member in self.members}) > 1

    @cached_property
    def slots(self) -> dict[str, int]:
        """For each shard's macro {shard}, a value of a sharding key that leads there. Empty with no such macro."""
        weights = {member.shard_num: member.shard_weight for member in self.members}
        if not self.is_sharded:
            return {row["name"]: 0 for row in self._query(SHARD_NAME) if row["name"]} if self.cluster else {}
        rows = self._shards
        if len({row["name"] for row in rows} - {""}) < len(weights) or not all(weights.values()):
            raise Fatal(
                "clickhouse-access",
                f"A shard of the cluster {self.cluster} has the weight 0, or no macro {{shard}} of its own.",
                "Give each shard's servers a value of `shard` that no other shard has, and a weight of 1 or more.",
            )
        return {row["name"]: sum(weights[n] for n in weights if n < row["number"]) for row in rows}

    @property
    def addresses(self) -> dict[str, str]:
        """Each server's macro {shard}, by its ADDRESS. Each shard tells its own, so their order does not matter."""
        return {address: row["name"] for row in self._shards for address in row["addresses"]}

    @cached_property
    def _shards(self) -> list[dict[str, Any]]:
        replicas = (
            f"SELECT groupArray({ADDRESS}) FROM system.clusters WHERE cluster = {literal(self.cluster)} "
            "GROUP BY shard_num ORDER BY max(is_local) DESC LIMIT 1"
        )
        own = f"SELECT name, ({replicas}) AS addresses FROM ({SHARD_NAME})"
        return self._query(
            f"SELECT _shard_num AS number, name, addresses FROM cluster({literal(self.cluster)}, view({own})) "
            "ORDER BY number SETTINGS skip_unavailable_shards = 0"
        )

    def server_urls(self) -> list[str]:
        """Where the running servers take requests, with the scheme of `url`. Those that lag least come first."""
        if self._settings.server_urls:
            return random.sample(self._settings.server_urls, len(self._settings.server_urls))
        scheme = self._settings.url.partition(":")[0].lower()
        own = (
            f"SELECT getServerPort('{scheme}_port') AS port, max(absolute_delay) AS delay FROM system.replicas "
            f"WHERE database = {literal(self._databases[0])}"
        )
        try:
            rows = self._query(
                f"SELECT _shard_num AS number, port FROM clusterAllReplicas({literal(self.cluster)}, view({own})) "
                f"ORDER BY delay, rand() SETTINGS {OF_RUNNING}, receive_timeout = 3"
            )
        except Problem as failure:
            if failure.code not in _NO_PORT:
                raise
            return []
        hosts = [f"[{each.host_name}]" if ":" in each.host_name else each.host_name for each in self.members]
        return [f"{scheme}://{hosts[row['number'] - 1]}:{row['port']}" for row in rows]

    @property
    def has_quorum(self) -> bool:
        """Whether each table has several replicas. With one, ClickHouse would wait for a quorum for ever.

        While a copy is moved to a cluster, the other servers get the catalog last.
        """
        if min(Counter(member.shard_num for member in self.members).values(), default=0) < 2:
            return False
        self._is_spread = self._is_spread or not self._query(
            f"SELECT 1 FROM system.replicas WHERE database = {literal(self._databases[0])} "
            "AND table = 'catalog' AND total_replicas = 1"
        )
        return self._is_spread

    def on_cluster(self, database: str) -> str:
        """The clause that takes a statement about one of its tables to every server."""
        needed = self.cluster and database not in self.replicated_databases
        return f"ON CLUSTER {identifier(self.cluster)}" if needed else ""

    def refuse_unreplicated(self) -> None:
        """Raises Fatal where some tables would be on every replica, and others on fewer."""
        if (cdc := self._databases[0]) in self.replicated_databases and self.is_sharded:
            raise Fatal(
                "clickhouse-access",
                f"The database {cdc} is Replicated and has several shards, so it can have no table on all servers.",
                f"Before the first start, drop {cdc} on every server, and set clickhouse.cluster.",
            )
        if self._replicated:
            self.refuse_shards_catalog(f"'{self._keeper_path}")
        if self._settings.cluster or self.cloud or len(self.replicated_databases) == len(self._databases):
            return
        if self.replicated_databases:
            (other,) = set(self._databases) - set(self.replicated_databases)
            path = literal(f"/clickhouse/databases/{other}")
            raise Fatal(
                "clickhouse-access",
                f"The database {self.cluster} is Replicated, and {other} is not.",
                f"Set clickhouse.cluster. Or make {other} again on every server: "
                f"CREATE DATABASE {identifier(other)} ENGINE = Replicated({path}, '{{shard}}', '{{replica}}')",
            )
        if self._replicated:
            raise Fatal(
                "clickhouse-access",
                f"The tables of {self._databases[0]} are replicated, and no cluster is known to list the replicas.",
                "Set clickhouse.cluster.",
            )

    def refuse_shards_catalog(self, definition: str) -> None:
        """Raises Fatal if each shard would have a catalog of its own, as an earlier release defined it."""
        if ON_EVERY_SERVER not in definition and self.is_sharded:
            raise Fatal(
                "clickhouse-access",
                f"{self._databases[0]} was made for one shard, and the cluster {self.cluster} has several.",
                "Set clickhouse.cluster to one that has only the shard with the rows. Or load into a new "
                "clickhouse.database, and bring the erasures along with `forget --export` and `--import`.",
            )

    def refuse_separate_servers(self, query_anew: Query, earlier: list[str]) -> None:
        """Raises Fatal if the address leads to servers that would each have a copy of their own.

        `query_anew` connects for each query, so that a balancer chooses again. `earlier` are the lone servers that
        earlier connections met, and gains this one. A server may be replaced, but then the old one does not return.
        """
        if self.cloud:
            return
        answers = side_by_side(query_anew, [f"SELECT {SERVER_ID} AS id"] * _SAMPLES)
        servers = {self.server, *(row["id"] for (row,) in answers)}
        others: list[Topology] = []
        while servers - {each.server for each in (self, *others)} and len(others) < 2 * _SAMPLES:
            others.append(Topology(self._settings, query_anew, cloud=False))
        apart = len(servers) > 1 and (
            not all(each.cluster for each in (self, *others))
            or len({each._keeper_path for each in (self, *others)} - {""}) > 1
        )
        earlier[:] = [server for server, _ in groupby([*earlier, self.server])] if not self.cluster else []
        if apart or len(set(earlier)) < len(earlier):
            raise Fatal(
                "clickhouse-access",
                f"Several servers answer at {self._settings.url}, and they are not replicas of "
                f"{self._databases[0]}: each would have a copy of its own, and `forget` would erase one.",
                "Point clickhouse.url at one server, or set clickhouse.cluster before the first start. "
                f"Drop {' and '.join(self._databases)} on each other server that has them.",
            )
