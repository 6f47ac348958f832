"""One table's changes from the slot, from pgoutput's texts to anonymized rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from pipeline.clickhouse.target import Target
from pipeline.debezium.order import Order
from pipeline.debezium.result import Result
from pipeline.errors import Halt
from pipeline.events.batch import ChangeBatch, Stop
from pipeline.events.names import match_columns
from pipeline.privacy.pseudonyms import fingerprint
from pipeline.rows.evolution import Evolved, Shape, learned
from pipeline.rows.forgotten import Move, last_place
from pipeline.rows.plan import LeftOut, Replacement, RowPlan, Truncate
from pipeline.rows.suppression import place_of
from pipeline.rows.toast import without_lone_announcements
from pipeline.source.attributes import attributes_of
from pipeline.source.columns import with_attributes
from pipeline.source.connection import SharedConnection
from pipeline.source.forms import Attribute
from pipeline.source.pgoutput import INSERT, TRUNCATE, Changes, Relation
from pipeline.source.printed import as_selected, select_again
from pipeline.source.row_changes import Rows, change_columns, split, whole_rows
from pipeline.source.row_forms import RowForms
from pipeline.worker.direct.unsent import UnsentValues

_FIRST_NUMBER = 2**62  # changes are numbered from here, above every lsn that a dead letter can have
_MOST_RELATIONS = 64


class _Plans(NamedTuple):
    """For the changes of one form of the table."""

    forms: RowForms
    deletes: RowPlan
    unlisted: list[str]


class SlotTransformer:
    def __init__(self, target: Target, epoch: int, postgres: SharedConnection) -> None:
        self._policy, self._layout, self._epoch = target.policy, target.layout, epoch
        self._table = target.config.tables[self._layout.table]
        self._ask: Callable[..., Any] = partial(postgres.run, target.config.dsn())
        self._unsent = UnsentValues(target, postgres)
        self._secret = fingerprint(target.policy.pseudonym)
        self._plans: dict[Relation, _Plans] = {}
        self._next = _FIRST_NUMBER

    def transform(self, runs: Sequence[Changes], end: int) -> Result:
        """All transactions before `end` are whole. Raises Evolved, or Stop with the lsn of a change."""
        result = Result(Order([], self._epoch, high=end), {}, Counter(), sum(map(len, runs)))
        for changes in runs:
            if len(whole := changes.microseconds[changes.commits < end]):
                result.latest, result.latest_is_commit = int(whole[-1]), True
            if len(changes := self._not_loaded(changes, result)):
                try:
                    (self._add_events if self._table.envelope == "outbox" else self._add)(changes, result)
                except Halt as halt:
                    raise Stop(int(changes.lsns[0]), halt) from None
                except Stop as stop:  # it has the change's number
                    raise Stop(int(changes.lsns[stop.offset - self._next]), stop.halt) from None
                self._next += len(changes)
        if result.skipped["forgotten"]:
            result.rows = without_lone_announcements(result.rows)
        return result

    def key_changes(self, changes: Changes) -> Iterator[Move]:
        """Yields those among changes that are not to be stored, whatever other columns the table had then."""
        fields = match_columns(self._table, [field.name for field in changes.relation.fields])
        if changes.kinds[0] == TRUNCATE or not fields.keys() >= set(self._table.key):
            return
        key = [fields[name] for name in self._table.key]
        parts = split(changes, key, key, self._epoch, self._next)
        if parts.old_keys and parts.new_keys:
            forms = RowForms(self._table, self._policy, self._attributes(changes.relation))
            if not any(column.name in self._table.key for column in forms.unreadable):
                plan = forms.plan(self._table.key, self._policy, delete=True)
                yield from self._moves(plan, *(self._batch(forms, plan, each) for each in parts[2:] if each))

    def _attributes(self, relation: Relation) -> dict[str, Attribute]:
        found: dict[str, Attribute] = self._ask(
            partial(attributes_of, columns=[field[:3] for field in relation.fields])
        )
        return found

    def _not_loaded(self, changes: Changes, result: Result) -> Changes:
        """Skips what a load's first snapshot saw. Every later change is applied, so later snapshots do not count."""
        for cut in self._layout.cuts[:1]:
            if self._epoch <= cut.epoch and changes.commits[0] < cut.after:
                facts = zip(
                    *(n.tolist() for n in (changes.commits, changes.xids, changes.microseconds)), strict=True
                )
                seen = np.array([cut.saw("u", self._epoch, *each) for each in facts])
                result.skipped += Counter(loaded=int(seen.sum()))
                return changes.where(~seen)
        return changes

    def _add(self, changes: Changes, result: Result) -> None:
        if changes.kinds[0] == TRUNCATE:
            if not self._layout.truncated:
                raise Evolved(replace(self._layout, truncated=True))
            result.truncates.append(
                Truncate(self._epoch, int(changes.lsns[0]), self._next, int(changes.microseconds[0]))
            )
            return
        forms, deletes, unlisted = self._plans_for(changes)
        fields, key = (
            [forms.attributes[name].name for name in own] for own in (forms.forms, self._table.key)
        )
        if not key:
            for each in whole_rows(changes, fields, self._epoch, self._next):
                self._convert(forms.row_plan, self._batch(forms, forms.row_plan, each), result)
            result.unlisted.update(dict.fromkeys(unlisted, len(changes)))
            return
        parts = split(changes, fields, key, self._epoch, self._next)
        if rows := parts.upserts:
            batch = self._batch(forms, forms.row_plan, rows)
            outcome = self._convert(
                forms.row_plan, batch, result, self._unsent.read(forms, rows, batch, result)
            )
            result.unlisted.update(dict.fromkeys(unlisted, len(batch)))
            if tied := outcome.newly_tied(batch):
                result.rows.append(deletes.convert(batch.as_deletes(tied))[0])
        keys = [self._batch(forms, deletes, rows) for rows in parts.of_keys]
        for batch in keys:
            self._convert(deletes, batch, result)
        if parts.old_keys and any(check.by == "key" for check in self._policy.checks):
            result.moves += self._moves(deletes, *keys[-2:])
        if ends := forms.row_plan.new_ends | deletes.new_ends:
            raise Evolved(replace(self._layout, infinite_ends=ends | self._layout.infinite_ends))

    def _add_events(self, changes: Changes, result: Result) -> None:
        """Only an insert into an outbox is an event. It has what Debezium's router would have passed on."""
        if not len(changes := changes.where(changes.kinds == INSERT)):
            return
        read = changes.new_rows(self._table.columns)
        values = {
            name: read[name].texts.to_pylist() if name in read else [None] * len(changes)
            for name in self._table.columns
        }
        values["created_at"] = (changes.microseconds // 1000).tolist()
        batch = ChangeBatch(
            change_columns(changes, b"c" * len(changes), self._epoch, self._next), values.__getitem__
        )
        shape = Shape(self._table, tuple(values), None, delete=False)
        if (layout := learned(self._layout, shape, batch, self._secret)) != self._layout:
            raise Evolved(layout)
        self._convert(RowPlan(shape, self._policy, from_events=False), batch, result)

    def _plans_for(self, changes: Changes) -> _Plans:
        """Raises Evolved or Halt where the stored table cannot take these changes as it is."""
        if (relation := changes.relation) not in self._plans:
            attributes = self._attributes(relation)
            names = {field: name for name, field in match_columns(self._table, attributes).items()}
            by_name = {names.get(field, field): each for field, each in attributes.items()}
            first = ChangeBatch(
                change_columns(changes, b"c" * len(changes), self._epoch, self._next), lambda _: []
            )
            if (
                layout := with_attributes(self._layout, self._table, by_name, first, self._secret)
            ) != self._layout:
                raise Evolved(layout)
            forms = RowForms(self._table, self._policy, attributes)
            self._refuse_other_key(relation, forms)
            self._plans = dict(list(self._plans.items())[-_MOST_RELATIONS:])
            deletes = forms.plan(self._table.key, self._policy, delete=True)
            self._plans[relation] = _Plans(
                forms, deletes, [field for field in attributes if field not in names]
            )
        return self._plans[relation]

    def _refuse_other_key(self, relation: Relation, forms: RowForms) -> None:
        """Postgres reports deletes and key changes by the replica identity, so that must hold the whole key."""
        logged = [field.name for field in relation.fields if field.identifies]
        if logged and not {forms.attributes[name].name for name in self._table.key} <= set(logged):
            cause = (
                f"The source's key is {', '.join(logged)}, and the config's is {', '.join(self._table.key)}."
            )
            raise Halt("key-differs", cause, "Run `brew-cdc sync`.")

    def _batch(self, forms: RowForms, plan: RowPlan, rows: Rows) -> ChangeBatch:
        fields = {name: rows.fields[forms.attributes[name].name] for name in plan.shape.fields}
        selected = {
            name: as_selected(own.texts, forms.attributes[name], forms.forms[name])
            for name, own in fields.items()
        }

        @cache
        def values(name: str) -> list[Any]:
            if printed := selected[name]:
                return forms.encoded(name, printed.values())
            again = partial(
                select_again,
                texts=fields[name].texts,
                attribute=forms.attributes[name],
                form=forms.forms[name],
            )
            return forms.encoded(name, self._ask(again))

        return ChangeBatch(
            rows.columns,
            values,
            printed={
                name: own.texts for name, own in selected.items() if own and not forms.forms[name].encode
            },
            unchanged={
                n: np.flatnonzero(own.unchanged).tolist() for n, own in fields.items() if own.unchanged.any()
            },
            respelled=rows.moves,  # such as 1.0 to 1.00, where the insert must win
        )

    def _convert(
        self,
        plan: RowPlan,
        batch: ChangeBatch,
        result: Result,
        replacements: dict[str, Replacement] | None = None,
    ) -> LeftOut:
        rows, outcome = plan.convert(batch, replacements)
        result.rows.append(rows)
        result.matches += outcome.matches
        result.skipped += Counter(forgotten=len(outcome.forgotten))
        result.unusable |= {batch["_lsn"][index].as_py(): why for index, why in outcome.failures.items()}
        return outcome

    def _moves(self, plan: RowPlan, old_keys: ChangeBatch, new_keys: ChangeBatch) -> Iterator[Move]:
        """Yields the key changes, so that a forgotten row can be followed to its new key."""
        for index, (lsn, commit) in enumerate(old_keys.tuples("_lsn", "_commit")):
            old, new = (
                plan.screen.known(
                    self._table.key, {n: own.values(n)[index] for n in self._table.key}.__getitem__
                )
                for own in (old_keys, new_keys)
            )
            if old and new and old.stored != new.stored:
                place = place_of(self._epoch, lsn, commit)
                yield Move(old, new, last_place(self._epoch, commit, place), place)
