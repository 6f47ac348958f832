"""The log of erasures: when, on whose request, and how many rows. It names nobody."""

import re
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pipeline.clickhouse.failures import Missing
from pipeline.clickhouse.server import Server
from pipeline.errors import BadUsage
from pipeline.tools.erasure.request import Person

TABLE = "erasures__0"
MAX_REASON = 500

_ADDRESS = re.compile(r"\S@[\w-]+\.\w")
_ADVICE = "Give a reference, such as a ticket's number."


class Erasure(NamedTuple):
    run: str
    at: str
    reason: str
    table: str
    removed: dict[str, int]
    untied: list[str]
    finished: bool = False


def checked_reason(reason: str, people: Iterable[Person]) -> str:
    """The log outlives the erasure, so it must not take what was to be erased."""
    reason = " ".join(reason.split())
    if len(reason) > MAX_REASON or not reason.isprintable():
        raise BadUsage(f"--reason takes up to {MAX_REASON} printable characters. {_ADVICE}")
    folded, digits = reason.casefold(), re.sub(r"[\s().-]", "", reason)
    for value in (value.strip().casefold() for person in people for value in person.values.values()):
        number = re.sub(r"[\s().+-]", "", value)
        # A short number may well be the ticket's too.
        if number.isdigit():
            named = len(number) > 6 and number in digits
        else:
            named = (
                len(value) > 2
                and value in folded
                and bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", folded))
            )
        if named:
            raise BadUsage(f"--reason names the person, and the log keeps it for good. {_ADVICE}")
    if _ADDRESS.search(reason):
        raise BadUsage(f"--reason has an email address, and the log keeps it for good. {_ADVICE}")
    return reason


def begin(server: Server, reason: str, table: str, removed: dict[str, int], untied: list[str]) -> Erasure:
    at = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f")
    begun = Erasure(uuid.uuid4().hex, at, reason, table, removed, untied)
    server.insert(TABLE, [begun._asdict()])
    return begun


def finish(server: Server, begun: Erasure, removed: dict[str, int]) -> None:
    server.insert(TABLE, [begun._replace(removed=removed, finished=True)._asdict()])


def read(server: Server) -> list[dict[str, Any]]:
    """Oldest first."""
    try:
        return server.query(
            "SELECT formatDateTime(e.at, '%Y-%m-%dT%H:%i:%S+00:00') AS at, reason, table, removed, untied, "
            f"toBool(finished) AS finished FROM {server.table(TABLE)} AS e FINAL ORDER BY e.at"
        )
    except Missing:
        return []


def as_lines(erasures: list[dict[str, Any]]) -> list[str]:
    def line(each: dict[str, Any]) -> str:
        counts = ", ".join(f"{count:,} of {table}" for table, count in each["removed"].items()) or "no rows"
        parts = [each["at"], each["reason"] or "(no reason given)", counts]
        parts += ["from an imported list"] * (not each["table"])
        parts += [f"not searched: {', '.join(each['untied'])}"] * bool(each["untied"])
        return "  ".join(parts + ["INTERRUPTED: it must be run again"] * (not each["finished"]))

    return [line(each) for each in erasures] or ["No erasure is logged."]
