"""A load skips the key changes that its snapshot has seen, and `forget` must still know of them."""

import pytest

from tests.support.site import eventually

pytestmark = pytest.mark.long

SHOP = """
    CREATE TABLE users (id int PRIMARY KEY, tag text);
    CREATE TABLE orders (id int PRIMARY KEY, user_id int REFERENCES users ON UPDATE CASCADE, tag text);
    INSERT INTO users VALUES (1, 'ada'), (2, 'bob'), (3, 'cy'), (4, 'di'), (5, 'ed');
    INSERT INTO orders VALUES (10, 1, 'ada'), (11, 1, 'ada'), (20, 2, 'bob'), (30, 3, 'cy'), (31, 3, 'cy')
"""


def test_key_changes_from_before_a_load_are_followed(copy):
    site = copy.site
    copy.set_up(SHOP, watches=False, orders={"history": True})
    copy.sql("DELETE FROM orders WHERE id IN (10, 30)")
    for old, new in ((1, 7), (3, 9), (2, 3)):
        copy.sql(f"UPDATE users SET id = {new} WHERE id = {old}")
    copy.sql("INSERT INTO users VALUES (1, 'zed')")
    copy.ends_right("users", "orders")
    for _ in range(2):
        site.command("rebuild", "users", "--from-postgres")
    history = site.sql("SELECT * FROM $db.orders_history WHERE id IN (30, 31) ORDER BY ALL")

    (requests := site.folder / "requests.csv").write_text("id=7\nid=3\nid=4\n")
    site.command("forget", "users", "--file", requests, "--yes")
    assert site.sql("SELECT * FROM $db.orders_history ORDER BY ALL") == history
    assert site.value("SELECT countIf(id IN (2, 7)) FROM merge($db_cdc, '^users__')") == 0

    # No worker reads these before the load.
    copy.stage.worker.stop()
    copy.sql("UPDATE users SET id = 8 WHERE id = 4; UPDATE users SET id = 4 WHERE id = 5")
    site.command("rebuild", "users", "--from-postgres")
    wanted = [{"id": 1, "tag": "zed"}, {"id": 4, "tag": "ed"}, {"id": 9, "tag": "cy"}]
    assert site.rows("users", "*") == wanted
    copy.start_worker()
    copy.sql("UPDATE users SET tag = upper(tag)")
    eventually(lambda: site.rows("users", "*"), [each | {"tag": each["tag"].upper()} for each in wanted])


def test_forget_says_that_it_cannot_follow_a_row_to_another_partition(copy):
    copy.draft("""
        CREATE TABLE members (id int, region text, PRIMARY KEY (id, region)) PARTITION BY LIST (region);
        CREATE TABLE members_eu PARTITION OF members FOR VALUES IN ('eu');
        INSERT INTO members VALUES (1, 'eu')
    """)
    copy.site.command("sync", "--yes")
    said = copy.site.command("forget", "members", "id=1", "region=eu", "--dry-run", code=None)
    assert "members is partitioned" in said.stdout + said.stderr
