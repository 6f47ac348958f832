"""The example project in deploy/dbt, run by dbt-clickhouse."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from stack import fetch
from stack.server import run_tool
from tests.support.events import customer, event, pseudonym, raw

PROJECT = Path(__file__).parents[2] / "deploy" / "dbt"
PACKAGES = ("dbt-core==1.10.23", "dbt-clickhouse==1.10.3")


def install(into):
    run_tool([sys.executable, "-m", "venv", into], "Making an environment for dbt")
    run_tool([into / "bin" / "pip", "install", "--quiet", *PACKAGES], "Installing dbt")


def test_an_incremental_model_sees_updates_deletes_and_erasures_and_a_source_its_freshness(site):
    program = fetch.cached("-".join(PACKAGES).replace("==", "-"), install) / "bin" / "dbt"
    project = shutil.copytree(PROJECT, site.folder / "dbt")
    variables = {
        "CLICKHOUSE_HOST": "127.0.0.1",
        "CLICKHOUSE_PORT": str(site.clickhouse.port),
        "BREW_DATABASE": site.name,
        "MARTS_DATABASE": f"{site.name}_marts",
    }

    def dbt(*arguments, code=0):
        done = subprocess.run(
            [program, *arguments], cwd=project, env=os.environ | variables, capture_output=True, text=True
        )
        assert done.returncode == code, done.stdout + done.stderr

    def model():
        rows = site.sql("SELECT id, is_active FROM $db_marts.customer_statuses ORDER BY id")
        return [tuple(row.values()) for row in rows]

    def freshness(code):
        dbt("source", "freshness", code=code)
        (result,) = json.loads((project / "target" / "sources.json").read_text())["results"]
        return result["status"]

    def change(op, row):
        return event(op, row, ts_ms=int(time.time() * 1000))

    site.table(synced_at=True, order_by="status", where={"status": ["active", "paused"]})
    site.produce([*(change("c", customer(id)) for id in range(1, 6)), change("c", customer(6, "test"))])
    site.run()
    dbt("run")
    assert model() == [(id, 1) for id in range(1, 6)]
    assert site.value("SELECT email FROM $db_marts.customer_statuses WHERE id = 1") == pseudonym(
        "user1@example.com"
    )

    # It would be undone if the next run read row 1 again.
    site.sql(
        "ALTER TABLE $db_marts.customer_statuses UPDATE is_active = 7 WHERE id = 1 SETTINGS mutations_sync = 1"
    )
    site.command("forget", "customers", "id=5", "--yes")
    later = [customer(2, "paused"), customer(4, "test"), customer(6)]
    site.produce([*(change("u", row) for row in later), change("d", customer(3)), change("c", customer(7))])
    site.run()
    dbt("run", "--vars", "look_back_seconds: 0")
    assert model() == [(1, 7), (2, 0), (6, 1), (7, 1)]
    assert freshness(0) == "pass"

    site.produce([event("t"), raw(b"rubbish")])
    site.run()
    dbt("run")
    assert model() == []
    assert freshness(1) == "error"  # a dead letter: the table is not to be trusted
    site.sql("DROP DATABASE $db_marts SYNC")
