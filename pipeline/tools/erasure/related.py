"""Tables that look related to a person's rows, and that no tie leads to."""

from typing import NamedTuple

from pipeline.config.settings import Config
from pipeline.tools.erasure.forget import reachable
from pipeline.tools.init.personal import words


class Untied(NamedTuple):
    table: str
    why: str

    def __str__(self) -> str:
        return f"{self.table}: {self.why}"


def untied(config: Config, tables: list[str]) -> list[Untied]:
    return [
        Untied(name, f"its {column} looks like a key of {parent}")
        for parent in reachable(config, tables)
        for name, table in config.tables.items()
        for column in table.columns
        if name != parent
        and words(column) == f"{words(parent).removesuffix('s')}_id"
        and not any(column in tie.columns for tie in table.ties)
    ]
