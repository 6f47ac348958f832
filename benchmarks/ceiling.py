"""confluent-kafka reading a topic and doing nothing. Arguments: brokers, topic, group."""

import sys

from confluent_kafka import Consumer

brokers, topic, group = sys.argv[1:]
settings = {"auto.offset.reset": "earliest", "auto.commit.interval.ms": 100, "fetch.queue.backoff.ms": 10}
consumer = Consumer({"bootstrap.servers": brokers, "group.id": group, **settings})
consumer.subscribe([topic])
while True:
    consumer.consume(10_000, 0.1)
