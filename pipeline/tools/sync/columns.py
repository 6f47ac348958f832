"""Follows a table's columns and its key. A rule belongs to a column's number, and not to its name."""

from collections.abc import Set
from typing import Any

from pipeline.config.tables import type_objection
from pipeline.events.names import match_columns, match_fields
from pipeline.privacy.rules import Drop, Keep
from pipeline.rows.layout import rule_of
from pipeline.source import identity, keys
from pipeline.source.catalog import Relation
from pipeline.source.fingerprint import Column, Fingerprint
from pipeline.tools.init import renames
from pipeline.tools.sync.changes import Drift, Repair
from pipeline.tools.sync.design import by_hand, follow_design
from pipeline.tools.sync.labels import follow_labels
from pipeline.tools.sync.survey import Survey
from pipeline.types.postgres import PgType, widen

_DROPPED = str(Drop())


class Columns:
    """`before` is the baseline if it is of this very table, and not of one that it has replaced."""

    def __init__(
        self, survey: Survey, name: str, relation: Relation, before: Fingerprint | None, drift: Drift
    ) -> None:
        self._survey, self._name, self._relation, self._before = survey, name, relation, before
        self._drift, self._edit = drift, drift.edit
        self._table, self._now = survey.config.tables[name], survey.fingerprints[name]
        self._old = {column.number: column for column in before.columns} if before else {}
        # {Postgres's name: the entry that has its rule, as the config calls it before the edit}
        self._entries = self._matched(list(relation.columns))
        self._old_entries = self._matched([column.name for column in self._old.values()])
        self._meaningless: set[str] = set()  # names under which other values will come than before

    def follow(self) -> None:
        if self._before:
            self._follow_renames()
        elif self._name not in self._survey.baselines:
            self._guess_renames()
        self._follow_drops()
        for column in self._now.columns:
            self._follow(column)
        self._follow_earlier_names()
        self._follow_key()
        self._follow_ties()
        follow_design(self._name, self._table, self._drift, self._dropped())
        for column in self._now.columns:
            if column.labels and (entry := self._entries.get(column.name)):
                old = self._old.get(column.number)
                follow_labels(self._name, self._table, entry, old, column, self._survey.labels, self._drift)
        forgotten_by = self._survey.workers.forgotten_by.get(self._name, ())
        if lost := sorted(self._meaningless.intersection(forgotten_by)):
            self._drift.cures.append(
                f"Its forgotten rows are known by {', '.join(lost)}, so a load would bring them back. Delete "
                f"them in Postgres; then {by_hand(self._name)}"
            )

    def _matched(self, names: list[str]) -> dict[str, str]:
        return {field: own for own, field in match_columns(self._table, names).items()}

    def _rule(self, column: str, entries: dict[str, str]) -> str:
        return str(rule_of(self._table, entries.get(column, "")))

    def _follow_renames(self) -> None:
        pairs = [
            (old, new.name)
            for new in self._now.columns
            if (old := self._old.get(new.number)) and old.name != new.name
        ]
        names_before = {column.name for column in self._old.values()}
        # Where names go round, only the rules tell whether the config has followed already.
        circling = [(old, new) for old, new in pairs if new in names_before and old.name in self._entries]
        followed = all(self._rule(new, self._entries) == old.rule for old, new in circling)
        if not followed and any(self._rule(old.name, self._old_entries) != old.rule for old, _ in circling):
            cure = f"Columns have taken each other's names, and their rules were changed too. So {by_hand(self._name)}"
            self._drift.cures.append(cure)
        moves = {}
        for old, new in pairs:
            reused = new in names_before or old.name in self._relation.columns
            if reused or old.rule != _DROPPED:
                repair = Repair.RELOAD if reused else Repair.COMPARE
                self._drift.note(f"the column {old.name} was renamed to {new}", repair)
            if reused and old.name in self._table.key:
                self._meaningless.add(old.name)
            entry = self._old_entries.get(old.name)
            if (old, new) in circling and followed:
                continue
            if (
                entry
                and entry != self._entries.get(new)
                and (new in names_before or new not in self._entries)
            ):
                moves[new] = entry
            elif not entry and new in names_before and old.rule == _DROPPED:
                self._entries.pop(new, None)  # the rule of the column that had this name
        self._move(moves)

    def _guess_renames(self) -> None:
        fates = renames.fates(self._table, self._relation)
        for old, new in fates.renamed.items():
            self._drift.note(f"the column {old} was renamed to {new}", Repair.COMPARE)
            if isinstance(self._table.columns[old].rule, Keep) and old not in self._table.key:
                self._drift.inherited[new] = new
        self._move({new: old for old, new in fates.renamed.items()})
        for old, candidates in fates.doubtful.items():
            self._drift.cures.append(
                f'If {old} is now {" or ".join(candidates)}, give its entry that name and was = ["{old}"]. '
                "If it was dropped, remove its entry."
            )

    def _move(self, moves: dict[str, str]) -> None:
        self._entries = {
            name: own for name, own in self._entries.items() if own not in moves.values()
        } | moves
        self._edit.renamed = {own: new for new, own in moves.items()}

    def _renamed(self, entry: str) -> str:
        return self._edit.renamed.get(entry, entry)

    def _follow_drops(self) -> None:
        """An entry that never had a column may be waiting for its DDL. A history keeps a dropped column's entry."""
        table, numbers = self._table, {column.number for column in self._now.columns}
        dropped = {c.name for c in self._old.values() if c.number not in numbers and c.rule != _DROPPED}
        for entry, settings in table.columns.items():
            if entry in self._entries.values():
                continue
            if entry in self._relation.columns or entry in table.key:
                self._edit.removed.add(entry)
                self._meaningless |= {entry, *settings.was} if entry in table.key else set()
            elif isinstance(settings.rule, Drop) or settings.history_only:
                continue
            elif table.history:
                if entry in self._dropped():
                    self._drift.note(f"the column {entry} was dropped, and stays in the history alone")
                    self._edit.set(entry, history_only=True)
                else:
                    self._drift.awaited.append(entry)
                continue
            elif self._before and entry not in self._old_entries.values():
                self._drift.awaited.append(entry)
                continue
            elif table.unlisted == "drop":
                self._edit.removed.add(entry)
            else:  # else `unlisted` would decide for the topic's older events
                self._edit.set(entry, rule={"rule": "drop"})
            dropped |= set() if self._before else {entry}
        for name in sorted(dropped - self._relation.columns.keys()):
            if not table.history:
                self._drift.note(f"the column {name} was dropped", Repair.RELOAD)

    def _dropped(self) -> list[str]:
        """The entries that had a column, and have none now."""
        had = set(self._old_entries.values() if self._before else self._table.columns)
        if (live := self._survey.live(self._name)) and self._table.history:
            # An earlier release moved the baseline on past such a drop.
            stored = {*live.lineage.columns, *(field for seen in live.shapes for field in seen.fields)}
            had |= match_fields(self._table, stored).keys()
        return [
            e
            for e in self._table.columns
            if e in self._edit.removed or (e in had and e not in self._entries.values())
        ]

    def _follow(self, column: Column) -> None:
        name, drift, old = column.name, self._drift, self._old.get(column.number)
        entry, source = self._entries.get(name), self._relation.columns[name]
        rule = rule_of(self._table, entry or "")
        if entry is None and self._table.unlisted != "keep":
            known = self._survey.known.columns.get(self._name) if self._survey.known else None
            if not source.unsent and name not in (
                unlisted_at_first(self._survey, self._name) if known is None else known
            ):
                drift.new.append(name)
                drift.note(f"the column {name} is new, and has no rule")
        if isinstance(rule, Drop) or (source.unsent and not entry):
            return
        is_back = entry and not old and self._table.columns[entry].history_only
        if entry and is_back:
            self._edit.set(self._renamed(entry), history_only=None)
        if is_back or (self._before and not old and name in self._old_entries):
            drift.note(f"the column {name} was dropped and added again", Repair.REWRITE)
            if entry and isinstance(rule, Keep) and entry not in self._table.key:
                drift.inherited[name] = self._renamed(entry)
        elif self._before and (not old or old.rule == _DROPPED):
            drift.note(f"the column {name} {'got a rule' if old else 'was added'}", Repair.FILL)
            drift.filled.append(name)
        if old and old.labels.items() - column.labels.items() and old.type == column.type:
            drift.note(f"a label of the enum in the column {name} was renamed", Repair.REWRITE)
        self._follow_type(column, old, entry)
        if entry:
            self._follow_not_null(name, entry)

    def _follow_not_null(self, name: str, entry: str) -> None:
        """A NOT NULL that Postgres gains asks for nothing: older events may still hold NULL."""
        settings, source = self._table.columns[entry], self._relation.columns[name]
        retyped = self._edit.columns.get(self._renamed(entry), {}).get("type")
        if settings.not_null and source.not_null and retyped:
            self._edit.set(self._renamed(entry), type=f"{retyped} not null")
        elif settings.not_null and not source.not_null:
            self._drift.note(f"the column {name} may be NULL now")
            same = source.spelled if source.type == settings.type else str(settings.type)
            self._edit.set(self._renamed(entry), type=retyped or same)

    def _follow_type(self, column: Column, old: Column | None, entry: str | None) -> None:
        source, drift = self._relation.columns[column.name], self._drift
        declared = self._table.columns[entry].type if entry else None
        retyped = old is not None and (old.type, old.modifier) != (column.type, column.modifier)
        files = [
            {oid: part.file for oid, part in each.parts.items()} for each in (self._now, self._before) if each
        ]
        rewritten = retyped and files[0] != files[-1]
        stale = declared is not None and declared != source.type and bool(source.type or retyped)
        if stale and declared and source.type and not retyped:
            stale = not _holds(declared, source.type)
        if not (stale or rewritten or (retyped and declared is None)):
            return
        words = (
            f"the column {column.name} has the type {source.spelled or 'of which Debezium sends nothing'} now"
        )
        drift.note(words, Repair.REWRITE if rewritten else Repair.COMPARE)
        if entry is None:
            return
        if source.type is None or type_objection(self._table.columns[entry].rule, source.type):
            drift.unfit[column.name] = self._renamed(entry)
        elif stale:
            self._edit.set(self._renamed(entry), type=source.spelled)
        if (stale or not declared) and self._table.columns[entry].clickhouse_type:
            self._edit.set(self._renamed(entry), clickhouse_type=None)  # it was fitted to the old values
        if entry in self._table.key and declared and not (source.type and _same_texts(declared, source.type)):
            self._meaningless |= {entry, *self._table.columns[entry].was}

    def _follow_earlier_names(self) -> None:
        """`was` lets the topic's older events be read, but must not name a column that is there."""
        for name, entry in self._entries.items():
            was = self._table.columns[entry].was
            wanted = [*was, entry] if entry in self._edit.renamed else list(was)
            taken = {*self._relation.columns, self._renamed(entry)} - ({name} - {self._renamed(entry)})
            self._meaningless |= taken.intersection(was) - {name}
            if (kept := [each for each in wanted if each not in taken]) != list(was):
                self._edit.set(self._renamed(entry), was=kept or None)

    def _follow_key(self) -> None:
        table, relation, config = self._table, self._relation, self._survey.config
        columns = {entry: name for name, entry in self._entries.items()}
        key = tuple(columns.get(entry, "") for entry in table.key)
        if list(map(self._renamed, table.key)) != list(table.key):
            self._edit.settings["key"] = list(map(self._renamed, table.key))
        numbers = {column.number for column in self._now.columns if column.name in key}
        had = self._before.key if self._before else ()
        moved = bool(had) and set(had) != set(self._now.key)
        once, present = (each.enforcing(numbers) if each else set() for each in (self._before, self._now))
        if set(key) in map(set, [*relation.keys, *relation.deferrable]):
            # Still unique. But Debezium keys its records, and Postgres logs its deletes, by the primary key.
            unlogged = set(key) != keys.record_key(config, relation) and identity.lacking(relation, key, "")
            replaced = bool(unlogged) or (moved and set(had) == numbers)
            outdated = (
                replaced and relation.key == relation.primary and set(relation.key) not in (set(), set(key))
            )
        elif key:
            outdated = bool(relation.key or relation.primary or had or "" in key)
        else:  # it can go on without one that the copy could not use
            outdated = bool(relation.key) and not keys.refusal(relation, relation.key)
        if outdated and table.history and not (relation.key or relation.primary):
            cure = (
                f"A history needs one. Give it a primary key, or set history = false in tables.{self._name}."
            )
            self._drift.note("it has no key any more", cure=cure)
            return
        if outdated:
            key = self._drift.key = relation.key or relation.primary
            self._drift.note(
                f"its key is now {', '.join(key)}" if key else "it has no key any more", Repair.RELOAD
            )
            self._rekey(key)
        elif moved:
            self._drift.note("its primary key was recreated", Repair.COMPARE)
        elif once and present and once.isdisjoint(present) and not self._is_retyped(numbers):
            # Meanwhile two rows may have had one key, and the copy has then lost one of them.
            self._drift.note("its key may not have been unique for a while", Repair.COMPARE)
        if (
            refused := keys.refusal(relation, key)
            if key
            else keys.table_refusal(relation, table.model_copy(update={"key": ()}))
        ):
            self._drift.note(refused.cause, cure=f"{refused.cure}.")

    def _is_retyped(self, numbers: Set[int]) -> bool:
        """Postgres then makes their constraints anew, in the same statement."""
        pairs = (
            (self._old.get(each.number, each), each) for each in self._now.columns if each.number in numbers
        )
        return any((old.type, old.modifier) != (new.type, new.modifier) for old, new in pairs)

    def _rekey(self, key: tuple[str, ...]) -> None:
        self._edit.settings["key"] = [self._renamed(self._entries.get(name, name)) for name in key]
        for name in key:
            entry = self._entries.get(name)
            settings = self._table.columns[entry] if entry else None
            if not (settings and settings.rule.is_distinct() and settings.rule.on_error != "null"):
                self._drift.unfit[name] = self._renamed(entry or name)
        tables = self._survey.config.tables
        by_key = ((name, tie) for name, each in tables.items() for tie in each.ties if not tie.references)
        if tied := dict.fromkeys(name for name, tie in by_key if tie.table == self._name):
            fix = "name the new key's columns" if key else "name the old key's columns in `references`"
            self._drift.cures.append(
                f"The ties of {', '.join(tied)} refer to its old key. Set key in tables.{self._name}, and "
                f"make each tie {fix}."
            )

    def _follow_ties(self) -> None:
        """A tie goes with its column."""
        ties: list[dict[str, Any]] = [
            {"table": tie.table, "columns": list(map(self._renamed, tie.columns))}
            | (
                {"where": {self._renamed(name): value for name, value in tie.where.items()}}
                if tie.where
                else {}
            )
            | tie.model_dump(mode="json", include={"references", "shared"}, exclude_defaults=True)
            for tie in self._table.ties
            if not self._edit.removed.intersection([*tie.columns, *tie.where])
        ]
        named = {name for tie in self._table.ties for name in (*tie.columns, *tie.where)}
        if named & {*self._edit.removed, *self._edit.renamed}:
            self._edit.settings["ties"] = ties or None


def unlisted_at_first(survey: Survey, name: str) -> frozenset[str]:
    """The columns with no rule that the table's first events already had. They were left out on purpose."""
    live = survey.live(name)
    first = min(live.shapes, key=lambda seen: seen.place).fields if live and live.shapes else ()
    return frozenset(first) - set(match_columns(survey.config.tables[name], first).values())


def _holds(declared: PgType, actual: PgType) -> bool:
    """A config may be wider than Postgres, as before a migration. Events with no schema are read by it."""
    same_unit = (declared.precision in (None, 4, 5, 6)) == (actual.precision in (None, 4, 5, 6))
    if declared.family in ("time", "timestamp"):
        return declared.name == actual.name and declared.array == actual.array and same_unit
    return widen(declared, actual) == declared and _same_texts(declared, actual, {"text", "uuid", "json"})


def _same_texts(old: PgType, new: PgType, alike: Set[str] = frozenset({"integer", "text", "uuid"})) -> bool:
    """Whether a value is spelled the same in both types."""
    return {old.family, new.family} <= alike or (old.family, old.scale) == (new.family, new.scale)
