"""Rows are spread by key, each server shows the whole table, and a rebuild moves a copy to more servers."""

import uuid
from contextlib import contextmanager
from itertools import count
from threading import Event, Thread

import pytest
from msgspec.structs import replace

from pipeline.clickhouse import catalog, moving, purge, sharding
from pipeline.clickhouse.failures import Stale
from pipeline.clickhouse.migrations import migrate
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.upkeep import settled
from pipeline.clickhouse.upkeep.erasing import empty_settled
from pipeline.clickhouse.upkeep.keep_up import keep_up
from pipeline.errors import Fatal
from pipeline.rows.layout import new_layout
from tests.support.events import FUTURE_MS, UNCHANGED, event, kept
from tests.support.intercepting import Intercepted, Killed
from tests.support.site import QueryFailed, eventually
from tests.tools.test_rebuild import polling

IDS = range(1, 41)


def memo(id, note="first"):
    return {"id": id, "note": note}


def store_memos(site, id_type="bigint", **settings):
    site.table("memos", kept(id=id_type, note="text"), history=True, **settings)
    site.produce([event("c", memo(id)) for id in IDS], "memos")
    site.run()


def on(site, node, query):
    site.clickhouse.url_in_step(f"{site.name}_cdc")
    return node.sql(query.replace("$db", site.name))


def ids_by_shard(site, table):
    query = f"SELECT DISTINCT id FROM $db_cdc.{table}"
    return [{row["id"] for row in on(site, shard[0], query)} for shard in site.clickhouse.shards]


def shards_asked(site, node, query):
    """How many shards answer it: this one's part is in the plan, and each other's is in its log."""
    mark = uuid.uuid4().hex
    on(site, node, f"{query} SETTINGS log_comment = '{mark}', prefer_localhost_replica = 0")
    node.sql("SYSTEM FLUSH LOGS ON CLUSTER main query_log")
    return node.value(
        "SELECT uniqExact(getMacro('shard') || query_id) FROM clusterAllReplicas(main, system.query_log) "
        f"WHERE log_comment = '{mark}' AND NOT is_initial_query"
    )


@pytest.mark.core
def test_every_server_shows_the_whole_table(site, shards):
    store_memos(site)
    spread = ids_by_shard(site, "memos")
    assert all(spread) and sorted(id for own in spread for id in own) == list(IDS)
    assert ids_by_shard(site, "memos__history") == spread

    # The key changes to one of another shard, and takes an unchanged TOAST value along.
    old, new = min(spread[0]), min(spread[1])
    headers = (
        [("__debezium.newkey", b'{"id": %d}' % new)],
        [("__debezium.oldkey", b'{"id": %d}' % old)],
    )
    later = {"ts_ms": FUTURE_MS + 200_000_000_000}  # after 2100
    changes = [event("u", memo(old, "long"), **later), event("d", memo(new), **later)]
    site.produce(changes, "memos")
    site.run()
    changes = [event("d", memo(old), lsn=10**12, headers=headers[0], **later)]
    changes += [event("c", memo(new, UNCHANGED), lsn=10**12, headers=headers[1], **later)]
    site.produce(changes, "memos")
    site.run()
    wanted = [memo(id, "long" if id == new else "first") for id in IDS if id != old]
    pairs = sum(id - 1 != old for id in IDS[1:] if id != old)
    for node in site.clickhouse.servers:
        assert on(site, node, "SELECT * FROM $db.memos ORDER BY id") == wanted
        as_of = "SELECT * FROM $db.memos_as_of(at = '2100-01-01') ORDER BY id"
        assert on(site, node, as_of) == [memo(id) for id in IDS]
        assert on(
            site,
            node,
            "SELECT (SELECT count() FROM $db.memos AS a JOIN $db.memos AS b ON a.id = b.id + 1) AS joined, "
            "(SELECT count() FROM $db.memos WHERE id IN (SELECT id + 1 FROM $db.memos)) AS among, "
            "(SELECT count() FROM $db.memos_history) AS changes, (SELECT count() FROM $db.freshness) AS tables",
        ) == [{"joined": pairs, "among": pairs, "changes": len(IDS) + 4, "tables": 1}]
    for view in ("memos", "memos_history", "memos_as_of(at = '2100-01-01')"):
        assert shards_asked(site, node, f"SELECT * FROM $db.{view} WHERE id = {new}") == 1
    assert shards_asked(site, node, "SELECT * FROM $db.memos") == len(shards)

    site.produce([event("t", lsn=10**12 + 1), event("c", memo(7), lsn=10**12 + 2)], "memos")
    site.run()
    assert all(on(site, node, "SELECT * FROM $db.memos") == [memo(7)] for node in site.clickhouse.servers)


