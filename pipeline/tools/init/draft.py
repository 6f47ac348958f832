"""Drafts the tables that a config lacks, and the columns and ties that its own tables lack."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from pydantic import ValidationError

from pipeline.config.settings import Config
from pipeline.config.tables import OUTBOX_TOPICS, TableSettings, plain_topic
from pipeline.errors import BadUsage
from pipeline.events.names import adjusted, match_columns
from pipeline.source import identity, keys
from pipeline.source.catalog import Relation, SourceColumn
from pipeline.source.connector_settings import SourceTable
from pipeline.tools.init import design, links
from pipeline.tools.init.guessed_keys import singular
from pipeline.tools.init.judge import JoinSampler, Judge, Sampler
from pipeline.tools.init.plumbing import is_ignored
from pipeline.tools.init.proposals import DROP, HASH, KEEP, Proposal, distinct

# As the router delivers them, whatever their types in Postgres.
OUTBOX_TYPES = dict.fromkeys(("id", "aggregate_type", "aggregate_id", "type"), "text") | {
    "payload": "jsonb",
    "created_at": "timestamptz",
}

NAME_ADJUSTMENT = "field.name.adjustment.mode"
FULL_IDENTITY = (
    "and so needs REPLICA IDENTITY FULL. Postgres then writes the whole old row to the WAL at each update and "
    "delete, TOAST values included. Inserts cost no more. A primary key avoids that."
)


@dataclass
class TableDraft:
    name: str
    relation: Relation
    settings: dict[str, Any] = field(default_factory=dict)  # empty for a table that the config has
    columns: dict[str, Proposal] = field(default_factory=dict)
    ties: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    added_settings: dict[str, Any] = field(default_factory=dict)  # for a table that the config has
    soft_delete: str | None = None  # the column for which a `where` is proposed

    def summary(self) -> str:
        rules = Counter(proposal.rule["rule"] for proposal in self.columns.values())
        parts = [f"{count} {rule}" for rule, count in rules.most_common()]
        parts += [f"tied to {tie['table']}" for tie in self.ties]
        return f"{self.name}{':' if self.settings else ' gains'} {', '.join(dict.fromkeys(parts))}"


def is_outbox(relation: Relation) -> bool:
    return relation.columns.keys() >= OUTBOX_TYPES.keys() - {"created_at"} and relation.key == ("id",)


class Uncopyable(BadUsage):
    def __init__(self, relation: Relation, reason: str) -> None:
        super().__init__(f"{relation}: {reason}")
        self.reason = reason


class Drafter:
    """`add` each wanted table, then `finish`. `relations` has them all, since foreign keys lead anywhere.

    Free text and JSON are left pending, unless a person has `reviewed` the column or is going to.
    """

    def __init__(
        self,
        config: Config,
        relations: dict[SourceTable, Relation],
        sample: Sampler,
        sample_join: JoinSampler = lambda *_: {},
        reviewed: Callable[[Relation, str], bool] = lambda *_: True,
    ) -> None:
        self._config = config
        self._relations = relations
        self._sample, self._reviewed = sample, reviewed
        self._judge = Judge(config, relations, sample, sample_join)
        self._links = links.possible_ties(relations)
        self._tables = dict(config.tables)
        self._names = {table.source_table(name): name for name, table in config.tables.items()}
        self._drafts: dict[SourceTable, TableDraft] = {}
        self._subjects = self._judge.subjects

    def add(self, relation: Relation, topic: str = "", held_back: Collection[str] = ()) -> None:
        """Raises BadUsage, with the way out, for a table that cannot be copied. `held_back` get no rule."""
        if name := self._names.get(relation.source):
            table = self._tables[name]
            listed = {*match_columns(table, relation.columns).values(), *held_back}
            draft = TableDraft(name, relation)
            # What an outbox's other columns hold never reaches its topics.
            missing = [] if table.envelope == "outbox" else [c for c in relation.columns if c not in listed]
        else:
            draft = self._new_table(relation, topic)
            missing = [c for c in relation.columns if c in OUTBOX_TYPES or not is_outbox(relation)]
        draft.columns = {column: self._typed(draft, column) for column in missing}
        if draft.settings and (
            order := design.order_by(draft.relation, draft.columns, self._subjects[relation.source])
        ):
            draft.settings["order_by"] = order
        draft.soft_delete = design.soft_delete(draft.relation, draft.columns)
        telling = self._subjects[relation.source].telling
        # `forget` could not follow a tie by a column that is dropped.
        if untied := [name for name, each in draft.columns.items() if name in telling and each.rule == DROP]:
            (draft.settings or draft.added_settings)["not_tied"] = [
                *self._tables[draft.name].not_tied,
                *untied,
            ]
        if mode := self._name_adjustment(draft, from_events=bool(topic)):
            (draft.settings or draft.added_settings)[NAME_ADJUSTMENT] = mode
        self._drafts.setdefault(relation.source, draft)

    def proposal(self, relation: Relation, column: str) -> Proposal:
        """For one column, whatever rule it has now."""
        proposal = self._judge.proposal((relation.source, column))
        if proposal.free_form and not self._reviewed(relation, column):
            return Proposal(DROP, "it can hold anything, so it takes a person to accept it", pending=True)
        return proposal

    def finish(self) -> list[TableDraft]:
        for source, name in self._names.items():
            if relation := self._relations.get(source):
                draft = self._drafts.setdefault(source, TableDraft(name, relation))
                self._tie(draft)
                if draft.settings.get("envelope") == "outbox":
                    self._tie_outbox(draft)
        return [draft for draft in self._drafts.values() if draft.columns or draft.ties]

    def _new_table(self, relation: Relation, topic: str) -> TableDraft:
        schema, table = relation.source
        if objection := self._objection(relation):
            raise Uncopyable(relation, f"{objection}.")
        settings: dict[str, Any] = {"topic": topic or plain_topic(self._config.topic_prefix, relation.source)}
        if is_outbox(relation):
            settings = {
                "envelope": "outbox",
                **({"topic": topic} if topic else {"topic_pattern": OUTBOX_TOPICS}),
            }
        if self._config.postgres.direct:
            settings = {"source": f"{schema}.{table}"} | (
                {"envelope": "outbox"} if is_outbox(relation) else {}
            )
        settings["key"] = list(relation.key)
        parsed = TableSettings.model_validate(
            settings | {"columns": dict.fromkeys(relation.key or self._stored_column(relation), KEEP)}
        )
        for other_name, other in self._tables.items():
            is_alike = other.stream.replace(".", "_") == parsed.stream.replace(".", "_")  # to Kafka, too
            if is_alike and not self._config.postgres.direct:
                raise Uncopyable(
                    relation,
                    f"it would share the topic {parsed.stream} with {other_name}. Rename one of them "
                    "in Postgres, or write its entry by hand and route it with transforms in connect.options.",
                )
        name = self._free_name(relation, parsed)
        if not topic and parsed.source_table(name) != relation.source:
            settings["source"] = f"{schema}.{table}"
        self._tables[name], self._names[relation.source] = parsed, name
        if is_outbox(relation):
            routed = {column: SourceColumn(column, spelled) for column, spelled in OUTBOX_TYPES.items()}
            routed["id"] = (
                relation.columns["id"] if relation.columns["id"].spelled == "uuid" else routed["id"]
            )
            relation = replace(relation, columns=routed)
        return TableDraft(
            name, relation, settings, notes=[f"It has no key, {FULL_IDENTITY}"] * (not relation.key)
        )

    def _stored_column(self, relation: Relation) -> list[str]:
        """Returns the first column that would not be dropped, if there is one."""
        return list(
            islice((name for name in relation.columns if self.proposal(relation, name).rule != DROP), 1)
        )

    def _typed(self, draft: TableDraft, name: str) -> Proposal:
        """Only a new table gets `not null`: the stored rows of another have no value for a new column."""
        end = (draft.relation.source, name)
        column = draft.relation.columns[name]
        fitted = self._judge.fit(end) if column == self._relations[end[0]].columns[name] else design.Fit()
        whole = bool(draft.settings) and name not in draft.relation.key
        return design.with_types(self.proposal(draft.relation, name), column, fitted, may_be_not_null=whole)

    def _name_adjustment(self, draft: TableDraft, *, from_events: bool) -> str | None:
        """Without it, a new column a_b could be taken for "a b" as Avro spells it, and get that one's rule."""
        table, connect = self._tables[draft.name], self._config.connect
        if table.name_adjustment or all(adjusted(name) == name for name in draft.columns):
            return None
        if from_events:  # which have the name as it is
            return "none"
        respelled = any(adjusted(own) != own or own not in draft.relation.columns for own in table.columns)
        if not connect.url or (
            respelled and not draft.settings
        ):  # how its connector spells them is not known
            return None
        mode = connect.options.get(NAME_ADJUSTMENT, "avro" if connect.format == "avro" else "none").lower()
        return mode if mode in ("none", "avro") else None

    def _objection(self, relation: Relation) -> str | None:
        if refused := keys.refusal(relation, relation.key or relation.primary):
            return f"{refused.cause}. {refused.cure}"
        if not (relation.key or self._stored_column(relation)):
            return "it has no key, and every column would be dropped. Write its entry by hand, with key = []"
        if relation.partitioned and not relation.key:
            return (
                "it has no key, so a new partition would have no replica identity, and its updates would fail once "
                "it is published. Give it a primary key. Or write its entry by hand, with key = [], and have "
                "whatever adds a partition set REPLICA IDENTITY FULL on it"
            )
        if relation.unlogged:
            return (
                f"{keys.listed(relation.unlogged)} is unlogged, so Postgres cannot publish it. SET LOGGED "
                "locks and rewrites a table, so plan downtime for it"
            )
        if relation.partitioned and relation.key != relation.primary:
            return (
                "a new partition would have no replica identity, so its updates would fail once it is "
                "published. Give the table a primary key that is not deferrable"
            )
        if relation.row_security:
            return (
                "row security may hide its rows from the user that reads it, and so from a snapshot. Make "
                "a user for the copy with BYPASSRLS, and name it with --role"
            )
        if "." in relation.source[0]:
            return "a dot in a schema's name cannot be told from the one after it. Rename the schema"
        for name in relation.key:
            column = relation.columns[name]
            if not distinct(self._judge.alone((relation.source, name)), column.type):
                why = column.unsent or "it is an array, or may be personal and cannot be hashed"
                return f"{name!r} cannot be a key: {why}. Give the table another primary key"
            if self.proposal(relation, name).pending:
                return f"its key {name!r} is free text. To accept that, run `brew-cdc sync --accept` without --yes"
        if identity.mending_sql(relation, relation.key or None, self._config.publication) is None:
            return " ".join(identity.unmendable(relation, self._config.publication)).rstrip(".")
        return None

    def _free_name(self, relation: Relation, table: TableSettings) -> str:
        """Returns the view's name. Of tables that share a name, none gets it bare: it would pass for them all."""
        schema, name = relation.source
        is_shared = any(
            other[1] == name and other != relation.source and not is_ignored(self._config, other)
            for other in self._relations
        )
        short = name.encode()[:50].decode(errors="ignore")
        for candidate in (
            *[name] * (not is_shared),
            f"{schema}_{name}",
            *(f"{short}_{n}" for n in range(2, len(self._tables) + 3)),
        ):
            try:  # the config knows which names are reserved
                Config(postgres=self._config.postgres, tables=self._tables | {candidate: table})
            except ValidationError:
                continue
            if candidate not in self._tables:
                return candidate
        raise Uncopyable(relation, "another table of the config reads its changes. Write its entry by hand.")

    def _is_new(self, source: SourceTable) -> bool:
        return self._names[source] not in self._config.tables

    def _tie(self, draft: TableDraft) -> None:
        drafted = {source: each.columns for source, each in self._drafts.items()}
        ties, notes = links.drafted_ties(
            self._links, draft.relation.source, self._names, self._tables, drafted
        )
        untied = (draft.settings or draft.added_settings).get("not_tied", ())
        draft.ties += [tie for tie in ties if not set(tie["columns"]).intersection(untied)]
        draft.notes += notes

    def _tie_outbox(self, draft: TableDraft) -> None:
        """An aggregate type that spells a table's name stands for that table."""
        seen = set(self._sample(self._relations[draft.relation.source], "aggregate_type"))
        rules = []
        for source, name in self._names.items():
            key = self._tables[name].key
            if len(key) != 1 or self._tables[name].envelope == "outbox":
                continue
            one = singular(source[1])
            spellings = {one, source[1], one.title().replace("_", ""), one.upper()}
            for spelling in sorted(spellings & seen) if seen else [one]:
                where = {"aggregate_type": spelling}
                draft.ties.append({"table": name, "columns": ["aggregate_id"], "where": where})
                if self._is_new(source):
                    rules.append(self._drafts[source].columns[key[0]].rule["rule"])
                else:
                    rules.append(self._tables[name].columns[key[0]].rule.rule)
        if not seen:
            draft.notes.append("It has no events yet, so the aggregate types of its ties are guesses.")
        if any(rule != "keep" for rule in rules) or (seen and draft.columns["aggregate_id"].rule != KEEP):
            draft.columns["aggregate_id"] = Proposal(HASH, "it holds keys that may be personal")
            if "id" in (paths := draft.columns["payload"].rule.get("paths", {})):
                paths["id"] = "hash"
        elif rules:
            draft.columns["aggregate_id"] = Proposal(KEEP)
