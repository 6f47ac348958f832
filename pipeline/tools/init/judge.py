"""Chooses each column's rule: by the column alone, then with its foreign keys, then with the copies of its values."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from pipeline.config.settings import Config
from pipeline.config.tables import ColumnSettings, type_objection
from pipeline.events.names import match_columns
from pipeline.privacy.rules import Drop, Hash, reveals
from pipeline.source.catalog import ForeignKey, Relation
from pipeline.source.connector_settings import SourceTable
from pipeline.tools.init import design, links, personal
from pipeline.tools.init.copies import Copy, Place, Sample, Sampled, find_copies
from pipeline.tools.init.documents import Path, json_family, json_fields
from pipeline.tools.init.links import End
from pipeline.tools.init.proposals import DROP, HASH, KEEP, Proposal, Rule, distinct, path_rule, propose
from pipeline.tools.init.subjects import subjects

Sampler = Callable[[Relation, str], Sequence[Any]]
# The values of some rows that a foreign key joins, by column. Separate samples of large tables would not meet.
JoinSampler = Callable[[Relation, ForeignKey, Relation], Mapping[End, Sequence[Any]]]

_PSEUDONYMS = ("hash", "email", "phone")


class Judge:
    """`relations` has every table, since foreign keys lead anywhere. Values are compared `among` some, or all."""

    def __init__(
        self,
        config: Config,
        relations: Mapping[SourceTable, Relation],
        sample: Sampler,
        sample_join: JoinSampler = lambda *_: {},
        among: Collection[SourceTable] | None = None,
    ) -> None:
        self._relations, self._sample, self._sample_join = relations, sample, sample_join
        self._tables = {table.source_table(name): table for name, table in config.tables.items()}
        self._among = [source for source in relations if among is None or source in among]
        self._linked = links.linked_columns(relations.values())
        self.subjects = subjects(relations)
        self._proposals: dict[End, Proposal] = {}
        self._fits: dict[End, design.Fit] = {}
        self._samples: dict[End, dict[Path, Sample]] = {}
        self._personal_paths: set[Place] = set()

    def proposal(self, end: End) -> Proposal:
        """For one column, whatever rule it has now."""
        proposal = self._agreed(end, self._with_copies)
        if proposal.rule == HASH and (fold := self._fold(end)):
            return proposal._replace(rule=HASH | {"fold": fold})
        if proposal.rule == KEEP and end in self._linked and (fold := self._fold(end)):
            return proposal._replace(rule={"rule": "fold", "fold": fold}, why="so that every spelling joins")
        return proposal

    def fit(self, end: End) -> design.Fit:
        self.alone(end)
        return self._fits[end]

    def alone(self, end: End) -> Proposal:
        """By this column's own name and values."""
        if end not in self._proposals:
            relation, subject = self._relations[end[0]], self.subjects[end[0]]
            column = relation.columns[end[1]]
            values = self._sample(relation, column.name)
            self._proposals[end] = self._fit_for_key(
                end, self._as_in_namesakes(end, propose(column, values, subject))
            )
            self._fits[end] = design.fit(relation, column, values, subject)
            leaves = self._leaves(end, values)
            self._samples[end] = {path: Sample.of(its) for path, its in leaves.items()}
            for path, its in leaves.items():
                hint = path and personal.hint(path[-1], json_family(its), its, subject.inside(column.name))
                if hint and hint.certain:
                    self._personal_paths.add(Place(*end, path))
        return self._proposals[end]

    @cached_property
    def copies(self) -> dict[Place, Copy]:
        """The kept columns and paths that hold a hidden one's values. This samples every column."""
        found = {
            each.place: each
            for source in self._among
            for column in self._relations[source].columns
            for each in self._sampled((source, column))
        }
        for relation in map(self._relations.__getitem__, self._among):
            for reference in (each for each in relation.foreign_keys if each.parent in self._among):
                for end, values in self._sample_join(
                    relation, reference, self._relations[reference.parent]
                ).items():
                    for path, its in self._leaves(end, values).items():
                        if each := found.get(Place(*end, path)):
                            each.samples.append(Sample.of(its))
        kept = [each for each in found.values() if each.rule == "keep"]
        return find_copies([each for each in found.values() if each.rule != "keep"], kept, self.subjects)

    def _as_in_namesakes(self, end: End, own: Proposal) -> Proposal:
        """A new table, such as a tenant's, also hides what the config hides in those of its name in other schemas."""
        hidden = {} if end[0] in self._tables else dict(self._hidden_in_namesakes(end))
        if not hidden or own.rule == DROP:
            return own
        rule, *others = hidden.values()
        if any(other != rule for other in others):
            rule = DROP
        elif reveals(rule["rule"]) and own.rule["rule"] not in ("keep", rule["rule"]):
            if not reveals(own.rule["rule"]):
                return own
            rule = DROP  # each of the two may show what the other hides
        why = f"as in {'.'.join(next(iter(hidden)))}"
        return Proposal(rule, why, free_form=own.free_form and reveals(rule["rule"]))

    def _hidden_in_namesakes(self, end: End) -> Iterator[tuple[SourceTable, Rule]]:
        kind = self._relations[end[0]].columns[end[1]].type
        for source, table in self._tables.items():
            if (
                source[1] == end[0][1]
                and source in self._relations
                and end[1] in self._relations[source].columns
            ):
                settings = self._settings((source, end[1]))
                if not settings:
                    yield from [(source, DROP)] * (table.unlisted == "drop")
                elif settings.rule.rule not in ("keep", "fold"):
                    fits = kind and not type_objection(settings.rule, kind)
                    yield source, _as_configured(settings) if fits else DROP

    def _leaves(self, end: End, values: Sequence[Any]) -> dict[Path, Sequence[Any]]:
        kind = self._relations[end[0]].columns[end[1]].type
        if not kind or kind.family != "json":
            return {(): values}
        named = self.alone(end).rule.get("paths", ())
        rare = {path: its for path, its in json_fields(values, any_name=True) if ".".join(path) in named}
        return {**dict(json_fields(values)), **rare}

    def _sampled(self, end: End) -> Iterator[Sampled]:
        """Its values under the config's rule, or else the proposed one. Some are hidden for no secret of their own."""
        own, table, settings = self.alone(end), self._tables.get(end[0]), self._settings(end)
        rule, doubt = self._agreed(end, self.alone).rule, own.doubt
        if settings:
            chosen = _as_configured(settings)
            doubt = own.rule == KEEP if chosen == DROP else doubt and chosen["rule"] == rule["rule"]
            rule = rule if settings.is_pending else chosen
        elif table and table.unlisted == "keep":
            rule = KEEP
        # The column that it refers to speaks for a reference. An outbox has the keys of every table.
        speaks = self._linked.get(end, [end])[0] == end and not (table and table.envelope == "outbox")
        for path, sample in self._samples[end].items():
            place, name = Place(*end, path), path_rule(KEEP if rule["rule"] == "fold" else rule, path)
            # A payload is left out whole, with whatever harmless values it quotes.
            quoted = path and name == "drop" and place not in self._personal_paths
            if sample.values and (name == "keep" or (speaks and not quoted)):
                yield Sampled(place, name, doubt and not path, [sample])

    def _settings(self, end: End) -> ColumnSettings | None:
        if not (table := self._tables.get(end[0])):
            return None
        entries = {name: own for own, name in match_columns(table, self._relations[end[0]].columns).items()}
        return table.columns.get(entries.get(end[1], ""))

    def _with_copies(self, end: End) -> Proposal:
        proposal = self.alone(end)
        for path, sample in self._samples[end].items():
            kept = sample.values and path_rule(proposal.rule, path) == "keep"
            if kept and (copy := self.copies.get(Place(*end, path))):
                proposal = self._fit_for_key(end, self._hiding(proposal, end, path, copy))
        return proposal

    def _hiding(self, proposal: Proposal, end: End, path: Path, copy: Copy) -> Proposal:
        """Under the original's pseudonym where that is possible, so that the two still join."""
        kind, original = self._relations[end[0]].columns[end[1]].type, copy.original
        rule = DROP
        if copy.whole and original.rule in _PSEUDONYMS and kind and kind.family in Hash.families:
            rule = {"rule": "email"} if (original.rule, kind.family) == ("email", "text") else HASH
        if not path:
            rule = DROP if proposal.rule["rule"] == "json" else rule
            return Proposal(rule, copy.evidence, doubt=original.doubt or not copy.certain)
        paths = proposal.rule["paths"] | {".".join(path): rule["rule"]}
        why = f"{proposal.why}; at {'.'.join(path)} {copy.evidence}"
        return proposal._replace(rule=proposal.rule | {"paths": paths}, why=why)

    def _fit_for_key(self, end: End, proposal: Proposal) -> Proposal:
        relation = self._relations[end[0]]
        return (end[1] in relation.key and distinct(proposal, relation.columns[end[1]].type)) or proposal

    def _agreed(self, end: End, judged: Callable[[End], Proposal]) -> Proposal:
        """One rule for all the ends of a foreign key, or joins would find nothing."""
        relation = self._relations[end[0]]
        kind, group = relation.columns[end[1]].type, self._linked.get(end)
        if not group or kind is None or self._stands_apart(end):
            return judged(end)
        group = [member for member in group if not self._stands_apart(member)]
        for source, column in group:
            table = self._tables.get(source)
            settings = table.columns.get(column) if table else None
            if not settings or kind.family not in settings.rule.accepted():
                continue
            if isinstance(settings.rule, Drop) and (source, column) != group[0]:  # it only gave up a join
                continue
            if settings.rule.is_distinct() or end[1] not in relation.key:
                return Proposal(_as_configured(settings), f"as {source[1]}.{column}")
            return Proposal(
                HASH, f"a key cannot be {settings.rule}: to join, make {source[1]}.{column} hash too"
            )
        proposals = list(map(judged, group))
        # The first is referred to. The others hold its values, so what is known of it holds for them.
        doubted = [
            proposal
            for place, proposal in enumerate(proposals)
            if proposal.rule != KEEP and (place == 0 or not proposal.unknown)
        ]
        if not doubted:
            return Proposal(KEEP, free_form=proposals[0].free_form)
        keyed = any(column in self._relations[source].key for source, column in group)
        rule = doubted[0].rule
        if keyed or rule != {"rule": "email"}:
            rule = HASH if kind.family in Hash.families else DROP
        others = ", ".join(f"{source[1]}.{column}" for source, column in group if (source, column) != end)
        return Proposal(rule, f"{doubted[0].why}; one rule with {others}", doubt=doubted[0].doubt)

    def _fold(self, end: End) -> str:
        """Returns the fold under which a key or a reference joins as it does in Postgres."""
        group, relation = self._linked.get(end, [end]), self._relations[end[0]]
        referred, *others = (self._relations[source].columns[name] for source, name in group)
        own = relation.columns[end[1]]
        if any(
            self._settings(each) for each in group
        ):  # their pseudonyms stay, and a new column must match them
            return own.fold if own.fold == "spaces" and not referred.fold and not self._settings(end) else ""
        return links.join_fold(referred, others) if others or end[1] in relation.key else ""

    def _stands_apart(self, end: End) -> bool:
        """Whether it is hidden by itself, while the column that it refers to is kept.

        So is a reference to a list of religions, since a pseudonym could be joined to the list; and a personal
        column that only looks like a reference.
        """
        subject, own, referred = self.subjects[end[0]], self.alone(end), self._linked[end][0]
        if end[1] in subject.telling:
            return own.rule == DROP
        declared = any(end[1] in each.columns for each in self._relations[end[0]].foreign_keys)
        return not declared and own.rule != KEEP and not own.unknown and self.alone(referred).rule == KEEP


def _as_configured(settings: ColumnSettings) -> Rule:
    rule: Rule = {"rule": settings.rule.rule} | settings.rule.model_dump(mode="json", exclude_defaults=True)
    if paths := getattr(settings.rule, "paths", None):
        rule["paths"] = {path: {"rule": inner.rule} | rule["paths"][path] for path, inner in paths.items()}
    return rule
