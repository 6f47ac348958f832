"""What befalls the worker, Postgres and ClickHouse. tests/chaos mixes the faults that lose nothing."""

import re
import shutil
import time

import pytest

from stack.postgres import Postgres, Standby
from tests.direct.copying import copying
from tests.support.freezing import frozen
from tests.support.site import eventually

TABLES = """
    CREATE TABLE stock (id int PRIMARY KEY, n int); INSERT INTO stock SELECT n, n FROM generate_series(1, 50) n;
    CREATE TABLE quiet (id int PRIMARY KEY, n int); INSERT INTO quiet VALUES (1, 1);
"""
OUTBOX = """
    CREATE TABLE outbox (
        id uuid PRIMARY KEY, aggregate_type text NOT NULL, aggregate_id text NOT NULL, type text NOT NULL,
        payload jsonb, created_at timestamptz NOT NULL
    );
"""
EVENT = "INSERT INTO outbox VALUES (gen_random_uuid(), 'stock', '1', 'Counted', NULL, now())"
WRITE = "UPDATE stock SET n = n + 1 WHERE id = {n} % 50"
READS = "This worker reads the slot"
TAKEOVER_SECONDS = 45  # by its own wal_sender_timeout, Postgres would free the slot after 60

pytestmark = pytest.mark.long


def passes_the_present(copy, seconds=20):
    [(now,)] = copy.sql("SELECT pg_current_wal_flush_lsn()")
    eventually(lambda: copy.slot(f"confirmed_flush_lsn >= '{now}'"), True, seconds)


def test_a_standby_takes_over_and_postgres_can_restart_with_nothing_lost(copy, postgres):
    copy.set_up(TABLES, watches=False)
    first, second = copy.stage.worker, copy.start_worker()
    second.wait_for_log("stands by")
    with copy.written_to(WRITE):
        with frozen(first.pid):
            mark = copy.stage.mark()
            eventually(lambda: copy.site.value("SELECT max(id) FROM $db.story_marks"), mark, TAKEOVER_SECONDS)
        first.wait_for_log("stands by")
        second.child.kill()
        copy.stage.worker = first  # the stage stops it, and can then drop its slot
        eventually(lambda: first.log.count(READS), 2, TAKEOVER_SECONDS)
        copy.stage.settle()
        postgres.restart()  # which ends in a crash if the shutdown hangs
        copy.stage.settle()
    copy.ends_right("stock", "quiet")
    assert "immediate shutdown" not in postgres.log.read_text().rpartition("fast shutdown")[2]
    assert copy.site.conditions() == {}


@pytest.mark.thorough
def test_an_idle_database_and_a_halted_table_hold_no_wal_and_a_cured_one_comes_right(copy, postgres):
    copy.set_up(TABLES)
    other = postgres.create_database(brew=False)
    other.execute("CREATE TABLE noise AS SELECT generate_series(1, 100000)")
    [(after,)] = copy.sql("SELECT pg_current_wal_flush_lsn()")
    passes_the_present(copy)
    eventually(lambda: other.execute("CHECKPOINT") or copy.slot(f"restart_lsn >= '{after}'"), True, 45)

    copy.sql("ALTER TABLE stock ALTER n TYPE text; UPDATE stock SET n = 'many' WHERE id = 1")
    eventually(lambda: bool(copy.freshness("stock")["halt"]), True, 20)
    copy.sql("DELETE FROM stock WHERE id < 5; UPDATE stock SET n = '0'")
    passes_the_present(copy, 30)
    copy.sql("ALTER TABLE stock ALTER n TYPE int USING n::int")
    copy.ends_right("stock", "quiet")


