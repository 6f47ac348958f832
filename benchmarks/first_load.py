"""Who fills an empty copy fastest: a load straight from Postgres, or Debezium's snapshot and the worker."""

import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, partial

import psutil

from benchmarks.rig import STUCK_SECONDS, Rig, Turn, cpu_seconds
from benchmarks.topics import CHECKSUM, checksum
from pipeline.demo.embedded.processes import Child
from pipeline.errors import Unavailable
from pipeline.source.connection import postgres_connection
from stack.connect import Connect
from stack.postgres import Database, Postgres

DIRECT, TENTH = "rebuild --from-postgres", "rebuild --from-postgres, a tenth of the rows"
DEBEZIUM, COPY = "Debezium's snapshot, then the worker", "COPY TO STDOUT, thrown away"

_FILL = """
    INSERT INTO customers SELECT id, concat('User', id, '@example.com'), concat('Customer Number ', id),
    (ARRAY['active', 'gold', 'closed'])[id %% 3 + 1], '2026-01-02 03:04:05.000006Z' FROM generate_series(1, %s) AS id
"""


@dataclass
class Loaded:
    rows: int
    rows_per_second: float  # from the contender's start until the view has every row
    seconds: float
    cpu_per_million: float  # seconds, of its processes and of every server
    peak_mb: float  # the resident sizes of its own processes, added up


def race(rig: Rig, rows: int, rounds: int, only: str = "") -> dict[str, list[dict[str, float]]]:
    """`only` keeps the contenders whose name contains one of its |-parts."""
    entries: dict[str, tuple[Callable[[Rig, Database, int], Loaded], int]] = {
        COPY: (_bare_copy, rows),
        DIRECT: (_direct, rows),
        TENTH: (_direct, rows // 10),
        DEBEZIUM: (_through_debezium, rows),
    }
    entries = {
        name: entry for name, entry in entries.items() if any(part in name for part in only.split("|"))
    }
    results: dict[str, list[dict[str, float]]] = {name: [] for name in entries}
    with Postgres() as postgres:
        databases = {count: _filled(postgres, count) for count in {count for _, count in entries.values()}}
        for _ in range(rounds):
            for name, (contender, count) in entries.items():
                results[name].append(measured := asdict(contender(rig, databases[count], count)))
                print(f"{name}: " + ", ".join(f"{what} {n:,.1f}" for what, n in measured.items()), flush=True)
    return results


def _filled(postgres: Postgres, rows: int) -> Database:
    database = postgres.create_database()
    database.execute(_FILL, rows)
    database.execute("VACUUM ANALYZE customers")
    database.execute("CHECKPOINT")
    return database


def _bare_copy(rig: Rig, database: Database, rows: int) -> Loaded:
    command = [shutil.which("psql") or "psql", "-X", database.dsn, "-c", "COPY customers TO STDOUT"]
    watch = _Watch(rows)
    with Child(command, stdout=subprocess.DEVNULL) as psql:
        return watch.until(partial(_succeeded, psql, rig, None), psql)


def _direct(rig: Rig, database: Database, rows: int) -> Loaded:
    """A slot stands in for the connector, which would have nothing to send."""
    with rig.turn() as turn, postgres_connection(database.dsn) as postgres:
        postgres.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [turn.name])
        config = turn.write_config(
            {"customers": f"{turn.name}.public.customers"},
            postgres={"dsn": database.dsn},
            connect={"slot": turn.name},
        )
        watch = _Watch(rows)
        load = turn.start("-m", "pipeline", "rebuild", "customers", "--from-postgres", "--config", config)
        measured = watch.until(partial(_succeeded, load, rig, turn), load)
        postgres.execute("SELECT pg_drop_replication_slot(%s)", [turn.name])
        _require_right(turn, rows)
    return measured


def _through_debezium(rig: Rig, database: Database, rows: int) -> Loaded:
    """Kafka Connect is up before the clock starts."""
    with Connect(rig.kafka, full_speed=True) as connect, rig.turn() as turn:
        watch = _Watch(rows)
        with connect.register(database, wait=False) as connector:
            worker = turn.start_worker({"customers": connector.topic()})
            stored, grew_at = 0, time.monotonic()

            def complete() -> bool:
                nonlocal stored, grew_at
                time.sleep(0.4)  # asking costs ClickHouse time too
                with suppress(Unavailable):  # not made yet
                    if (now := rig.server.value(f"SELECT count() FROM {turn.name}_cdc.customers")) > stored:
                        stored, grew_at = now, time.monotonic()
                if time.monotonic() > grew_at + STUCK_SECONDS:
                    raise RuntimeError(f"The worker is stuck at {stored} rows.")
                return stored >= rows

            measured = watch.until(complete, worker)
            _require_right(turn, rows)
            admin = rig.kafka.admin()
            admin.delete_topics([connector.topic()])[connector.topic()].result()
    return measured


class _Watch:
    """Every server and contender descends from this process."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._cpu, self._began = _cpu_of_descendants(), time.monotonic()

    def until(self, done: Callable[[], bool], child: Child) -> Loaded:
        own, peak = psutil.Process(child.pid), 0
        while not done():
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in (own, *own.children(recursive=True))))
            time.sleep(0.1)
        seconds, cpu = time.monotonic() - self._began, _cpu_of_descendants() - self._cpu
        return Loaded(self._rows, self._rows / seconds, seconds, cpu / self._rows * 10**6, peak / 10**6)


def _cpu_of_descendants() -> float:
    """Also of those that have ended, which count for the process that waited for them."""
    this, total = psutil.Process(), 0.0
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.children_user + times.children_system + cpu_seconds(process) * (process != this)
    return total


def _succeeded(child: Child, rig: Rig, turn: Turn | None) -> bool:
    if child.poll():
        raise RuntimeError(
            f"A contender failed.\n{(rig.folder / f'{turn.name}.log').read_text() if turn else ''}"
        )
    return child.poll() == 0


def _require_right(turn: Turn, rows: int) -> None:
    (found,) = turn.rig.server.query(f"SELECT {CHECKSUM} FROM {turn.name}.customers")
    if tuple(found.values()) != _right(rows):
        raise RuntimeError(f"customers is wrong: {tuple(found.values())}, and not {_right(rows)}.")


@cache
def _right(rows: int) -> tuple[int, int]:
    return checksum(
        {
            "id": id,
            "email": f"User{id}@example.com",
            "full_name": f"Customer Number {id}",
            "status": ("active", "gold", "closed")[id % 3],
            "updated_at": "2026-01-02T03:04:05.000006Z",
        }
        for id in range(1, rows + 1)
    )
