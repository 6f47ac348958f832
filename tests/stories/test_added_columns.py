"""A new column is backfilled as Postgres does it, with no load."""

import json

import pytest
import tomlkit

from tests.direct.copying import Copy
from tests.support.site import eventually
from tests.support.stories import staged_on

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

TABLES = "plain", "kept"
ADDED = """
    ADD priority int NOT NULL DEFAULT 3, ADD rate numeric(5, 2) DEFAULT 1.5, ADD seen_at timestamptz DEFAULT now(),
    ADD sizes int[] DEFAULT '{1,NULL}', ADD is_open boolean DEFAULT true, ADD status text DEFAULT 'it''s', ADD rank int
"""


@pytest.fixture(scope="module", params=["direct", pytest.param("kafka", marks=pytest.mark.thorough)])
def copy(request, tmp_path_factory, postgres):
    with staged_on(request.param, request, tmp_path_factory.mktemp("added")) as stage:
        made = Copy(stage)
        filled = (
            "CREATE TABLE {0} (id int PRIMARY KEY, n int); INSERT INTO {0} SELECT generate_series(1, 500), 1"
        )
        made.draft(";".join(map(filled.format, TABLES)), kept={"history": True, "synced_at": True})
        stage.share_config(tomlkit.dumps(stage.site.config))  # the worker must see what `sync` writes
        stage.site.command("sync", "--yes")
        made.start_worker()
        yield made


def on_both(copy, statements):
    copy.sql(";".join(statements.replace("TABLE_", table) for table in TABLES))
    copy.stage.settle()


def generations(copy):
    return copy.site.sql("SELECT table, max(generation) FROM $db_cdc.catalog GROUP BY table ORDER BY table")


def replay(copy):
    if not copy.stage.direct:
        copy.stage.worker.stop()
        copy.site.command("replay", "--from", "earliest", "--yes")
        copy.start_worker()
    copy.stage.settle()


def rows_to_read(copy):
    plan = json.loads(copy.site.command("sync", "--accept", "--dry-run", "--json", code=1).stdout)
    return [plan["tables"][table]["rows_to_read"] for table in TABLES]


def test_only_rows_that_changed_since_the_last_look_are_read(copy):
    on_both(copy, "UPDATE TABLE_ SET n = 0 WHERE id <= 100")
    copy.site.command("sync", "--dry-run")
    before = generations(copy)
    on_both(copy, "UPDATE TABLE_ SET n = -1 WHERE id = 1; DELETE FROM TABLE_ WHERE id = 9")
    # The worker stores these while the columns have no rule.
    on_both(
        copy,
        f"ALTER TABLE TABLE_ {ADDED}; UPDATE TABLE_ SET priority = 7, rate = NULL, rank = 1 WHERE id = 2",
    )
    on_both(copy, "ALTER TABLE TABLE_ ALTER priority SET DEFAULT 4; INSERT INTO TABLE_ VALUES (501)")
    eventually(lambda: rows_to_read(copy), [3, 3])  # these tables may be behind the mark

    copy.site.command("sync", "--accept", input="y\n")
    copy.ends_right(*TABLES)
    assert generations(copy) == before
    shown = "SELECT id, priority, rate, sizes, status, rank FROM $db.kept{} ORDER BY id"
    assert copy.site.sql(shown.format("_as_of(at = now64() + 5)")) == copy.site.sql(shown.format(""))


def test_a_change_from_before_the_column_keeps_its_default_in_a_replay(copy):
    before = generations(copy)
    copy.site.command("sync", "--dry-run")
    copy.sql("UPDATE plain SET n = 5 WHERE id = 5; ALTER TABLE plain ADD quantity int DEFAULT 8")
    said = copy.site.command("sync", "--accept", "--yes").stdout
    assert "plain: added its new columns." in said
    replay(copy)
    copy.ends_right(*TABLES)
    assert generations(copy) == before


def test_a_change_on_its_way_may_have_the_column_under_another_name(copy):
    copy.site.command("sync", "--dry-run")
    copy.stage.worker.stop()
    copy.sql("ALTER TABLE plain ADD width int DEFAULT 2; UPDATE kept SET n = 9 WHERE id = 7")
    assert "plain: added its new columns" in copy.site.command("sync", "--accept", "--yes").stdout
    copy.sql("ALTER TABLE plain ADD draft int DEFAULT 3; UPDATE plain SET draft = 7 WHERE id = 2")
    copy.sql("ALTER TABLE plain RENAME draft TO depth")
    copy.site.command("sync", "--accept", "--yes")
    copy.start_worker()
    copy.ends_right(*TABLES)


def test_a_default_that_differs_between_rows_is_read_from_postgres(copy):
    on_both(copy, "ALTER TABLE TABLE_ ADD position int DEFAULT (random() * 100)::int")
    # The table with no history is repaired too, or loaded if its comparison has to wait for the worker.
    assert "kept: repaired 500 rows" in copy.site.command("sync", "--accept", "--yes").stdout
    copy.ends_right(*TABLES)


