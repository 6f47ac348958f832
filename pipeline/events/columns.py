"""Changes of one shape, column by column: the form in which they are anonymized."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Self

from pipeline.events.changes import Change

Getter = Callable[[str], Callable[[Any], Any]]  # for a field's name, what takes its value from a row


@dataclass
class Columns:
    rows: list[Any]
    getter: Getter
    ops: list[str]
    offsets: list[int]
    lsns: list[int]
    microseconds: list[int]  # needed only for a table with history
    epochs: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, changes: list[Change], *, timed: bool) -> Self:
        return cls(
            [change.row for change in changes],
            itemgetter,
            [change.op for change in changes],
            [change.offset for change in changes],
            [change.lsn for change in changes],
            [change.microseconds for change in changes] if timed else [],
            [change.epoch for change in changes],
            [change.position for change in changes],
        )

    def values(self, field: str) -> list[Any]:
        return list(map(self.getter(field), self.rows))
