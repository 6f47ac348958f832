"""What a release stored opens whole with today's code. Only views and commands are used: the layout may change."""

import re
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import urllib3

from tests.support.events import UNCHANGED, anonymized, customer, event, kept, pseudonym
from tests.support.releases import RELEASES, running
from tests.support.site import eventually

VIEWS = "customers", "customers_history", "orders", "orders_history"


def order(id, customer_id, cups=1, note="plain"):
    return {"id": id, "customer_id": customer_id, "cups": cups, "note": note}


def store(site):
    """Customer 1 is forgotten, with order 11. Order 10 is truncated, and order 14 is a dead letter."""
    site.table(history=True, partitions=2)
    columns = kept(id="bigint", customer_id="bigint", cups="smallint", note="text")
    tie = {"table": "customers", "columns": ["customer_id"]}
    orders = site.table("orders", columns, history=True, ties=[tie])
    site.produce([event("c", customer(id)) for id in (1, 2, 3, 4)])
    site.produce([event("u", customer(2, "gold")), event("d", customer(4))])
    site.produce([event("c", order(10, 2)), event("t")], "orders")
    site.produce([event("c", order(10 + id, id)) for id in (1, 2, 3)], "orders")
    site.run()
    orders["columns"]["note"]["rule"] = "hash"
    site.command("rebuild", "orders")
    site.produce([event("c", order(14, 3, cups=70_000))], "orders")
    site.run()
    site.command("forget", "customers", "id=1", "--yes")


def views(site):
    return {name: site.rows(name, "*", "ALL") for name in VIEWS}


def events_read(worker):
    metrics = urllib3.request("GET", f"{worker.url}/metrics", retries=False).data.decode()
    counts = re.findall(r"(?m)^brew_cdc_(?:events|skipped_events|dead_letters)_total\{.*} (\S+)$", metrics)
    return sum(map(float, counts))


def changes(site, table):
    """(id, op, whether it still holds)"""
    rows = site.rows(f"{table}_history", "id, op, valid_to IS NULL", "ALL")
    return [tuple(row.values()) for row in rows]


@pytest.mark.parametrize("release", RELEASES)
def test_todays_code_carries_on_where_a_release_stopped(site, release):
    with running(release, site):
        store(site)
    stored = views(site)
    assert site.rows() == [anonymized(customer(2, "gold")), anonymized(customer(3))]
    assert stored["orders"] == [order(10 + id, id, note=pseudonym("plain")) for id in (2, 3)]
    assert sum(offset for offset, _ in site.commits().values()) == 6

    site.config["clickhouse"]["settle_rows"] = 0
    with ThreadPoolExecutor() as pool:
        upgrade = pool.submit(site.run)
        while not wait([upgrade], 0.1).done:
            assert site.rows("orders", "*", "ALL") == stored["orders"]
        upgrade.result()
    assert views(site) == stored
    settled = "SELECT total_rows FROM system.tables WHERE database = '$db_cdc' AND engine = 'MergeTree'"
    assert (
        site.sql(f"{settled} AND name LIKE '%settled%' AND name NOT LIKE 'listed%'")
        == [{"total_rows": 2}] * 2
    )
    assert [(each["offset"], each["column"]) for each in site.json("dlq", "list")] == [(5, "cups")]

    # Each partition's new event comes after whatever would be read again.
    worker = site.start()
    site.produce([event("u", customer(2, "platinum", full_name=UNCHANGED))])
    for partition in (0, 1):
        site.produce([event("c", customer(5 + partition))], partition=partition)
    site.produce([event("u", order(12, 2, cups=2))], "orders")
    customers = [
        anonymized(each) for each in (customer(2, "platinum"), customer(3), customer(5), customer(6))
    ]
    eventually(site.rows, customers)
    eventually(lambda: site.rows("orders", "cups"), [{"cups": 2}, {"cups": 1}])
    eventually(lambda: events_read(worker), 4)
    assert worker.stop() == 0

    site.config["tables"]["orders"]["columns"]["cups"]["type"] = "integer"
    assert site.json("dlq", "retry")["orders"]["applied"] == 1
    assert site.json("dlq", "list") == []
    assert site.rows("orders", "id, cups")[-1] == {"id": 14, "cups": 70_000}
    assert changes(site, "customers") == [
        *[(2, "c", 0), (2, "u", 0), (2, "u", 1), (3, "c", 1)],
        *[(4, "c", 0), (4, "d", 1), (5, "c", 1), (6, "c", 1)],
    ]
    assert changes(site, "orders") == [(10, "c", 0), (12, "c", 0), (12, "u", 1), (13, "c", 1), (14, "c", 1)]

    carried_on = views(site)
    site.produce([event("u", customer(1, "back"))])
    site.produce([event("c", order(15, 1))], "orders")
    site.command("replay", "--from", "earliest")
    assert "replaying" in site.run()
    assert views(site) == carried_on
    assert [table["lag_events"] for table in site.json("status")["tables"]] == [0, 0]
