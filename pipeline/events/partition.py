"""A partition of a Kafka topic."""

from typing import NamedTuple


class Partition(NamedTuple):
    topic: str
    topic_id: str
    number: int
    siblings: int  # how many partitions the topic has

    @property
    def by_name(self) -> tuple[str, int]:
        """As the consumer group and the halts know it."""
        return self.topic, self.number

    @property
    def by_id(self) -> tuple[str, int]:
        """As the ledger knows it. A topic that is made anew has another id."""
        return self.topic_id, self.number

    @property
    def in_catalog(self) -> str:
        return f"{self.topic_id}/{self.number}"

    def __str__(self) -> str:
        return f"{self.topic}[{self.number}]"
