"""`rebuild --from-postgres`, beside the real Debezium: the join to the stream, and every type on both paths."""

import random
import signal
import threading
from contextlib import closing, contextmanager, suppress

import psutil
import psycopg
import pytest

from pipeline.clickhouse import catalog, fingerprints, tables
from pipeline.clickhouse.erasure.erase import restart_rebuilds
from pipeline.clickhouse.migrations import migrate
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.target import open_target
from pipeline.rows.layout import Layout
from pipeline.source import blocks
from pipeline.source.fingerprint import Fingerprint, read_fingerprints
from pipeline.tools.rebuild import load, loader
from pipeline.tools.rebuild.direct import rebuild_from_postgres
from pipeline.tools.rebuild.every_table import EveryTable
from pipeline.tools.rebuild.rebuild import Rebuild
from pipeline.tools.rebuild.slots import SlotWatch
from pipeline.tools.sync.baselines import Baseline
from pipeline.worker.backfill import Superseded
from pipeline.worker.connections import Connections
from tests.support import type_cases
from tests.support.events import NEW_SECRET, kept, pseudonym
from tests.support.site import Site, eventually
from tests.support.stack import read_topic
from tests.types.test_types_live import MODES, NEVER_SENT, STREAM, _declared, losses

NOTES = kept(id="bigint", n="integer", body="text") | {"email": {"type": "text", "rule": "email"}}
LARGE = "(SELECT string_agg(md5((i + {})::text), '') FROM generate_series(1, 100) i)"
STOPS_AFTER_A_RANGE = """
import itertools, time
from pipeline.commands.main import main
from pipeline.tools.rebuild.loaders import Loaders
real = Loaders.load
def load(loaders, ranges):
    yield next(real(loaders, itertools.islice(ranges, 2)))
    time.sleep(600)
Loaders.load = load
main()
"""


@pytest.fixture(scope="module")
def source(postgres, connect):
    """One connector, made with no snapshot, that sends every table."""
    database = postgres.create_database(brew=False)
    database.execute(
        type_cases.SETUP
        + "CREATE PUBLICATION dbz_publication FOR ALL TABLES WITH (publish_via_partition_root)"
    )
    database.execute("CREATE TABLE debezium_signal (id text PRIMARY KEY, type text, data text)")
    database.execute("CREATE TABLE renamed (id int PRIMARY KEY)")  # Debezium learns of it as it starts
    settings = {
        "snapshot.mode": "no_data",
        "table.include.list": r"public\..*",
        "value.converter.schemas.enable": "true",
        "topic.creation.default.partitions": "2",
        "poll.interval.ms": "50",
    }
    with connect.register(database, settings) as connector:
        yield connector


@pytest.fixture
def site(tmp_path, clickhouse, kafka, source):
    with Site(tmp_path, clickhouse, kafka) as made:
        made.config["postgres"] = {"dsn": source.database.dsn}
        yield made
    made.drop_databases()


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr(load, "RANGE_BYTES", 2**18)
    monkeypatch.setattr(load, "_NOTE_SECONDS", 0)


def notes(site, source, name, rows, more="", **settings):
    """Its rows are in no event. Every tenth has a value so large that an update does not send it again."""
    source.database.execute(
        f"CREATE TABLE {name} (id bigint PRIMARY KEY, n integer, email text, body text) {more}"
    )
    with psycopg.connect(source.database.dsn, autocommit=True) as postgres:
        if more:
            for part in range(2):
                postgres.execute(
                    f"CREATE TABLE {name}_{part} PARTITION OF {name} FOR VALUES WITH (MODULUS 2, REMAINDER {part})"
                )
    source.database.execute(
        f"INSERT INTO {name} SELECT id, 0, concat('User', id, '@example.com'), CASE WHEN id % 10 = 0 "
        f"THEN {LARGE.format('id')} ELSE repeat('x', 100) END FROM generate_series(1, {rows}) id"
    )
    source.database.execute(f"ANALYZE {name}")
    read_topic(site.broker, source.topic(name), rows)
    return site.table(name, NOTES, topic=source.topic(name), **settings)


def in_postgres(source, table, where="true"):
    rows = source.database.execute(f"SELECT id, n, email, md5(body) FROM {table} WHERE {where} ORDER BY id")
    return [(id, n, pseudonym(email and email.lower()), body) for id, n, email, body in rows]


def in_view(site, table):
    return [tuple(row.values()) for row in site.rows(table, "id, n, email, lower(hex(MD5(body)))")]


