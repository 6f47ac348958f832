"""Soft deletes, tenants' schemas and JSON columns, as a user meets them."""

import tomllib

import pytest
import tomlkit

from tests.support.site import eventually

ORDERS = """
    CREATE SCHEMA {0};
    CREATE TABLE {0}.orders (id int PRIMARY KEY, doc jsonb, deleted_at timestamptz, tier int, code int);
"""


@pytest.mark.long
def test_tenants_with_soft_deletes_and_json(copy):
    site = copy.site
    copy.sql(ORDERS.format("t1") + ORDERS.format("t2"))
    copy.sql(
        """INSERT INTO t1.orders VALUES (1, '{"a": {"b": 1}}', NULL), (2, NULL, now()), (3, '{}', NULL)"""
    )
    copy.sql("INSERT INTO t2.orders SELECT * FROM t1.orders")
    site.environment["BREW_CDC_POSTGRES"] = copy.stage.database.dsn
    site.command("init", "--direct", config=copy.file)
    config = tomllib.loads(copy.file.read_text().replace("# where = ", "where = "))
    assert config["tables"].keys() == {"story_marks", "t1_orders", "t2_orders"}
    first, second = config["tables"]["t1_orders"], config["tables"]["t2_orders"]
    assert first["where"] == {"deleted_at": {"null": True}}
    second["where"]["deleted_at"]["null"] = False
    first["columns"]["doc"] = {"type": "jsonb", "rule": "keep", "clickhouse_type": "JSON"}
    first["columns"]["tier"]["rule"] = "drop"
    second["columns"]["code"] = {"type": "integer", "rule": "bucket", "width": 100, "on_error": "null"}
    first |= {"history": True, "order_by": ["deleted_at"]}  # the order gives it a settled table
    copy.stage.share_config(tomlkit.dumps(config))
    site.command("sync", "--yes")
    copy.start_worker()

    def shown(view="t1_orders"):
        return [tuple(row.values()) for row in site.rows(view, "id, toString(doc.a.b) AS b", "id, b")]

    assert [row["id"] for row in site.rows("t1_orders", "id")] == [1, 3]
    copy.sql("""
        UPDATE t1.orders SET deleted_at = now() WHERE id = 3;
        UPDATE t1.orders SET deleted_at = NULL, doc = '{"a": {"b": "2026/01/02"}}' WHERE id = 2;
        UPDATE t1.orders SET doc = '{"a": {"b": 7}}' WHERE id = 1
    """)
    eventually(shown, [(1, "7"), (2, "2026/01/02")])
    assert shown("t1_orders_history")[:3] == [(1, "1"), (1, "7"), (2, "2026/01/02")]
    assert site.value("SELECT sum(doc.a.b::String = '7') FROM $db.t1_orders_as_of(at = now() + 9)") == 1
    assert site.rows("t2_orders", "id") == [{"id": 2}]
    settled = "SELECT sum(total_rows) FROM system.tables WHERE database = '$db_cdc' AND name LIKE '%settled%'"
    eventually(lambda: bool(site.value(settled)), True)
    assert "t1_orders: equal. 3 rows in Postgres, 1 outside where" in site.command("verify").stdout
    assert shown() == [(1, "7"), (2, "2026/01/02")]
    assert "2026/01/02" in site.command("export", "t1_orders", "id=2").stdout

    copy.sql(
        "ALTER TABLE t2.orders RENAME deleted_at TO gone_at; CREATE SCHEMA other; CREATE TABLE other.x ()"
    )
    copy.sql(ORDERS.format("t3"))
    said = site.command("status", "--check", code=1).stdout
    assert "t3.orders" in said and "other.x" not in said
    copy.sql("INSERT INTO t3.orders (id, tier, code) VALUES (1, 2, 345)")
    assert "as in t1.orders" in site.command("sync", "--yes", "--accept").stdout
    assert site.sql("SELECT * EXCEPT deleted_at FROM $db.t3_orders") == [{"id": 1, "code": "[300,400)"}]
    assert site.rows("t2_orders", "id") == [{"id": 2}]

    arrays = '["x"]', '["x",true]', "[1]", "[true,2]", "[[1]]", "[null]", '[{"c":1}]', '[{"c":1},null]'
    added = (f"""({10 + n}, '{{"a": {{"b": {text}}}}}')""" for n, text in enumerate(arrays))
    copy.sql(f"INSERT INTO t1.orders VALUES {', '.join(added)}")
    wanted = [{"doc": f'{{"a":{{"b":{text}}}}}'} for text in arrays]
    documents = "SELECT toJSONString(doc) AS doc FROM $db.t1_orders WHERE id >= 10 ORDER BY id"
    eventually(lambda: site.sql(documents), wanted)
    site.command("rebuild", "t1_orders", "--from-stored")  # now they are in the settled table
    assert site.sql(documents) == wanted
    assert "t1_orders: equal" in site.command("verify", "t1_orders").stdout

    copy.sql("INSERT INTO t1.orders VALUES (4, '[1]', NULL)")
    eventually(lambda: [each[1:] for each in site.dead_letters()], [("doc", "does_not_fit")])
