"""What has changed in one table, and what that asks of the config and of the copy."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any


class Repair(IntEnum):
    """What a copy needs, from the cheapest. Each also does what those before it do."""

    NOTHING = 0
    FILL = 1  # a column is new to the copy, and may have no values yet
    COMPARE = 2  # rows may differ
    REWRITE = 3  # rows do differ
    RELOAD = 4  # the stored table cannot take them


@dataclass
class Edit:
    """Of a table's entry in the config, in the order in which it is made."""

    removed: set[str] = field(default_factory=set)
    renamed: dict[str, str] = field(default_factory=dict)
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)  # settings to set; None takes one out
    settings: dict[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def set(self, column: str, **settings: Any) -> None:
        self.columns.setdefault(column, {}).update(settings)


@dataclass
class Drift:
    words: list[str] = field(default_factory=list)
    repair: Repair = Repair.NOTHING
    edit: Edit = field(default_factory=Edit)
    cures: list[str] = field(default_factory=list)  # what a person must do first
    filled: list[str] = field(default_factory=list)  # for FILL. These lists have Postgres's names.
    new: list[str] = field(default_factory=list)  # they have no rule
    awaited: list[str] = field(default_factory=list)  # entries of the config that never had a column
    # {column: its name in the config}. Its rule cannot serve any more, or is a keep that was meant for another.
    unfit: dict[str, str] = field(default_factory=dict)
    inherited: dict[str, str] = field(default_factory=dict)
    replaced: set[str] = field(default_factory=set)  # those of the inherited that are surely other columns
    key: tuple[str, ...] = ()  # if it is another than the config's
    gone: bool = False
    halted: bool = False  # by something that only a load ends
    unsent: bool = False  # some changes do not reach Kafka now
    uncaptured: bool = False  # whole changes do not, and not just some columns
    moves: bool = False  # the config has it go over to the other source
    ahead: bool = False  # its stored lsns would beat new changes, so equal rows prove nothing

    def note(self, words: str, repair: Repair = Repair.NOTHING, cure: str = "") -> None:
        self.words.append(words)
        self.repair = max(self.repair, repair)
        self.cures += [cure] * bool(cure)

    @property
    def config_fits(self) -> bool:
        """Only then may the baseline move on, since it alone tells which rule belongs to which column."""
        return not (self.edit or self.cures or self.unfit or self.inherited or self.key or self.ahead)