def rebuild(site, table, progress=lambda *_: None, **options):
    connections = Connections(site.loaded_config())
    try:
        return rebuild_from_postgres(connections, [table], progress, pace=load.Pace(jobs=1), **options)[0]
    finally:
        connections.cluster.close()


def once(phase, action, after=0):
    """A progress callback that acts the first time that this phase has come so far."""
    done_already = []

    def progress(now, done, total):
        if now.startswith(phase) and done >= after and not done_already:
            done_already.append(True)
            action()

    return progress


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def writing(source, table, rows):
    """Inserts, updates, re-keys and deletes, in transactions that overlap."""
    done = threading.Event()

    def write(parity):
        dice = random.Random(parity)
        with psycopg.connect(source.database.dsn) as postgres:
            while not done.is_set():
                for _ in range(3):
                    id = dice.randrange(rows // 20) * 20 + parity * 10
                    postgres.execute(
                        dice.choice(
                            [
                                f"UPDATE {table} SET n = n + 1 WHERE id = {id}",
                                f"UPDATE {table} SET n = n + 1 WHERE id = {id}",
                                f"UPDATE {table} SET id = -txid_current() * 10000 - id WHERE id = {id}",
                                f"DELETE FROM {table} WHERE id = {id}",
                                f"INSERT INTO {table} VALUES ({id}, 0, NULL, 'new') ON CONFLICT DO NOTHING",
                            ]
                        )
                    )
                    done.wait(0.01)
                postgres.commit()

    threads = [threading.Thread(target=write, args=[parity]) for parity in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


@pytest.mark.long
@pytest.mark.thorough
def test_a_first_load_is_interrupted_resumed_and_joined_while_writes_go_on(
    site, source, small_ranges, monkeypatch
):
    notes(site, source, "busy", 3000)
    with writing(source, "busy", 3000):
        command = "rebuild", "busy", "--from-postgres", "--rows-per-second", "800"
        killed = site.start(*command, program=("-c", STOPS_AFTER_A_RANGE))
        eventually(lambda: "lacks rows until then. Reading Postgres: " in str(site.conditions()), True)
        loaders = psutil.Process(killed.pid).children()
        killed.stop(signal.SIGKILL)
        eventually(lambda: all(map(has_ended, loaders)), True)
        assert loaders and site.value("SELECT uniqExact(id) FROM $db_cdc.busy__1") < 2900
        assert list(site.conditions()) == [("busy", "loading")]
        assert site.sql("SELECT name FROM system.tables WHERE database = '$db'") == []
        # Rows move from blocks that are left to blocks that are done.
        source.database.execute("DELETE FROM busy WHERE id < 500 AND id % 10 > 0")
        source.database.execute("VACUUM busy")
        source.database.execute("UPDATE busy SET id = id + 10000, n = 7 WHERE id > 2800 AND id % 10 > 0")
        monkeypatch.setattr(load, "SNAPSHOT_SECONDS", 0)
        first, seen = site.value("SELECT max(rows) FROM $db_cdc.loads__0"), []
        live = rebuild(site, "busy", lambda phase, done, _: phase == "Reading Postgres" and seen.append(done))
    assert seen[0] > first and live.generation == 1 and len(live.cuts) > 2
    assert site.conditions() == {}
    stored = site.value("SELECT fingerprint FROM $db_cdc.fingerprints__0 WHERE generation = 1")
    assert Fingerprint.parse(stored).source == ("public", "busy")

    worker = site.start()
    eventually(lambda: in_view(site, "busy"), in_postgres(source, "busy"))
    worker.stop()
    site.command("replay", "--from", "earliest", "--yes")
    site.run()
    assert in_view(site, "busy") == in_postgres(source, "busy")
    assert "loaded straight from Postgres" in site.command("rebuild", "busy", code=3).stderr


@pytest.mark.long
@pytest.mark.thorough
def test_old_events_neither_win_nor_halt_and_a_halted_worker_goes_on(site, source, connect):
    table = notes(site, source, "retyped", 50, history=True)
    worker = site.start()
    eventually(lambda: len(in_view(site, "retyped")), 50)
    worker.stop()
    connect.request("PUT", f"/connectors/{source.name}/pause")
    try:  # so these reach Kafka only after the load
        eventually(
            lambda: connect.request("GET", f"/connectors/{source.name}/status")["tasks"][0]["state"], "PAUSED"
        )
        source.database.execute(
            "UPDATE retyped SET n = 1; DELETE FROM retyped WHERE id = 1; TRUNCATE retyped"
        )
        source.database.execute("INSERT INTO retyped SELECT id, 2 FROM generate_series(1, 300) id")
        source.database.execute("ALTER TABLE retyped ALTER n TYPE text USING n || '!'")
        refusal = site.command("rebuild", "retyped", "--from-postgres", "--yes", code=3).stderr
        assert "'n' is text in Postgres, and integer in the config" in refusal
        table["columns"]["n"]["type"] = "text"
        worker = site.start()
        worker.wait_for_log("incompatible-type")
        said = site.command("rebuild", "retyped", "--from-postgres", input="y\n").stderr
    finally:
        connect.request("PUT", f"/connectors/{source.name}/resume")
    assert "the earlier history is lost" in said
    source.database.execute("UPDATE retyped SET n = 'later' WHERE id = 2")
    eventually(lambda: in_view(site, "retyped"), in_postgres(source, "retyped"))
    assert (site.conditions(), site.dead_letters()) == ({}, [])
    history = site.sql("SELECT op, n FROM $db.retyped_history WHERE id = 2 ORDER BY valid_from")
    assert history == [{"op": "r", "n": "2!"}, {"op": "u", "n": "later"}]


@pytest.mark.long
@pytest.mark.thorough
def test_a_load_yields_to_forget_a_migration_and_another_rebuild(site, source, small_ranges, monkeypatch):
    monkeypatch.setattr("pipeline.clickhouse.barrier.READERS_SECONDS", 0)
    notes(site, source, "shared", 600, "PARTITION BY HASH (id)")
    with psycopg.connect(source.database.dsn) as straddling:
        straddling.execute("UPDATE shared SET n = 1 WHERE id = 10")
        rebuild(site, "shared", once("Waiting for the transaction of Postgres process", straddling.commit))
        assert in_view(site, "shared")[9][:2] == (10, 1)

    forgetting = once(
        "Reading Postgres", lambda: site.command("forget", "shared", "id=3", "--yes"), after=300
    )
    rebuild(site, "shared", forgetting)
    assert in_view(site, "shared") == in_postgres(source, "shared", "id <> 3")

    # It would fail if the load kept a lock between two ranges.
    rewrite = "SET lock_timeout = '2s'; ALTER TABLE shared ALTER n TYPE integer USING n + 5"
    monkeypatch.setattr(blocks, "RANGE_SCANS_SINCE", 10**9)  # as on Postgres 13
    monkeypatch.setattr(loader, "MOST_BYTES", 100_000)
    rebuild(site, "shared", once("Reading Postgres", lambda: source.database.execute(rewrite), after=300))
    assert in_view(site, "shared") == in_postgres(source, "shared", "id <> 3")

    def from_the_topic():
        other = Rebuild(Connections(site.loaded_config()), "shared", snapshot=False, force=True)
        other.run(other.plan()[0], lambda *_: None)

    with pytest.raises(Superseded):
        rebuild(site, "shared", once("Reading Postgres", from_the_topic))


def test_a_load_begins_again_if_forget_drops_its_table_between_two_statements(site, source, monkeypatch):
    notes(site, source, "dropped", 3)
    server, column_types = Connections(site.loaded_config()).server, tables.column_types

    def forget_first(*arguments, **options):
        if tables.identity(server, Layout("dropped", "", generation=1)):
            restart_rebuilds(server, ["dropped"])
        return column_types(*arguments, **options)

    monkeypatch.setattr(tables, "column_types", forget_first)
    assert rebuild(site, "dropped").generation > 1
    assert in_view(site, "dropped") == in_postgres(source, "dropped")


@pytest.mark.long
def test_a_large_table_has_small_parts_from_its_first_rows_on(site, source, small_ranges):
    site.config["clickhouse"]["settle_rows"] = 1000
    notes(site, source, "capped", 2000)
    own = "FROM system.tables WHERE database = '$db_cdc' AND name = 'capped__1'"
    seen = []
    rebuild(site, "capped", once("Reading", lambda: seen.append(site.value(f"SELECT engine_full {own}"))))
    assert f"max_bytes_to_merge_at_max_space_in_pool = {64 * 2**20}" in seen[0]
    assert in_view(site, "capped") == in_postgres(source, "capped")


@pytest.mark.long
def test_unusable_rows_are_dead_letters_and_a_table_needs_no_topic(site, source):
    source.database.execute(
        "CREATE TABLE visits (id int PRIMARY KEY, ip text, at timestamptz);"
        "INSERT INTO visits SELECT id, CASE id WHEN 7 THEN 'private' ELSE '10.1.2.3' END FROM generate_series(1, 9) id"
    )
    columns = {"id": {"rule": "keep"}, "ip": {"rule": "ip"}}
    table = site.table("visits", columns, topic=f"{site.name}.public.visits", unlisted="keep")
    assert "1 dead letter" in site.command("rebuild", "visits", "--from-postgres").stdout
    assert site.rows("visits") == [
        {"id": id, "ip": "10.1.2.0/24", "at": None} for id in range(1, 10) if id != 7
    ]
    [letter] = site.json("dlq", "list")
    assert list(letter.values()) == ["visits", "postgres:visits", 0, 7, "ip", "rule_failed"]

    table["columns"]["ip"] = {"rule": "phone"}
    refusal = site.command("rebuild", "visits", "--from-postgres", code=3).stderr
    assert "8 more rows are unusable than before" in refusal and "rule_failed in 'ip'" in refusal
    assert len(site.rows("visits")) == 8
    assert "private" not in site.output

    table["columns"]["ip"] = {"rule": "ip"}
    site.sql(
        f"DROP TABLE $db_cdc.{catalog.load(Server(site.loaded_config().clickhouse), 'visits').live.physical} SYNC"
    )
    site.run()
    assert "--from-postgres" in site.conditions()["visits", "incomplete"]
    site.command("rebuild", "visits", "--from-postgres")
    assert (len(site.rows("visits")), site.conditions()) == (8, {})


@pytest.mark.long
@pytest.mark.thorough
def test_every_type_is_loaded_as_the_stream_gives_it_also_as_a_pseudonym(site, source):
    type_cases.create(source.database, "typed")
    type_cases.insert(source.database, "typed", STREAM)
    pairs = "SELECT hstore(array_agg('é😀' || n * 7), array_agg('\"' || n)) FROM generate_series(1, id % 100 * 3) n"
    source.database.execute(
        "ALTER TABLE typed ADD place point, REPLICA IDENTITY FULL;"
        f"UPDATE typed SET place = point(id / 3.0, 1e30), hstore_ = coalesce(hstore_, ({pairs}))"
    )
    types = {name: kind for name, kind in type_cases.columns().items() if kind not in NEVER_SENT} | {
        "place": "point"
    }
    hashable = {
        name: kind
        for name, kind in types.items()
        if not kind.startswith(("real", "double", "interval", "time ", "time("))
    }
    read_topic(site.broker, source.topic("typed"), 2 * type_cases.ROWS)
    lost = losses(MODES[0])
    for rule, chosen in (("keep", types), ("hash", hashable)):
        columns = kept(id="integer") | {
            name: {"type": _declared(kind), "rule": rule} for name, kind in chosen.items()
        }
        site.config["tables"] = {}
        site.config["kafka"]["group"] += rule
        site.table(rule, columns, topic=source.topic("typed"))
        site.run()
        streamed = site.rows(rule, "*")
        site.config["tables"] = {f"{rule}_loaded": site.config["tables"][rule]}
        rebuild(site, f"{rule}_loaded")
        loaded = site.rows(f"{rule}_loaded", "*")

        assert len(loaded) == type_cases.ROWS
        differing = {
            (one["id"], name): (one[name], other[name])
            for one, other in zip(streamed, loaded, strict=True)
            for name in columns
            if one[name] != other[name] and (one["id"], name) not in lost
        }
        assert differing == {}
        described = "SELECT name, type FROM system.columns WHERE database = '$db' AND table = '{}'"
        assert site.sql(described.format(rule)) == site.sql(described.format(f"{rule}_loaded"))
    assert site.dead_letters() == []


@pytest.mark.long
@pytest.mark.thorough
def test_a_load_begins_again_after_a_gap_in_the_stream_or_an_erasure_of_a_parent(site, source, caplog):
    source.database.execute(
        "CREATE TABLE people (id int PRIMARY KEY); INSERT INTO people VALUES (1), (2);"
        "CREATE TABLE pets (id int PRIMARY KEY, owner int); INSERT INTO pets VALUES (10, 1), (20, 2)"
    )
    site.table("people", kept(id="integer"), topic=f"{site.name}.public.people")
    ties = [{"table": "people", "columns": ["owner"]}]
    site.table("pets", kept(id="integer", owner="integer"), topic=f"{site.name}.public.pets", ties=ties)
    config = site.loaded_config()

    def mark_a_gap():
        with psycopg.connect(source.database.dsn) as postgres:
            baseline = Baseline.of(read_fingerprints(postgres, config, ["people"])["people"], "gap")
        fingerprints.save(Connections(config).server, "people", 0, baseline.text)

    assert rebuild(site, "people", once("Reading Postgres", mark_a_gap)).generation == 2
    assert "has lost changes that came after the load began" in caplog.text
    rebuild(site, "pets", once("Reading Postgres", lambda: site.command("forget", "people", "id=1", "--yes")))
    assert site.rows("pets", "*") == [{"id": 20, "owner": 2}]
    assert site.conditions() == {}


def test_an_empty_table_with_no_topic_is_rebuilt_by_debeziums_snapshot(site, source, connect, monkeypatch):
    monkeypatch.setattr("pipeline.clickhouse.barrier.READERS_SECONDS", 0)
    site.config["connect"] = {"url": connect.url, "name": source.name}
    table = site.table("empty", kept(id="integer"), topic=source.topic("earlier"), history=True)
    connections = Connections(site.loaded_config())
    migrate(connections.server)
    open_target(connections.server, connections.config, "empty")
    site.create_topic(table["topic"])
    assert "any earlier history is lost" in site.command("rebuild", "empty", "--force", "--dry-run").stdout

    table["topic"] = source.topic("renamed")
    assert "add --from-postgres or --snapshot" in site.command("rebuild", "empty", code=2).stderr
    again = Rebuild(Connections(site.loaded_config()), "empty", snapshot=True, force=False)
    assert again.run(again.plan()[0], lambda *_: None)[0].stream == source.topic("renamed")


class Killed(BaseException):
    pass


@pytest.mark.long
@pytest.mark.thorough
def test_all_tables_are_loaded_and_a_resumed_load_begins_again_only_if_the_slot_is_in_doubt(
    site, postgres, monkeypatch
):
    """No connector reads this slot, so the test can do to it what an operator might."""
    monkeypatch.setattr("pipeline.clickhouse.barrier.READERS_SECONDS", 0)
    database = postgres.create_database(brew=False)
    database.execute(
        "CREATE TABLE people (id int PRIMARY KEY); INSERT INTO people SELECT generate_series(1, 5);"
        "CREATE TABLE pets (id int PRIMARY KEY, owner int); INSERT INTO pets SELECT id, id FROM people;"
        "CREATE PUBLICATION dbz_publication FOR ALL TABLES"
    )
    slot, hashed = site.name, {"type": "integer", "rule": "hash"}
    create, drop = (
        f"pg_create_logical_replication_slot('{slot}', 'pgoutput')",
        f"pg_drop_replication_slot('{slot}')",
    )
    site.config |= {"postgres": {"dsn": database.dsn}, "connect": {"slot": slot}}
    ties = [{"table": "people", "columns": ["owner"]}]
    site.table("pets", kept(id="integer") | {"owner": hashed}, topic=f"{slot}.public.pets", ties=ties)
    site.table("people", {"id": hashed}, topic=f"{slot}.public.people")

    def rebuild_all(killed=False):
        def progress(table, phase, *_):
            if killed and phase == "Swapping":
                raise Killed

        connections = Connections(site.loaded_config())
        with closing(connections.cluster), suppress(Killed):
            every = EveryTable(connections, load.Pace(jobs=1), snapshot=False, force=False)
            return {layout.generation for layout in every.run(every.plan(), progress)}

    def owned():
        return site.value(
            "SELECT arraySort(groupArray(id)) FROM $db.pets WHERE owner IN (SELECT id FROM $db.people)"
        )

    database.execute(f"SELECT {create}")
    try:
        rebuild_all(killed=True)
        assert (rebuild_all(), owned()) == ({1}, [1, 2, 3, 4, 5])
        # No connector reads the slot, so it exits 1 if another database has written WAL meanwhile.
        assert "pets: 1 row" in site.command("forget", "people", "id=1", "--yes", code=None).stdout
        site.config["privacy"]["secret"] = NEW_SECRET

        rebuild_all(killed=True)
        for statement in (f"SELECT {drop}", "DELETE FROM pets WHERE id < 4", f"SELECT {create}"):
            database.execute(statement)
        assert (rebuild_all(), owned()) == ({3}, [4, 5])
        assert {row["id"] for row in site.rows("people", "id")} == {
            pseudonym(id, NEW_SECRET) for id in "2345"
        }

        with psycopg.connect(database.dsn, autocommit=True) as watching:
            watch = SlotWatch(Server(site.loaded_config().clickhouse), watching, slot)
            began = watch.look()
            for seen_meanwhile in (True, False):
                database.execute("UPDATE pets SET owner = owner")
                [(lsn,)] = database.execute("SELECT pg_current_wal_flush_lsn()::text")
                if seen_meanwhile:  # as while Debezium is restarted
                    watch.look()
                database.execute(f"SELECT pg_replication_slot_advance('{slot}', '{lsn}')")
                assert watch.has_all_since(began) == seen_meanwhile
    finally:
        database.execute(f"SELECT {drop}")
