"""Each kind of cluster is used rightly, or refused by name."""

import pytest

from pipeline.clickhouse import purge
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.target import open_target
from pipeline.errors import Fatal
from pipeline.tools.check.clickhouse import check_clickhouse
from tests.clickhouse.test_long_purge import slow, test_it_is_no_outage_and_is_not_started_beside_itself  # noqa: F401
from tests.erasure.shop import ID, TEXT
from tests.support.events import UNCHANGED, event


def faults(shop):
    return {each.kind: each for each in check_clickhouse(shop.loaded_config()) if each.level != "ok"}


def make_replicated(shop, nodes, *databases):
    for name in databases:
        name = name.replace("$db", shop.name)
        for node in nodes:
            node.sql(
                f"CREATE DATABASE {name} ENGINE = Replicated('/databases/{name}', '{{shard}}', '{{replica}}')"
            )


def stores_purges_and_forgets(shop, nodes):
    shop.table("docs", {"id": ID, "body": TEXT}, history=True)
    for changes in ([(1, "ada"), (2, "old"), (3, "eve")], [(2, "bob")], [(2, UNCHANGED)]):
        shop.send("docs", *(event("u", {"id": id, "body": body}) for id, body in changes))
        shop.work()
    shop.forget("docs", "id=1")
    config = shop.opened()
    config = config.model_copy(update={"privacy": config.privacy.model_copy(update={"purge_hours": 1e-6})})
    assert purge.purge_if_due(shop.server, config, open_target(shop.server, config, "docs").layout)
    for node in nodes:
        assert node.value(f"SELECT arraySort(groupArray(body)) FROM {shop.name}.docs") == ["bob", "eve"]
        assert node.value(f"SELECT countIf(body IN ('ada', 'old')) FROM {shop.name}_cdc.docs") == 0
    shop.clickhouse.url_in_step(f"{shop.name}_cdc")
    assert faults(shop) == {}


def test_a_cluster_of_any_shape(shop, cluster):
    stores_purges_and_forgets(shop, cluster.servers)


@pytest.mark.parametrize(
    ("named", "databases"),
    [
        pytest.param("", ["$db", "$db_cdc"], marks=pytest.mark.core),
        ("main", ["$db", "$db_cdc"]),
        ("main", ["$db"]),
        ("main", ["$db_cdc"]),
    ],
    ids=["unnamed", "named", "views", "tables"],
)
def test_replicated_databases(shop, cluster, named, databases):
    shop.config["clickhouse"]["cluster"] = named
    make_replicated(shop, cluster.servers, *databases)
    if len(cluster.shards) > 1 and "$db_cdc" in databases:
        with pytest.raises(Fatal, match="Replicated and has several shards"):
            faults(shop)
    else:
        stores_purges_and_forgets(shop, cluster.servers)


@pytest.mark.core
def test_one_replica_waits_for_no_quorum(shop, cluster, replicas):
    cluster.nodes = replicas[:1]
    shop.config["clickhouse"] |= {"cluster": "", "timeout_seconds": 20}
    make_replicated(shop, cluster.nodes, "$db", "$db_cdc")
    shop.table("docs", {"id": ID, "body": TEXT})
    shop.send("docs", event("c", {"id": 1, "body": "ada"}))
    shop.work()
    assert shop.shown("docs", "body") == {1: "ada"}


@pytest.mark.core
def test_one_replicated_database_of_two_is_refused_with_the_statement_that_makes_the_other(
    shop, cluster, replicas
):
    shop.config["clickhouse"]["cluster"] = ""
    make_replicated(shop, cluster.servers, "$db")
    with pytest.raises(Fatal, match=f"{shop.name}_cdc is not") as refusal:
        faults(shop)
    for node in cluster.servers:
        node.sql(refusal.value.cure.partition(": ")[2])
    assert faults(shop) == {}


@pytest.mark.core
def test_servers_that_would_each_have_a_copy_are_refused(shop, cluster, replicas):
    shop.config["clickhouse"]["cluster"] = ""
    shop.table("docs", {"id": ID, "body": TEXT})
    with pytest.raises(Fatal, match="Several servers answer"):
        shop.opened()
    assert not any(node.value(f"EXISTS DATABASE {shop.name}_cdc") for node in cluster.servers)

    # A balancer that keeps to one server until that fails. The client is new: the first has met any one of them.
    shop.server = Server(shop.server.settings)
    for node in replicas[:2]:
        cluster.nodes = [node]
        shop.server._connection = None
        assert shop.server.cluster == ""
    assert "one of the cluster main" in faults(shop)["cluster"].message
    cluster.nodes, shop.server._connection = replicas[:1], None
    with pytest.raises(Fatal, match="Several servers answer"):
        shop.server.value("SELECT 1")

    # Nor does the setting help once one of them has a copy of its own.
    shop.config["clickhouse"]["url"], shop._loaded = replicas[0].url, None
    shop.work()
    cluster.nodes = cluster.servers
    shop.config["clickhouse"] |= {"url": cluster.url, "cluster": "main"}
    refused = shop.command("forget", "docs", "id=1", "--yes", code=3)
    assert "Several servers answer" in refused.stderr
