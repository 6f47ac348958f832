"""A part that is too large is split by the purge, and no row changes, whatever happens meanwhile."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa
import pytest

from pipeline.clickhouse import catalog, parts, purge, splitting
from pipeline.clickhouse.erasure import stored
from pipeline.clickhouse.failures import Stale
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.target import open_target
from pipeline.clickhouse.upkeep.keep_up import keep_up
from pipeline.tools.status.facts import read_stored
from pipeline.tools.sync import reused
from tests.support.events import event, kept, pseudonym
from tests.support.intercepting import Intercepted, Killed
from tests.support.releases import RELEASES, running
from tests.support.site import eventually

ROWS = 1000


def memo(id, version=0):
    return {"id": id, "note": "".join(pseudonym(f"{id} {version} {piece}") for piece in range(8))}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Gigabytes would take minutes. The rows are 260 kB, and make five slices."""
    monkeypatch.setattr(parts, "_FIRST_CAP", 80_000)
    monkeypatch.setattr(parts, "_SMALLEST_CAP", 80_000)
    monkeypatch.setattr(splitting, "_SLICE_BYTES", 70_000)


def store_as_one_part(site, **settings):
    site.table("memos", kept(id="bigint", note="text"), **settings)
    site.produce([event("c", memo(id)) for id in range(ROWS)] + [event("d", memo(0))], "memos")
    site.run()
    site.sql("OPTIMIZE TABLE $db_cdc.memos FINAL")


def run_purge(site, on_slice=lambda sql: sql):
    config = site.loaded_config()
    config = config.model_copy(
        update={
            "privacy": config.privacy.model_copy(update={"purge_hours": 1e-9}),
            "clickhouse": config.clickhouse.model_copy(update={"settle_rows": 0}),
        }
    )
    server = Intercepted(config.clickhouse, on_slice, only="_part_offset")
    assert purge.purge_if_due(server, config, catalog.load(server, "memos").live)


def opened(site):
    config = site.loaded_config()
    return open_target(Server(config.clickhouse), config, "memos")


def notices(site):
    config = site.loaded_config()
    return [each.kind for each in read_stored(Server(config.clickhouse), config)["memos"].conditions]


def files(site, table="memos"):
    """Rows, by what a part holds. A mutation that passes it by only renames it."""
    found = f"FROM system.parts WHERE database = '$db_cdc' AND table = '{table}' AND active"
    return {row["hash"]: row["rows"] for row in site.sql(f"SELECT hash_of_all_files AS hash, rows {found}")}


def wanted():
    return [memo(id) for id in range(1, ROWS)]


@pytest.mark.parametrize("release", RELEASES)
def test_what_a_release_merged_into_one_part_is_split_and_then_purged_in_part(site, release):
    with running(release, site):
        store_as_one_part(site, history=True)
    site.config["clickhouse"]["settle_rows"] = 0
    site.run()
    server, history, seen = opened(site).server, site.rows("memos_history", "*", "ALL"), []
    site.sql("OPTIMIZE TABLE $db_cdc.memos FINAL")
    assert notices(site) == ["purge-costly"]

    def look(sql):
        keep_up(server, "memos", at_once=True)
        seen.append((site.rows("memos", "*"), site.rows("memos_history", "*", "ALL")) == (wanted(), history))
        return sql

    run_purge(site, look)
    look("")
    assert len(seen) > 8 and all(seen)
    assert notices(site) == []
    assert sum(files(site).values()) == ROWS  # with the delete's marker
    assert not opened(site).layout.split.top

    before = files(site)
    site.produce([event("u", memo(500, 1))], "memos")
    site.run()
    run_purge(site)
    assert 0 < sum(rows for name, rows in before.items() if name not in files(site)) < ROWS / 3
    assert site.rows("memos", "*") == [memo(id, int(id == 500)) for id in range(1, ROWS)]
    assert site.value("SELECT count() FROM $db_cdc.memos WHERE id = 500") == 1


def rewrite(site):
    """As a late large value does, or a replay that fills a new column."""
    while True:
        target = opened(site)
        own = f"SELECT * FROM {target.server.table('memos')} WHERE id = 7 LIMIT 1"
        rows = target.read(f"SELECT {target.selection()} FROM ({own}) AS _row")
        with suppress(Stale):
            target.insert(rows.set_column(1, "note", pa.array(["amended"])), target.unchanged())
            return [each | {"note": "amended"} if each["id"] == 7 else each for each in wanted()]


