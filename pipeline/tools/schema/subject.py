"""A subject's versions and compatibility level, from the registry."""

from urllib.parse import quote

from pipeline.errors import BadUsage
from pipeline.events.avro_references import Definitions, definitions
from pipeline.kafka.registry import Registry
from pipeline.tools.schema.schema import Schema, parse


def versions(registry: Registry, subject: str, *, every: bool) -> list[Schema]:
    """Oldest first; only the latest unless `every`."""
    schemas = _versions(registry, subject, every=every)
    if not schemas:  # passing would let a misspelt subject open the gate
        raise BadUsage(
            f"The registry at {registry.url} has no subject {subject!r}. "
            "A table's subject is its topic followed by -value."
        )
    return schemas


def latest(registry: Registry, subject: str) -> Schema | None:
    return next(iter(_versions(registry, subject, every=False)), None)


def referenced(registry: Registry, subject: str) -> Definitions:
    """The types that the subject's latest version takes from other subjects."""
    found = registry.request("GET", f"/subjects/{quote(subject, safe='')}/versions/latest")
    if not (found and found.get("references")):
        return {}
    return definitions([parse(registry.whole(found), f"{subject} version {found['version']}").source])


def _versions(registry: Registry, subject: str, *, every: bool) -> list[Schema]:
    path = f"/subjects/{quote(subject, safe='')}/versions"
    numbers = sorted(registry.request("GET", path) or ())
    answers = [registry.request("GET", f"{path}/{number}") for number in (numbers if every else numbers[-1:])]
    return [
        parse(registry.whole(found), f"{subject} version {found['version']}") for found in answers if found
    ]


def level(registry: Registry, subject: str) -> str:
    own = registry.request("GET", f"/config/{quote(subject, safe='')}?defaultToGlobal=true")
    return str((own or registry.request("GET", "/config"))["compatibilityLevel"]).lower()
