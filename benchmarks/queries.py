"""What an analyst pays for a view that is always right, against a plain MergeTree copy."""

import random
import statistics
import time

from benchmarks.rig import Rig
from benchmarks.steady import repeated, wait_until_serving
from benchmarks.topics import PARTITIONS, new_producer, send
from pipeline.sample.simulator import Simulator

_QUERY = "SELECT status, count(), max(updated_at) FROM {} GROUP BY status"
_UPDATES_PER_TICK, _TICK = 100, 0.1


def group_by(rig: Rig, rows: int) -> dict[str, float]:
    """The rows are put in by SQL; a real worker then updates 1,000 random ones a second."""
    rig.kafka.create_topic("updates", PARTITIONS)
    source, producer, chance = Simulator(outbox=False), new_producer(rig.kafka.brokers), random.Random(1)

    def update() -> None:
        for record in source.snapshot(_UPDATES_PER_TICK):
            assert record.key and record.value
            key = b'{"id":%d' % chance.randrange(rows)
            value = record.value.replace(record.key[:-1] + b",", key + b",").replace(b'"op":"r"', b'"op":"u"')
            send(producer, "updates", [record._replace(key=key + b"}", value=value)])
        producer.poll(0)

    with rig.turn() as turn:
        turn.start_worker({"customers": "updates"})
        view, plain = f"{turn.name}.customers", f"{turn.name}.plain"
        wait_until_serving(turn, 0)
        rig.server.execute(
            f"INSERT INTO {turn.name}_cdc.customers SELECT number, lower(hex(sipHash128(number))), "
            "lower(hex(sipHash128(-number))), ['active', 'gold', 'paused'][number % 3 + 1], now() - rand() % 10000000, "
            f"bitShiftLeft(toUInt256(number), 128) + bitShiftLeft(toUInt256(number), 64), 0, number "
            f"FROM numbers({rows})"
        )
        rig.server.execute(f"OPTIMIZE TABLE {turn.name}_cdc.customers FINAL")
        rig.server.execute(
            f"CREATE TABLE {plain} ENGINE = MergeTree ORDER BY id AS SELECT id, status, updated_at FROM {view}"
        )
        rig.server.execute(f"OPTIMIZE TABLE {plain} FINAL")
        seconds: dict[str, list[float]] = {view: [], plain: []}
        with repeated(update, _TICK):
            time.sleep(5)
            for _ in range(11):
                for table, taken in seconds.items():
                    began = time.monotonic()
                    groups = rig.server.query(_QUERY.format(table))
                    taken.append(time.monotonic() - began)
                    if sum(group["count()"] for group in groups) != rows:
                        raise RuntimeError(f"{table} does not have {rows} rows.")
        return {
            "rows": rows,
            "view": statistics.median(seconds[view]),
            "plain": statistics.median(seconds[plain]),
        }