def erase(site):
    stored.delete(opened(site), {(7,)})
    return [each for each in wanted() if each["id"] != 7]


def blank(site):
    target = opened(site)
    reused._blank(target.server, target.layout, target.layout.column("note"))
    return [each | {"note": None} for each in wanted()]


@pytest.mark.parametrize("change", [rewrite, erase, blank])
def test_a_slice_that_was_read_before_a_change_does_not_undo_it(site, change):
    store_as_one_part(site)
    copying = "query_kind = 'Insert' AND query LIKE '%$db_cdc%sleep(%' AND elapsed > 0.5"

    def stall(sql):
        return sql.replace("AND throwIf", "AND sleep(2.5) = 0 AND throwIf") if ">= 0 " in sql else sql

    with ThreadPoolExecutor() as pool:
        purging = pool.submit(run_purge, site, stall)
        eventually(lambda: site.value(f"SELECT count() FROM system.processes WHERE {copying}"), 1)
        changed = change(site)
        purging.result()
    assert site.rows("memos", "*") == changed
    run_purge(site)
    assert (site.rows("memos", "*"), notices(site)) == (changed, [])


def test_a_killed_split_goes_on_and_new_changes_do_not_stop_it(site):
    store_as_one_part(site)
    slices = []

    def kill_the_third(sql):
        slices.append(sql)
        if len(slices) == 3:
            raise Killed
        if len(slices) == 5:
            site.produce([event("u", memo(1, 1)), event("d", memo(999))], "memos")
            site.run()
        return sql

    with pytest.raises(Killed):
        run_purge(site, kill_the_third)
    copied = {name for name, rows in files(site).items() if rows < ROWS}
    assert (site.rows("memos", "*"), len(copied)) == (wanted(), 2)
    run_purge(site, kill_the_third)
    assert site.rows("memos", "*") == [memo(1, 1), *wanted()[1:-1]]
    assert (sum(files(site).values()), notices(site)) == (ROWS, [])
    assert len(copied & files(site).keys()) == 1  # the other held row 1


def test_a_replay_stops_a_split_and_its_values_stay(site):
    site.table("memos", kept(id="bigint", note="text"), history=True)
    site.produce([event("c", memo(id) | {"cups": id}) for id in range(1, ROWS)], "memos")
    site.run()
    site.config["tables"]["memos"]["columns"] |= kept(cups="bigint")

    def replay_before_the_second(sql):
        if "_part_offset >= 0 " not in sql:
            site.command("replay", "--from", "earliest")
            site.run()
            assert not opened(site).layout.split.top
        return sql

    opened(site)
    run_purge(site, replay_before_the_second)
    run_purge(site)
    filled = [memo(id) | {"cups": id} for id in range(1, ROWS)]
    assert (site.rows("memos", "*"), site.rows("memos_history", "id, note, cups")) == (filled, filled)
    assert notices(site) == []


def test_a_part_that_was_renamed_under_a_slice_is_not_dropped(site):
    store_as_one_part(site)

    def rename_under_the_last(sql):
        if int(sql.split("_part_offset < ")[1].split()[0]) >= ROWS:
            site.sql("ALTER TABLE $db_cdc.memos DELETE WHERE id < 0 SETTINGS mutations_sync = 2")
        return sql

    run_purge(site, rename_under_the_last)
    assert site.rows("memos", "*") == wanted()


def test_a_disk_that_is_too_full_gets_no_copy_and_the_purge_goes_on(site, monkeypatch, caplog):
    store_as_one_part(site)
    site.produce([event("d", memo(1))], "memos")
    site.run()
    with monkeypatch.context() as full:
        full.setattr(splitting, "_SPARE", 10**12)
        run_purge(site, lambda sql: pytest.fail("a slice was copied"))
    assert "GiB more of the disk" in caplog.text
    assert notices(site) == ["purge-costly"]
    assert site.value("SELECT count(note) FROM $db_cdc.memos SETTINGS apply_deleted_mask = 0") == ROWS - 2
    run_purge(site)
    assert (site.rows("memos", "*"), notices(site)) == (wanted()[1:], [])


def test_a_large_part_of_few_rows_is_split_too(site):
    store_as_one_part(site)
    assert notices(site) == ["purge-costly"]
    site.config["privacy"]["purge_hours"] = 1e-9
    target = opened(site)
    del site.config["privacy"]["purge_hours"]
    assert target.server.settings.settle_rows > ROWS
    assert purge.purge_if_due(target.server, target.config, target.layout)
    assert (site.rows("memos", "*"), notices(site)) == (wanted(), [])