@pytest.mark.core
def test_a_settled_table_is_emptied_on_every_shard(site, shards):
    store_memos(site, order_by=["note"])
    server = Server(site.loaded_config().clickhouse)
    keep_up(server, "memos", at_once=True)
    (name,) = settled.existing(server, "memos")
    assert all(ids_by_shard(site, name))

    empty_settled(server, catalog.load(server, "memos").live)
    assert not any(ids_by_shard(site, name))
    assert site.rows("memos", "*") == [memo(id) for id in IDS]


def test_each_shard_keeps_up_and_purges_its_own_rows(site, shards):
    store_memos(site, order_by=["note"])
    config = site.loaded_config()
    server = Server(config.clickhouse)
    keep_up(server, "memos", at_once=True)
    (name,) = settled.existing(server, "memos")
    spread = ids_by_shard(site, "memos")
    assert ids_by_shard(site, name) == spread

    gone = {min(own) for own in spread}
    site.produce([*(event("d", memo(id)) for id in gone), event("u", memo(40, "second"))], "memos")
    site.run()
    wanted = [memo(id, "second" if id == 40 else "first") for id in IDS if id not in gone]
    assert all(
        on(site, node, "SELECT * FROM $db.memos ORDER BY id") == wanted for node in site.clickhouse.servers
    )
    assert shards_asked(site, shards[0][0], "SELECT * FROM $db.memos WHERE id = 40") == 1

    config = config.model_copy(update={"privacy": config.privacy.model_copy(update={"purge_hours": 1e-9})})
    assert purge.purge_if_due(server, config, catalog.load(server, "memos").live)
    for table in ("memos", name):
        held = set().union(
            *ids_by_shard(site, f"{table} WHERE note = 'first' SETTINGS apply_deleted_mask = 0")
        )
        assert held == set(IDS) - gone - {40}
    assert site.rows("memos", "*") == wanted


def test_a_key_keeps_its_shard_whatever_its_type(site, shards):
    store_memos(site, "smallint")
    spread, key = ids_by_shard(site, "memos"), site.config["tables"]["memos"]["columns"]["id"]
    key |= {"type": "bigint", "clickhouse_type": "UInt32"}
    site.produce([event("u", memo(id, "second")) for id in IDS], "memos")
    site.run()
    assert ids_by_shard(site, "memos") == spread
    for own in spread:
        query = f"SELECT * FROM $db.memos WHERE id = {min(own)}"
        assert (site.sql(query), shards_asked(site, shards[0][0], query)) == ([memo(min(own), "second")], 1)


def test_a_shard_refuses_a_row_that_is_anothers(site, shards):
    store_memos(site)
    server, stray = Server(site.loaded_config().clickhouse), min(ids_by_shard(site, "memos")[1])
    with pytest.raises(Stale, match="wrong shard"):
        server.shards[0].execute(f"INSERT INTO {server.table('memos')} (id) SELECT {stray}")

    # As after two shards have changed places in the cluster's definition.
    live = catalog.load(server, "memos").live
    swapped = sharding.guard(server, live).replace("here[slot + 1], [0, 1", "here[slot + 1], [1, 0")
    assert shards[0][0].value(f"SELECT {sharding.guard(server, live)}") == 1
    with pytest.raises(QueryFailed, match="shards of the cluster have changed"):
        shards[0][0].value(f"SELECT {swapped}")


def test_a_server_whose_config_has_another_order_refuses_a_look_up(site, shards):
    """It would ask the wrong shard, whose own config may still be right."""
    store_memos(site)
    node, view = shards[0][0], f"{site.name}.shards__0"
    query = node.value(
        f"SELECT as_select FROM system.tables WHERE database = '{site.name}' AND name = 'shards__0'"
    )
    for config in ("-toInt64(shard_num) AS shard_num", "2 AS shard_weight"):
        changed = query.replace("system.clusters", f"(SELECT * REPLACE ({config}) FROM system.clusters)")
        node.sql(f"CREATE OR REPLACE VIEW {view} AS {changed}")
        for name in ("memos", "memos_history", "memos_as_of(at = '2100-01-01')"):
            with pytest.raises(QueryFailed, match="shards of the cluster have changed"):
                on(site, node, f"SELECT * FROM $db.{name} WHERE id = 1")
        assert on(site, shards[1][0], "SELECT * FROM $db.memos WHERE id = 1") == [memo(1)]


