"""The main job on Postgres, Debezium, Kafka and ClickHouse, with the shipped config's tables."""

import signal

import pytest

from pipeline.demo.sample.workload import count_changes, person
from tests.chaos import brew
from tests.support.site import eventually
from tests.support.stack import read_topic


@pytest.mark.timeout(600)
@pytest.mark.long
@pytest.mark.thorough
def test_the_views_equal_postgres_after_a_load_a_kill_a_reset_and_a_crash_of_debezium(
    site, kafka, connect, brew_database
):
    def wait_until_equal():
        eventually(lambda: brew.differences(site, brew_database), brew.NONE, 120)

    def outbox_rows():
        return brew_database.execute("SELECT count(*) FROM outbox")[0][0]

    for id in range(1, 51):
        brew_database.execute("INSERT INTO customers VALUES (%s, %s, %s, 'early', now())", id, *person(id))
    with brew.connected(site, connect, brew_database) as (cdc, outbox):
        first = site.start("run", "--log-level", "debug")
        site.command("load", "--rows", 1000)
        wait_until_equal()
        assert (len(site.rows()), len(site.rows("outbox", "id"))) == (50 + 750, 1750)

        load = site.start("load", "--rows", "400", "--rate", "200")
        eventually(lambda: len(site.rows("outbox", "id")) > 1750, True)
        first.stop(signal.SIGKILL)
        assert load.wait() == 0
        assert brew.differences(site, brew_database).lost
        second = site.start("run", "--log-level", "debug")
        wait_until_equal()
        assert second.stop() == 0

        for table, topic in [("customers", cdc.topic()), ("outbox", outbox.outbox_topic("customer"))]:
            site.sql(f"TRUNCATE TABLE $db_cdc.{table}")
            assert site.rows(table, "id") == []
            kafka.reset_offsets(site.name, topic)
        third = site.start("run", "--log-level", "debug")
        wait_until_equal()

        # Debezium stores no offset from now on, so after the kill it sends all of this load again.
        usual, connect.commit_ms = connect.commit_ms, 3_600_000
        try:
            connect.restart()
            site.command("load", "--rows", 100)
            wait_until_equal()
            connect.kill()
        finally:
            connect.commit_ms = usual
            connect.start()
        read_topic(kafka, outbox.outbox_topic("customer"), outbox_rows() + count_changes(100) - 1)
        site.command("load", "--rows", 20)
        wait_until_equal()
        assert site.conditions().keys() == {("customers", "connector-restarted")}
        site.command("verify", "customers", "--repair")
        assert third.stop() == 0

    assert (site.dead_letters(), site.conditions()) == ([], {})
    site.sql("SYSTEM FLUSH LOGS")
    tables = site.sql("SELECT database, name FROM system.tables WHERE database IN ('$db', '$db_cdc')")
    kept = [
        site.sql(f"SELECT * FROM {table['database']}.{table['name']}")
        for table in tables
        if not table["name"].endswith("_as_of")
    ]
    kept.append(site.sql("SELECT query, exception FROM system.query_log WHERE query LIKE '%$db%'"))
    everything = f"{kept}{first.log}{second.log}{third.log}".lower()
    assert "@example." not in everything
    assert not [name for id in range(1, 1600) if (name := person(id)[1].lower()) in everything]
