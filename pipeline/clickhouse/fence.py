"""Fences: conditions that ClickHouse checks as an insert begins."""

from collections.abc import Iterable
from typing import NamedTuple


class Fact(NamedTuple):
    """Something that a task believes: an aggregate over these rows has this value."""

    aggregate: str
    rows: str  # what follows FROM
    value: int


def fence(facts: Iterable[Fact]) -> str:
    """A condition: all of them hold. Each scalar subquery costs the server milliseconds, so there is just one."""
    each = [f"SELECT {aggregate} = {value} AS holds FROM {rows}" for aggregate, rows, value in facts]
    return f"(SELECT sum(holds) FROM ({' UNION ALL '.join(each)})) = {len(each)}" if each else "1"
