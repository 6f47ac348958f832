"""A new tenant's table hides what its namesakes hide, and never less than a draft would."""

import tomllib

import pytest
import tomlkit

TENANT = """
    CREATE SCHEMA {0};
    CREATE TABLE {0}.customers (
        id int PRIMARY KEY, email text, full_name text, level int, tier int, score int, stage int, doc jsonb
    );
    INSERT INTO {0}.customers VALUES (1, 'ada@example.com', 'Ada Example', 1, 2, 3, 4, '{{"total": 5, "code": "A1"}}');
"""
PATHS = {"total": {"rule": "keep"}, "code": {"rule": "mask", "last": 1}}


@pytest.mark.long
def test_the_strictest_rule_counts_and_foreign_keys_follow(copy):
    copy.draft(TENANT.format("t1") + TENANT.format("t2"))
    config = tomllib.loads(copy.file.read_text())
    first, second = (config["tables"][f"{each}_customers"]["columns"] for each in ("t1", "t2"))
    for columns in (first, second):
        columns["id"]["rule"], columns["full_name"]["rule"] = "hash", "scrub"
        columns["doc"] |= {"rule": "json", "paths": PATHS}
        columns["score"] |= {"rule": "drop", "pending": True}
        del columns["tier"]
    first["email"] |= {"rule": "fold", "fold": "case"}
    first["level"] |= {"rule": "bucket", "width": 10}
    second["level"]["rule"] = "hash"
    copy.file.write_text(tomlkit.dumps(config))

    copy.sql(
        TENANT.format("t3")
        + "CREATE TABLE t3.bills (id int PRIMARY KEY, customer_id int REFERENCES t3.customers)"
    )
    copy.site.command("init", "--direct", "t3.customers", "t3.bills", config=copy.file)
    tables = tomllib.loads(copy.file.read_text())["tables"]
    columns = tables["t3_customers"]["columns"]
    assert {name: each["rule"] for name, each in columns.items()} == {
        **dict.fromkeys(["id", "full_name"], "hash"),
        **dict.fromkeys(["level", "tier", "score"], "drop"),
        "email": "email",
        "stage": "keep",
        "doc": "json",
    }
    assert columns["doc"]["paths"] == PATHS
    assert tables["bills"]["columns"]["customer_id"]["rule"] == "hash"
