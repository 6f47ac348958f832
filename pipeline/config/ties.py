"""Ties: which rows belong to a row of another table, and are erased with it."""

from collections.abc import Mapping
from datetime import date, time
from typing import Annotated, Any, Protocol, Self

from pydantic import BeforeValidator, Field, model_validator

from pipeline.common.section import Names, Section
from pipeline.types.values import as_text


def _text(value: Any) -> Any:
    """It is read by its column's type later, so `true` and "true" are one."""
    return as_text(value) if isinstance(value, int | float | date | time) else value


class Tie(Section):
    """Rows whose `columns` hold the key of a row of `table`, or its `references`, belong to that row."""

    table: str
    columns: Names = Field(min_length=1)
    where: dict[str, Annotated[str, BeforeValidator(_text)]] = {}
    references: Names = Field((), repr=False)
    # It is that row which points at these, as at an address. They stay while any other row does.
    shared: bool = Field(False, repr=False)

    @model_validator(mode="after")
    def _shared_names_the_pointer(self) -> Self:
        if self.shared and not self.references:
            raise ValueError(
                f"a shared tie needs the columns of {self.table} that point here, "
                'as in references = ["address_id"]'
            )
        return self

    def __repr_args__(self) -> Any:
        """A load resumes by a digest of this text, so an older tie must read as it did."""
        added = [("references", self.references), ("shared", self.shared)] if self.references else []
        return [*super().__repr_args__(), *added]


class _Table(Protocol):
    @property
    def key(self) -> tuple[str, ...]: ...
    @property
    def ties(self) -> tuple[Tie, ...]: ...
    @property
    def columns(self) -> Mapping[str, object]: ...


def refuse_broken_ties(name: str, tables: Mapping[str, _Table]) -> None:
    """Raises ValueError."""
    for tie in tables[name].ties:
        parent = tables.get(tie.table)
        if parent is None or len(tie.references or parent.key) != len(tie.columns):
            ends = "references" if tie.references else "key"
            raise ValueError(
                f"tables.{name}.ties: name a configured table, and one column for each column of its {ends}"
            )
        missing = [repr(each) for each in (*tie.columns, *tie.where) if each not in tables[name].columns]
        missing += [f"{each!r} of {tie.table}" for each in tie.references if each not in parent.columns]
        if missing:
            raise ValueError(f"tables.{name}.ties: the column {missing[0]} has no rule. Give it one")