def test_a_catalog_that_each_shard_has_for_itself_is_refused(bare_site, shards):
    """Earlier releases made one, and stored every row on one shard."""
    bare_site.sql("CREATE DATABASE $db_cdc ON CLUSTER main")
    engine = "ReplicatedMergeTree('/clickhouse/tables/$db/{shard}', '{replica}') ORDER BY ()"
    bare_site.sql(f"CREATE TABLE $db_cdc.catalog ON CLUSTER main (layout String) ENGINE = {engine}")
    with pytest.raises(Fatal, match="was made for one shard"):
        migrate(Server(bare_site.loaded_config().clickhouse))


@contextmanager
def updating(site):
    """Updates the rows in turn, and gives what each should be in the end."""
    wanted, done = {id: memo(id) for id in IDS}, Event()

    def update():
        for turn in count():
            if done.wait(0.1):
                return
            row = wanted[IDS[turn % len(IDS)]] = memo(IDS[turn % len(IDS)], f"turn {turn}")
            site.produce([event("u", row)], "memos")

    thread = Thread(target=update)
    thread.start()
    try:
        yield wanted
    finally:
        done.set()
        thread.join()


def rebuild_under_load(site):
    """Returns the rows that there should be. A reader on the first server must get each once, all the time."""
    worker = site.start()
    with updating(site) as wanted, polling(site, "SELECT count(), uniqExact(id) FROM $db.memos") as answers:
        eventually(lambda: site.value("SELECT countIf(note != 'first') > 0 FROM $db.memos"), 1)
        site.command("rebuild", "--all", "--from-stored")
    assert set(answers) == {(len(IDS), len(IDS))}
    eventually(lambda: site.rows("memos", "*"), list(wanted.values()))
    assert worker.stop() == 0
    spread = ids_by_shard(site, "memos__1")
    assert all(spread) and sum(map(len, spread)) == len(IDS)
    return list(wanted.values())


def test_a_rebuild_spreads_a_table_over_a_new_shard(site, shards):
    site.table("memos", kept(id="bigint", note="text"), history=True)
    config = site.loaded_config()
    server = Server(config.clickhouse)
    migrate(server)
    earlier = tuple(server.topology.slots)[1:]
    catalog.add(server, replace(new_layout("memos", config.table("memos")), shards=earlier))
    site.produce([event("c", memo(id)) for id in IDS], "memos")
    site.run()
    empty, *spread = ids_by_shard(site, "memos")
    assert not empty and all(spread)
    assert site.sql("SELECT * FROM $db.memos WHERE id IN (1, 2) ORDER BY id") == [memo(1), memo(2)]
    assert "On fewer than all" in site.command("check", code=None).stdout

    rebuild_under_load(site)
    names = site.sql("SELECT name FROM system.tables WHERE database = '$db' AND name LIKE 'memos%shard%'")
    assert all(row["name"].startswith("memos__1__") for row in names) and len(names) == 3


def store_on_one_server(site):
    site.config["clickhouse"] |= {"url": site.clickhouse.servers[0].url, "cluster": ""}
    store_memos(site)
    site.produce([event("c", memo(99))], "memos")
    site.run()
    site.command("forget", "memos", "id=99", "--yes")
    site.config["clickhouse"]["cluster"] = site.cluster


def assert_moved(site, wanted):
    """Any server can now be the worker's, and the erasure and the ledger hold there."""
    site.config["clickhouse"]["url"] = site.clickhouse.servers[-1].url
    site.produce([event("u", memo(99, "back"))], "memos")
    assert "reading" not in site.run()
    for node in site.clickhouse.servers:
        assert on(site, node, "SELECT * FROM $db.memos ORDER BY id") == wanted
        assert on(site, node, "SELECT countIf(op = 'c') AS made FROM $db.memos_history") == [
            {"made": len(IDS)}
        ]
    assert "in step" in site.command("check", code=None).stdout


@pytest.mark.core
def test_a_rebuild_moves_a_copy_from_one_server_to_the_cluster(site):
    store_on_one_server(site)
    assert "rebuild --all --from-stored" in site.command("check", code=1).stdout
    assert_moved(site, rebuild_under_load(site))


@pytest.mark.parametrize("step", ["_part_offset", "`catalog` AND", "CREATE TABLE IF NOT EXISTS"])
def test_an_interrupted_move_is_resumed(site, step):
    """While it copies, after the swap, and once only this server has the replicated catalog."""

    def kill(sql):
        raise Killed

    store_on_one_server(site)
    server, wanted = Intercepted(site.loaded_config().clickhouse, kill, step), [memo(id) for id in IDS]
    with pytest.raises(Killed):
        moving.move(server, lambda *_: None)
    assert site.rows("memos", "*") == wanted
    site.command("rebuild", "--all", "--from-stored")
    assert_moved(site, wanted)
