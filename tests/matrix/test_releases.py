"""The walkthrough on other releases of Python, Postgres and ClickHouse. Each case varies several at once."""

import pytest

from stack import fetch
from stack.clickhouse import OlderClickHouse
from stack.postgres import Postgres
from tests.matrix.walkthrough import walkthrough

CASES = {
    "oldest": ("3.11", "13", "25.8"),
    "middle": ("3.12", "14", "26.3"),
    "newest": ("3.13", "18", "26.7"),
}


@pytest.mark.parametrize(("python", "postgres", "clickhouse"), CASES.values(), ids=CASES)
def test_walkthrough(tmp_path, kafka, connect, python, postgres, clickhouse):
    with (
        OlderClickHouse(clickhouse, tmp_path / "clickhouse") as copy,
        Postgres(version=postgres) as source,
        walkthrough(tmp_path, copy, kafka, source, connect, python=fetch.python(python)) as user,
    ):
        assert user.value("SELECT version()").startswith(f"{clickhouse}.")
        assert user.database.execute("SHOW server_version")[0][0].startswith(f"{postgres}.")
        user.go()
