"""What `sync` is going to do, and how that is shown."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pipeline.config.settings import Config
from pipeline.source.setup import printable
from pipeline.tools.init.draft import TableDraft
from pipeline.tools.rebuild.every_table import parents_first
from pipeline.tools.sync.capture import Work
from pipeline.tools.sync.changes import Edit
from pipeline.tools.sync.drift import Inspection

Action = Literal["", "design", "fill", "compare", "load", "drop"]

_TURN_TABLES, _TURN_ROWS = 50, 100_000
_ACTIONS = {
    "design": "Rebuild its views from the stored rows.",
    "fill": "Add the new columns, and backfill them.",
    "compare": "Compare it with Postgres, and repair it if it differs.",
    "load": "Load it from Postgres.",
    "drop": "Remove its entry, and delete its copy.",
}


@dataclass
class Step:
    changes: list[str]
    action: Action = ""
    edits: list[str] = field(default_factory=list)  # of the config, in words
    proposed: list[str] = field(default_factory=list)  # rules
    waits: list[str] = field(default_factory=list)  # for a person
    notes: list[str] = field(default_factory=list)
    rows_to_read: int = 0  # from Postgres, by its statistics

    def lines(self) -> Iterator[str]:
        yield from (f"Config: {edit}." for edit in self.edits)
        yield from (f"Rule for {rule}" for rule in self.proposed)
        if self.action:
            yield f"{_ACTIONS[self.action]} {_cost(self.rows_to_read)}"
        yield from (*self.notes, *self.waits)


@dataclass
class SyncPlan:
    found: Inspection
    steps: dict[str, Step]  # by the table's name in the config; a new table that is left out, by Postgres's
    text: str  # of the config, with its own tables edited
    config: Config  # that, with the new tables
    drafts: list[TableDraft] = field(default_factory=list)  # they are written once they are loaded
    sql: list[str] = field(default_factory=list)
    unready: list[str] = field(default_factory=list)  # the tables that it may concern
    signals: bool = False  # whether it also sets up the signal table
    debezium: str = ""  # the connector's user in Postgres
    attended: bool = False  # whether a person has asked for it
    connectors: list[Work] = field(default_factory=list)
    slot: str = ""  # what the direct source's slot needs
    moves: list[str] = field(default_factory=list)  # tables that go over to the config's source
    troubles: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # which is no drift, and so nothing to do

    @property
    def is_empty(self) -> bool:
        return not (self.steps or self.sql or self.connectors or self.slot or self.troubles)

    @property
    def has_work(self) -> bool:
        return bool(self.sql or self.connectors or self.slot or self.moves) or any(
            s.action or s.edits for s in self.steps.values()
        )

    @property
    def rows_to_read(self) -> int:
        return sum(step.rows_to_read for step in self.steps.values())

    @property
    def workable(self) -> list[str]:
        """The tables that Postgres has as the planned config says, and that it publishes or is going to."""
        seen, drifts = self.found.survey, self.found.tables

        def fits(name: str) -> bool:
            if name not in drifts or name in self.steps or name in self.unready:
                return not (name in drifts and drifts[name].cures)
            return drifts[name].config_fits and seen.fingerprints[name].source not in seen.unpublished

        return list(filter(fits, self.config.tables))

    def turns(self, names: Collection[str]) -> Iterator[list[str]]:
        """Yields those of these tables that need a repair, parents first. Small ones come together, to share a load."""
        turn, rows = list[str](), 0
        for name in parents_first(self.config.tables):
            if (step := self.steps.get(name)) and step.action not in ("", "drop") and name in names:
                if turn and (len(turn) == _TURN_TABLES or rows + step.rows_to_read > _TURN_ROWS):
                    yield turn
                    turn, rows = [], 0
                turn, rows = [*turn, name], rows + step.rows_to_read
        yield from [turn] * bool(turn)

    def restricted(self, names: Collection[str]) -> Config:
        """For the connectors, which must not be given a table that is not published."""
        connect = self.config.connect.model_copy(update={"topic_prefix": self.config.topic_prefix})
        tables = {name: table for name, table in self.config.tables.items() if name in names}
        return self.config.model_copy(update={"tables": tables, "connect": connect})

    def lines(self) -> Iterator[str]:
        for name, step in self.steps.items():
            yield f"{name}: {'; '.join(step.changes)}."
            yield from (f"  {line}" for line in step.lines())
        if sum(bool(step.rows_to_read) for step in self.steps.values()) > 1:
            yield f"Rows to read in all: about {self.rows_to_read:,}."
        if self.sql:
            yield "In Postgres:"
            yield from (f"  {printable(statement)}" for statement in self.sql)
        yield from map(str, self.connectors)
        yield from filter(None, [self.slot])
        yield from self.troubles
        yield from self.advice

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.is_empty,
            "tables": {name: vars(step) for name, step in self.steps.items()},
            "rows_to_read": self.rows_to_read,
            "sql": self.sql,
            "connectors": list(map(str, self.connectors)),
            "slot": self.slot,
            "troubles": self.troubles,
            "advice": self.advice,
        }


def _cost(rows: int) -> str:
    return f"Rows to read: about {rows:,}." if rows else "Rows to read: none."


def edit_words(edit: Edit) -> list[str]:
    words = [f"remove {column}" for column in sorted(edit.removed)]
    words += [f"rename {old} to {new}, with its rule" for old, new in edit.renamed.items()]
    for column, settings in edit.columns.items():
        if spelled := settings.get("type"):
            words.append(f"give {column} the type {spelled}")
        if "clickhouse_type" in settings:
            words.append(f"take out the clickhouse_type of {column}")
        if "history_only" in settings:
            words.append(f"{'set' if settings['history_only'] else 'take out'} history_only of {column}")
        if "rule" in settings:
            words.append(f"give {column} the rule {settings['rule']['rule']}")
        if "was" in settings and column not in edit.renamed.values():
            words.append(f"take a name that is in use again out of the `was` of {column}")
    for name, value in edit.settings.items():
        if name in ("ties", "indexes", "where"):
            words.append(f"make its {name} follow Postgres's names")
        else:
            shown = (", ".join(value) or "[]") if isinstance(value, list) else value
            words.append(f"remove {name}" if value is None else f"set {name} to {shown}")
    return words