def test_a_default_that_no_row_has_any_more_does_not_stay(copy):
    copy.site.command("sync", "--dry-run")
    copy.sql("ALTER TABLE plain ADD retries int DEFAULT 3; UPDATE plain SET retries = NULL, n = 7")
    eventually(lambda: copy.site.rows("plain", "DISTINCT n", "n"), [{"n": 7}])
    copy.stage.worker.stop()
    copy.sql("UPDATE kept SET n = 6 WHERE id = 6")  # so that the comparison waits for a worker, and gives up
    copy.sql("UPDATE plain SET n = 6 WHERE id = 6")
    copy.site.command("sync", "--accept", "--yes")
    assert copy.site.value("SELECT count(retries) FROM $db.plain") == 0
    copy.start_worker()
    copy.ends_right(*TABLES)


def test_a_change_that_was_missed_while_the_column_had_no_rule_is_not_given_the_default(copy):
    copy.site.command("sync", "--dry-run")
    copy.sql("ALTER TABLE plain ADD weight int DEFAULT 3")
    [(publication,)] = copy.sql("SELECT pubname FROM pg_publication")
    copy.sql(f"ALTER PUBLICATION {publication} DROP TABLE plain")
    copy.sql("UPDATE plain SET weight = 7 WHERE id = 2")
    assert "plain: it is equal" in copy.site.command("sync", "--yes", code=None).stdout
    copy.site.command("sync", "--accept", "--yes")
    copy.ends_right(*TABLES)


@pytest.mark.parametrize("looks", [pytest.param(0, marks=pytest.mark.thorough), 1])
def test_a_migration_that_is_undone_and_run_again_leaves_no_value_of_the_first_column(copy, looks):
    name, config = f"level_{looks}", tomlkit.parse(copy.file.read_text())
    config["tables"]["plain"]["columns"][name] = {"type": "integer", "rule": "keep"}
    copy.file.write_text(tomlkit.dumps(config))
    copy.stage.worker.stop()
    copy.start_worker()
    steps = [f"ALTER TABLE plain ADD {name} int; UPDATE plain SET {name} = 9 WHERE id = 1"]
    steps.append(f"ALTER TABLE plain DROP {name}")
    for number, step in enumerate(steps):
        copy.sql(step)
        eventually(lambda: copy.site.value(f"SELECT sum({name}) FROM $db.plain"), 9)
        if number == looks:
            copy.site.command("status", code=None)
    copy.sql(f"ALTER TABLE plain ADD {name} int")
    copy.site.command("sync", "--accept", "--yes")
    copy.ends_right(*TABLES)


def test_a_default_moves_the_stamps_of_the_rows_and_ends_with_its_column(copy):
    copy.site.command("sync", "--dry-run")
    before = copy.site.value("SELECT max(_synced_at) FROM $db.kept")
    copy.sql("ALTER TABLE kept ADD stage int DEFAULT 3")
    assert "kept: added its new columns" in copy.site.command("sync", "--accept", "--yes").stdout
    assert copy.site.value("SELECT min(_synced_at) FROM $db.kept") > before

    copy.sql("UPDATE kept SET stage = 8 WHERE id = 500")
    copy.sql(
        "ALTER TABLE kept DROP stage; UPDATE kept SET n = 2 WHERE id = 500; INSERT INTO kept VALUES (502)"
    )
    copy.stage.settle()
    copy.site.command("sync", "--yes")
    stages = (
        "SELECT groupArray([stage]) FROM (SELECT * FROM $db.kept_history WHERE id = {} ORDER BY valid_from)"
    )
    eventually(lambda: copy.site.value(stages.format(500))[-3:], [[3], [8], [None]])
    assert copy.site.value(stages.format(502)) == [[None]]
    history = copy.site.sql(every := "SELECT id, n, stage FROM $db.kept_history ORDER BY ALL")
    replay(copy)
    eventually(lambda: copy.site.command("status", "--check", code=None).returncode, 0)
    assert copy.site.sql(every) == history


@pytest.mark.thorough
def test_a_replay_gives_no_row_a_forgotten_persons_address_as_its_default(copy):
    copy.sql(
        "CREATE TABLE users (id int PRIMARY KEY, email text); INSERT INTO users VALUES (1, 'ada@example.com')"
    )
    copy.site.command("sync", "--accept", "--yes")
    on_both(copy, "UPDATE TABLE_ SET n = 8 WHERE id = 8")
    copy.site.command("sync", "--dry-run")
    copy.sql("ALTER TABLE plain ADD reviewer_email text DEFAULT 'ada@example.com'")
    assert "plain: added its new columns" in copy.site.command("sync", "--accept", "--yes").stdout
    copy.site.command("forget", "users", "id=1", "--yes")
    replay(copy)
    eventually(lambda: copy.site.command("status", "--check", code=None).returncode, 0)
    assert copy.site.value("SELECT count(reviewer_email) FROM $db.plain") == 0
