"""Which releases of Debezium and Kafka Connect have the settings that we use. No I/O.

Both ignore a setting that they do not know, so only their version tells whether it works.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

Version = tuple[int, ...]

TESTED_DEBEZIUM = ((2, 7), (3, 6))  # the oldest and the newest


class Versions(NamedTuple):
    """Each is empty where Connect does not tell."""

    debezium: Version = ()
    connect: Version = ()


# (setting, its values that count, the first release that has it). The others are at least as old as Debezium 2.5.
_DEBEZIUM = (
    ("snapshot.mode", "no_data", (2, 6)),
    ("slot.failover", "true", (3, 0, 5)),
    ("time.precision.mode", "isostring|microseconds|nanoseconds", (3, 1)),
)
_CONNECT = (("value.converter.replace.null.with.default", "false", (3, 5)),)


def parse_version(text: object) -> Version:
    found = re.match(r"\d{1,4}(\.\d{1,4}){1,2}", str(text))
    return tuple(map(int, found[0].split("."))) if found else ()


def apache_version(text: object) -> Version:
    """Confluent Platform 7.5 calls itself 7.5.0-ccs, and is Apache Kafka 3.5."""
    version = parse_version(text)
    return (version[0] - 4, *version[1:]) if version and str(text).endswith(("-ccs", "-ce")) else version


def spelled(version: Version) -> str:
    return ".".join(map(str, version))


def is_tested(debezium: Version) -> bool:
    oldest, newest = TESTED_DEBEZIUM
    return oldest <= debezium[:2] <= newest


def unsupported(settings: Mapping[str, str], versions: Versions) -> Iterator[tuple[str, str]]:
    """The cause and the fix, for each setting that is newer than what would have to obey it."""
    for product, running, needs in (
        ("Debezium", versions.debezium, _DEBEZIUM),
        ("Kafka Connect", versions.connect, _CONNECT),
    ):
        for name, values, since in needs:
            value = settings.get(name, "").strip()
            if running and running < since and re.fullmatch(values, value, re.IGNORECASE):
                yield (
                    f"{product} {spelled(running)} does not have {name} = {value}, which came with {spelled(since)}.",
                    f"Upgrade {product} to {spelled(since)} or later.",
                )
