"""A table as wide as Postgres allows, whose statements pass the limits of a URL and of ClickHouse's parser."""

import pyarrow as pa
import pytest

from pipeline.clickhouse.server import Server
from pipeline.config.settings import ClickHouseSettings
from tests.support.events import UNCHANGED, event, kept
from tests.worker.faults.proxy import Proxy

NAMES = [f"é{number:04}".ljust(62, "x") for number in range(1599)]  # of 63 bytes


@pytest.mark.long
@pytest.mark.thorough
def test_a_table_of_1600_columns_is_copied_verified_and_erased(site, postgres):
    first, last = NAMES[0], NAMES[-1]
    database = postgres.create_database(brew=False)
    database.execute(f"CREATE TABLE wide (id int PRIMARY KEY, {', '.join(f'{n} text' for n in NAMES)})")
    database.execute(f"INSERT INTO wide (id, {first}, {last}) VALUES (1, 'large', 'new'), (2, 'b', 'b')")
    site.config["postgres"] = {"dsn": database.dsn}
    site.table("wide", kept(id="int", **dict.fromkeys(NAMES, "text")), history=True, source="public.wide")

    def row(id, *values):
        return {"id": id} | dict.fromkeys(NAMES) | dict(zip((first, last), values, strict=True))

    site.produce([event("c", row(1, "large", "old")), event("c", row(2, "b", "b"))], "wide")
    site.run()
    site.produce([event("u", row(1, UNCHANGED, "new"))], "wide")
    site.run()
    assert site.rows("wide", "*") == [row(1, "large", "new"), row(2, "b", "b")]
    changes = site.rows("wide_history", "* EXCEPT (valid_from, valid_to)", "id, op")
    assert changes[:2] == [row(1, "large", "old") | {"op": "c"}, row(1, "large", "new") | {"op": "u"}]

    database.execute(f"UPDATE wide SET {last} = 'missed' WHERE id = 1")
    site.command("verify", "--repair", "--yes")
    assert site.json("forget", "wide", "id=2", "--yes")["removed"] == {"wide": 1}
    assert site.rows("wide", f"id, `{last}`") == [{"id": 1, last: "missed"}]
    assert site.sql("SELECT id FROM $db.wide_as_of(at = '2100-01-01')") == [{"id": 1}]


class ShortUrls(Proxy):
    """As nginx is by default."""

    def forward(self, method, path, *request):
        return (414, [], b"Too long") if len(path) > 8000 else super().forward(method, path, *request)


@pytest.mark.parametrize("length", [0, 700, 800, 29_990, 100_001])
def test_statements_of_any_length_arrive_whole_and_no_value_is_logged(clickhouse, length):
    padding, table = "€" * length, f"default.long_{length}"
    with ShortUrls(clickhouse.port) as proxy:
        server = Server(ClickHouseSettings(url=proxy.url))
        server.execute(f"CREATE TABLE {table} (word String, n UInt64) ENGINE = Memory")
        rows = pa.table({"word": [" unlogged\n"]})
        server.insert_arrow(f"{table} SELECT word, lengthUTF8('{padding}') FROM input('word String')", rows)
        asked = f"SELECT n, lengthUTF8('{padding}') AS m FROM {table} WHERE word IN _given"
        assert server.query_arrow(asked, rows, "word String").to_pylist() == [{"n": length, "m": length}]
        server.execute(f"DROP TABLE {table}")
        server.execute("SYSTEM FLUSH LOGS")
        assert server.value("SELECT countIf(query LIKE '%unlog' || 'ged%') FROM system.query_log") == 0