@pytest.mark.thorough
def test_a_long_load_holds_no_wal_and_keeps_large_values_that_change_meanwhile(copy):
    copy.set_up(
        """
        CREATE TABLE docs (id int PRIMARY KEY, n int, body text); ALTER TABLE docs ALTER body SET STORAGE EXTERNAL;
        INSERT INTO docs SELECT n, 0, repeat(n::text, CASE WHEN n % 100 = 0 THEN 3000 ELSE 1 END)
        FROM generate_series(1, 20000) n
        """,
        watches=False,
    )
    writes = """
        UPDATE docs SET n = {n} WHERE id = 100 * ({n} * 7 % 200);
        UPDATE docs SET id = -id WHERE id = 100 * ({n} * 13 % 400);
        DELETE FROM docs WHERE id = 19999 - 100 * {n}
    """
    with copy.written_to(writes, 0.1):
        load = copy.site.start("rebuild", "docs", "--rows-per-second", "1000")
        loading = (
            "SELECT count(*) FROM pg_replication_slots WHERE temporary AND database = current_database()"
        )
        eventually(lambda: copy.sql(loading), [(1,)])
        time.sleep(3)
        passes_the_present(copy)
        assert load.child.poll() is None, load.log
        assert load.wait(120) == 0, load.log
    copy.ends_right("docs", seconds=20)


@pytest.mark.thorough
def test_a_restored_clickhouse_and_a_lost_slot_are_made_up_for(copy, tmp_path):
    copy.set_up(TABLES + OUTBOX + "CREATE TABLE recorded (id int PRIMARY KEY)", recorded={"history": True})
    eventually(lambda: [copy.freshness(name)["trusted"] for name in ("outbox", "recorded")], [True, True])
    server = copy.site.clickhouse
    data, backup = server.directory / "data", tmp_path / "backup"
    server.kill()
    shutil.copytree(data, backup, symlinks=True)
    server.start()
    copy.sql(f"DELETE FROM stock WHERE id < 5; UPDATE quiet SET n = 2; {EVENT}")
    passes_the_present(copy, 60)
    server.kill()
    shutil.rmtree(data)
    shutil.move(backup, data)
    server.start()
    copy.ends_right("stock", "quiet")
    assert {(name, "history-unsure") for name in ("outbox", "recorded")} <= copy.site.conditions().keys()

    with frozen(copy.stage.worker.pid):
        copy.slot("pg_terminate_backend(active_pid)")
        eventually(lambda: copy.slot("active"), False)
        copy.slot("pg_drop_replication_slot(slot_name)")
    copy.sql("DELETE FROM stock WHERE id < 10")
    eventually(lambda: copy.freshness("stock")["trusted"], False)
    copy.stage.worker.wait_for_log("Run `brew-cdc sync`")
    copy.site.command("sync", "--yes")
    copy.ends_right("stock", "quiet")
    for name in ("outbox", "recorded"):
        cure = re.search(r"`brew-cdc (.*?)`", copy.site.conditions()[name, "history-unsure"])[1]
        copy.site.command(*cure.split(), input="y\n")
    eventually(lambda: [copy.freshness(name)["trusted"] for name in ("outbox", "recorded")], [True, True])


@pytest.mark.thorough
def test_after_a_failover_to_a_standby_that_was_behind_the_copy_follows_it(tmp_path, clickhouse):
    with Postgres() as primary, Standby(primary) as standby, copying(tmp_path, clickhouse, primary) as copy:
        copy.set_up(TABLES)
        caught_up = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
        [(now,)] = copy.sql("SELECT pg_current_wal_flush_lsn()")
        eventually(lambda: standby.maintenance.execute(caught_up, now), [(True,)])
        standby.stop()
        copy.sql("SELECT pg_logical_emit_message(false, 'x', repeat('x', 50000000))")
        copy.sql("UPDATE stock SET n = -1; DELETE FROM stock WHERE id = 1; INSERT INTO stock VALUES (99, 0)")
        copy.stage.wait_until_equal("stock")
        standby.take_over()
        copy.sql("UPDATE stock SET n = -2 WHERE id < 5")
        eventually(lambda: copy.freshness("stock")["trusted"], False)
        copy.site.command("sync", "--yes")
        copy.sql("UPDATE stock SET n = -3 WHERE id > 2")
        copy.ends_right("stock", "quiet")
