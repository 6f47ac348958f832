"""What a change of a topic's value schema would do to its ClickHouse table."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pipeline.compatibility.resolution import written_field
from pipeline.compatibility.schema import Node, Schema
from pipeline.config.tables import ColumnSettings, TableSettings, type_objection
from pipeline.privacy.rules import Keep
from pipeline.types.postgres import PgType
from pipeline.types.wire import Wire, avro_branch, from_avro

# What ExtractNewRecordState adds to a row starts with this.
_ADDED_BY_DEBEZIUM = "__"


class Effect(NamedTuple):
    column: str
    change: Literal["added", "dropped", "renamed", "widened", "retyped", "nullable"]
    effect: str
    halts: bool = False


def effects(old: Schema, new: Schema, settings: TableSettings | None) -> list[Effect]:
    """Without settings, every column counts as kept."""
    return list(_Migration(old, new, settings).effects())


def _columns(schema: Schema) -> dict[str, Node]:
    """The row's fields: those of an envelope's `after`, else of the record itself."""

    def fields(written: object) -> dict[str, Node]:
        return {field["name"]: field for field in avro_branch(written, schema.named).get("fields", ())}

    outer = fields(schema.root)
    if "after" in outer and (row := fields(outer["after"]["type"])):
        return row
    return {name: field for name, field in outer.items() if not name.startswith(_ADDED_BY_DEBEZIUM)}


class _Migration:
    def __init__(self, old: Schema, new: Schema, settings: TableSettings | None) -> None:
        self._old, self._new = old, new
        self._before, self._after = _columns(old), _columns(new)
        self._listed = settings.columns if settings else {}
        self._key = settings.key if settings else ()
        self._unlisted = settings.unlisted if settings else "keep"

    def effects(self) -> Iterator[Effect]:
        origins = {name: self._origin(field) for name, field in self._after.items()}
        added = [name for name, origin in origins.items() if origin is None]
        dropped = [name for name in self._before if name not in origins.values()]
        unlisted = [name for name in added if not self._setting(name)]
        for name in dropped:
            yield self._dropped(name, unlisted)
        for name, origin in origins.items():
            if origin is None:
                yield self._added(name)
            else:
                yield from self._changed(origin, name)

    def _setting(self, field: str) -> tuple[str, ColumnSettings] | None:
        """The configured column that a field fills."""
        return next(((name, c) for name, c in self._listed.items() if field == name or field in c.was), None)

    def _origin(self, field: Node) -> str | None:
        """A new field's name in the old schema."""
        if field["name"] in self._before:
            return str(field["name"])
        setting = self._setting(field["name"])
        known_as = [*field.get("aliases", ()), *((setting[0], *setting[1].was) if setting else ())]
        vanished = {name: old for name, old in self._before.items() if name not in self._after}
        origin = written_field(field | {"aliases": known_as}, vanished)
        return origin["name"] if origin else None

    def _is_stored(self, setting: tuple[str, ColumnSettings] | None) -> bool:
        return setting[1].rule.rule != "drop" if setting else self._unlisted == "keep"

    def _added(self, name: str) -> Effect:
        setting = self._setting(name)
        if not setting and self._unlisted == "halt":
            return Effect(name, "added", "it has no rule, so the table halts. Give it one first", halts=True)
        if not self._is_stored(setting):
            return Effect(name, "added", "it is left out" + ("" if setting else " until it has a rule"))
        column = setting[1] if setting else None
        wire = from_avro(self._after[name]["type"], self._new.named)
        declared = column.type if column else None
        source = wire.type_beside(declared, declared=True) if declared else wire.natural
        if source is None or (column and type_objection(column.rule, source)):
            return self._incompatible(name, "added", f"{wire.natural} does not suit its entry in the config")
        stored = self._stored_type(name, column, source)
        return Effect(name, "added", f"a new column of type {stored}, empty in the rows already there")

    def _dropped(self, name: str, appearing: list[str]) -> Effect:
        setting = self._setting(name)
        if not self._is_stored(setting):
            return Effect(name, "dropped", "nothing: it was left out")
        if setting and appearing:
            advice = (
                f'If so, name its entry {appearing[0]} and add was = ["{name}"]; if not, give that a rule'
            )
            effect = f"the table halts, since this looks like a rename to {appearing[0]}. {advice}"
            return Effect(name, "dropped", effect, halts=True)
        if setting and setting[0] in self._key:
            return self._incompatible(name, "dropped", "it is part of the key")
        return Effect(name, "dropped", "the column stays, and is NULL in rows written from then on")

    def _changed(self, origin: str, name: str) -> Iterator[Effect]:
        setting = self._setting(name) or self._setting(origin)
        if not self._is_stored(setting):
            return
        if origin != name:
            column = setting[0] if setting else origin
            yield Effect(name, "renamed", f"it was {origin}; the column {column} keeps its values")
        before, after = self._before[origin]["type"], self._after[name]["type"]
        wires = from_avro(before, self._old.named), from_avro(after, self._new.named)
        if wires[0] != wires[1]:
            yield self._retyped(name, setting, *wires)
        if _is_nullable(after) and not _is_nullable(before):
            effect = (
                "a NULL array is stored as empty" if wires[1].array else "nothing: NULL is stored as NULL"
            )
            yield Effect(name, "nullable", effect)

    def _retyped(self, name: str, setting: tuple[str, ColumnSettings] | None, old: Wire, new: Wire) -> Effect:
        column_name, column = setting or (name, None)
        declared = column.type if column else None
        was = (old.type_beside(declared, declared=True) if declared else None) or old.natural
        becomes = new.type_beside(was, declared=declared is not None)
        types = f"{old.natural} to {new.natural}"
        if becomes is None or (column and type_objection(column.rule, becomes)):
            return self._incompatible(name, "retyped", f"one column cannot go from {types}")
        before, after = (self._stored_type(column_name, column, source) for source in (was, becomes))
        if before == after:
            return Effect(name, "retyped", f"{types}; the column stays {before}")
        if column_name in self._key:
            return self._incompatible(name, "retyped", f"a key column cannot go from {before} to {after}")
        return Effect(name, "widened", f"{types}; the column goes from {before} to {after}")

    def _stored_type(self, name: str, column: ColumnSettings | None, source: PgType) -> str:
        made = (column.rule if column else Keep()).output(source.element)
        return PgType(made.name, made.precision, made.scale, source.array).clickhouse(key=name in self._key)

    @staticmethod
    def _incompatible(name: str, change: Literal["added", "dropped", "retyped"], why: str) -> Effect:
        cure = "Correct the config, then run `brew-cdc rebuild`"
        return Effect(name, change, f"the table halts: {why}. {cure}", halts=True)


def _is_nullable(written: object) -> bool:
    return isinstance(written, list) and "null" in written
