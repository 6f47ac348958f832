"""What no comparison can mend ends trust until a person accepts it, by the command that the notice names."""

import re
import shlex

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from pipeline.clickhouse import catalog, conditions, freshness, tables
from pipeline.clickhouse.condition_kinds import HISTORY_UNSURE, INCOMPLETE, LOSSY_SOURCE, SNAPSHOT_REPEATED
from pipeline.commands import verify
from pipeline.tools.check import source_faults
from pipeline.tools.sync import baselines, drift
from tests.source.test_connector_faults import OUTBOX
from tests.support.events import customer, event


def named_command(text):
    return shlex.split(re.search(r"`brew-cdc (verify [^`]*--accept-history)`", text)[1])


def test_an_outbox_that_may_have_missed_events_waits_for_a_person(source):
    source.sql(OUTBOX)
    source.init()
    source.connect()
    source.store()
    server, seen = source.server, source.inspect().survey
    identity = tables.reconcile(server, seen.live("outbox"))

    def run(command, *arguments):
        done = CliRunner().invoke(
            verify.command, [*arguments, "--config", source.path], catch_exceptions=False
        )
        assert (command, done.exit_code) == ("verify", 0), done.output
        return done.output

    def verdict():
        source.drift()
        return freshness.read(server)["outbox"]

    def accept(cause):
        run("verify", "outbox", "--repair", "--yes")
        found = verdict()
        assert not found.trusted and cause in found.notice
        run(*named_command(found.notice))
        assert verdict().trusted

    lose_the_slot(source)
    assert verdict().notice == "", "it had not begun"
    server.insert("processed_offsets", [{"table": "outbox", "table_id": identity, "topic": "t", "events": 1}])
    assert verdict().trusted

    lose_the_slot(source)
    accept("slot is lost")
    source.sql("DROP PUBLICATION dbz_publication; CREATE PUBLICATION dbz_publication FOR TABLE outbox")
    accept("publication has changed")
    fail_over(source)
    accept("failed over")
    make_a_new_connector(source)
    accept("were not captured")
    mend_a_lossy_connector(source)
    accept("It skips deletes")

    conditions.add(server, [INCOMPLETE.of("outbox", "Offsets had expired.")])
    run(*named_command(run("verify", "outbox")))
    assert verdict().trusted


def lose_the_slot(source):
    source.drop_slot()
    source.drift()
    source.make_slot()


def leave_the_publication(source):
    source.sql("ALTER PUBLICATION dbz_publication DROP TABLE recorded, plain")
    source.sql("ALTER PUBLICATION dbz_publication ADD TABLE recorded, plain")


def publish_no_deletes(source):
    source.sql("ALTER PUBLICATION dbz_publication SET (publish = 'insert, update')")


def publish_some_rows(source):
    """The baseline is of the filtered publication, so that the filter alone is at fault."""
    source.sql("ALTER PUBLICATION dbz_publication SET TABLE recorded WHERE (id > 5), plain")
    seen = source.inspect().survey
    now = {seen.place(name): baselines.Baseline.of(each) for name, each in seen.fingerprints.items()}
    baselines.save(source.server, seen.config, now)


def fail_over(source):
    seen = source.inspect().survey
    earlier = {seen.place(name): replace(each, timeline="0") for name, each in seen.baselines.items()}
    baselines.save(source.server, seen.config, earlier)


def make_a_new_connector(source):
    drift.before_new_connector(source.server, source.inspect(), source.config.tables, snapshot=False)


def mend_a_lossy_connector(source):
    conditions.add(
        source.server, [LOSSY_SOURCE.of(name, "It skips deletes.") for name in source.config.tables]
    )
    connect = source.config.connect.model_copy(
        update={"url": source.server.settings.url}
    )  # it is never asked
    source_faults.record(source.config.model_copy(update={"connect": connect}), source.server, [])


def move_during_a_look(source):
    found = source.inspect()
    catalog.add(
        source.server, replace(found.survey.live("recorded"), stream="postgres:public.recorded", moves=1)
    )
    drift.mark_gap(source.server, found, ["recorded"], "its place in the publication has changed")


def add_a_column(source):
    source.sql("ALTER TABLE recorded ADD n int DEFAULT 3")


@pytest.mark.parametrize(
    ("happening", "doubted"),
    [
        (lose_the_slot, ["recorded"]),
        (leave_the_publication, ["recorded"]),
        (publish_no_deletes, ["recorded"]),
        (publish_some_rows, ["recorded"]),
        (fail_over, ["recorded"]),
        (make_a_new_connector, ["recorded"]),
        (mend_a_lossy_connector, ["recorded"]),
        (move_during_a_look, []),
        (add_a_column, []),
    ],
)
def test_a_history_that_may_have_missed_changes_waits_for_a_person(source, happening, doubted):
    source.sql("CREATE TABLE recorded (id int PRIMARY KEY); CREATE TABLE plain (id int PRIMARY KEY)")
    source.init()
    source.edit("[tables.recorded]\n", "[tables.recorded]\nhistory = true\n")
    source.connect()
    source.store()
    server, seen = source.server, source.inspect().survey
    for name in seen.config.tables:
        row = {
            "table": name,
            "table_id": tables.reconcile(server, seen.live(name)),
            "topic": "t",
            "events": 1,
        }
        server.insert("processed_offsets", [row])
    source.drift()
    assert [each.trusted for each in freshness.read(server).values()] == [True, True]

    happening(source)
    source.drift()
    assert [each.table for each in conditions.open_conditions(server, kind=HISTORY_UNSURE)] == doubted


def test_a_history_is_doubted_for_offsets_that_are_passed_over_once_it_has_begun(site):
    site.table(history=True)
    site.produce([event("c", customer(id)) for id in range(4)])
    site.expire({0: 2})
    site.run()
    assert site.conditions().keys() == {("customers", INCOMPLETE.name)}

    site.produce([event("c", customer(id)) for id in range(4, 9)])
    site.commit(7)
    site.run()
    assert "were passed over" in site.conditions()["customers", HISTORY_UNSURE.name]


def test_a_copy_with_no_postgres_can_accept_a_repeated_snapshot(site):
    site.table()
    site.produce([event("c", customer(1), lsn=10), event("r", customer(1), lsn=20)])
    site.run()
    command = named_command(site.conditions()["customers", SNAPSHOT_REPEATED.name])
    site.command(*command, "--dry-run")
    assert not site.value("SELECT trusted FROM $db.freshness")
    site.command(*command)
    assert site.value("SELECT trusted FROM $db.freshness")
