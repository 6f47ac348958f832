"""Proposes a rule for one column. It is `keep` only where nothing looks personal."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeline.privacy.rules import Hash
from pipeline.source.catalog import SourceColumn
from pipeline.tools.init import personal
from pipeline.tools.init.documents import json_family, json_fields
from pipeline.tools.init.hints import FREE_TEXT
from pipeline.tools.init.subject import About, Subject
from pipeline.types.postgres import PgType

MAX_PATHS = 100

Rule = dict[str, Any]  # as the config has it

KEEP: Rule = {"rule": "keep"}
DROP: Rule = {"rule": "drop"}
HASH: Rule = {"rule": "hash"}

_NUMBERS = {"integer", "float", "numeric"}
# kind: (the type families that it takes, the rule). A value that a rule cannot parse should not cost its row.
_RULES: dict[str, tuple[set[str], Rule]] = {
    "an email address": ({"text"}, {"rule": "email"}),
    "a phone number": ({"text", "integer"}, HASH),
    "a person's name": ({"text"}, HASH),
    "a personal identifier": ({"text", "integer", "uuid"}, HASH),
    "an IP address": ({"text"}, {"rule": "ip", "on_error": "null"}),
    "a date of birth": ({"date", "timestamp", "text"}, {"rule": "date", "to": "year", "on_error": "null"}),
    "an age": (_NUMBERS, {"rule": "bucket", "width": 10, "on_error": "null"}),
    "an income": (_NUMBERS, {"rule": "bucket", "width": 10_000, "on_error": "null"}),
    "a postal code": ({"text", "integer"}, {"rule": "mask", "first": 2}),
}


class Proposal(NamedTuple):
    rule: Rule
    why: str = ""
    unknown: bool = False  # nothing speaks against it, and nothing for it
    doubt: bool = False  # hidden to be safe
    not_null: bool = False
    clickhouse_type: str = ""

    @property
    def settings(self) -> dict[str, Any]:
        """Its entry in the config, but for the type."""
        return self.rule | ({"clickhouse_type": self.clickhouse_type} if self.clickhouse_type else {})

    @property
    def comment(self) -> str:
        return f"in doubt: {self.why}" if self.doubt else self.why


def propose(column: SourceColumn, values: Sequence[Any], table: Subject = personal.ANY_TABLE) -> Proposal:
    kind = column.type
    if column.unsent or kind is None:
        return Proposal(DROP, column.unsent or "no sampled event tells its type")
    if column.spelled.startswith(("point", "geometry", "geography")):
        return Proposal(KEEP) if table.about is About.SITE else Proposal(DROP, "it is a place")
    if column.spelled.startswith(("inet", "cidr")):
        return Proposal(_RULES["an IP address"][1], "it is an IP address")
    if column.spelled.startswith("macaddr"):
        return Proposal(HASH, "it identifies a device")
    if kind.family == "bytea" or column.spelled.startswith(("xml", "tsvector", "vector", "halfvec")):
        return Proposal(DROP, "its type can hold anything", doubt=True)
    if kind.family == "json":
        return _for_documents(column.name, values, table)
    return _for_scalars(column.name, kind.family, values, table, enum=column.spelled.startswith("enum"))


def distinct(proposal: Proposal, kind: PgType | None) -> Proposal | None:
    """For a key, which must tell rows apart. None if no rule both does that and protects it."""
    if kind is None or kind.array:
        return None
    if proposal.rule == KEEP:
        return proposal
    return proposal._replace(rule=HASH) if kind.family in Hash.families else None


def _for_scalars(
    name: str, family: str, values: Sequence[Any], table: Subject, *, enum: bool = False
) -> Proposal:
    if hint := personal.hint(name, family, values, table):
        families, rule = _RULES.get(hint.kind, (set(), DROP))
        international = values and all(str(value).startswith("+") for value in values)
        if hint.kind == "a phone number" and international:  # any other needs a region
            rule = {"rule": "phone", "on_error": "null"}
        elif (hint.kind == "an income" and not hint.certain) or (
            hint.kind == "a date of birth" and table.column(name).has("site", "locality")
        ):  # a rate or a share, whose scale is not known
            rule = DROP
        option = '; rule = "scrub" would keep it, names included' * (hint.kind == FREE_TEXT)
        return Proposal(rule if family in families else DROP, hint.evidence + option, doubt=not hint.certain)
    # A person's enum, under a name that is not known, may be any trait.
    plain_enum = enum and (table.about is not About.PERSON or table.column(name).head.groups)
    if family != "text" or plain_enum or personal.is_plain_text(name, values, table):
        return Proposal(KEEP)
    why = "text of an unknown kind" if values else "text, with no values to judge by"
    is_id = table.column(name).is_a("identity", "code")
    return Proposal(HASH if is_id else DROP, why, unknown=True, doubt=True)


def _describes_a_thing(name: str, documents: Sequence[Any], table: Subject) -> bool:
    """As a product's attributes do, or its name in several languages."""
    column = table.column(name)
    if table.has_people or not column.has("label", *(("description", "document") * table.is_impersonal)):
        return False
    return personal.is_plain_text(name, [], table) and not any(personal.hints_inside(name, documents, table))


def _for_documents(name: str, documents: Sequence[Any], table: Subject) -> Proposal:
    if _describes_a_thing(name, documents, table):
        return Proposal(KEEP)
    fields = {path: values for path, values in json_fields(documents) if path and "*" not in path}
    parents = {path[:length] for path in fields for length in range(len(path))}
    paths: dict[str, str | Rule] = {}
    for path, values in fields.items():
        if path in parents:
            continue
        rule = _for_scalars(path[-1], json_family(values), values, table.inside(name)).rule
        # Whatever lies inside a field named address is an address, even if it is called line or number.
        outer = (personal.hint(step, "json", [], table) for step in (name, *path[:-1]))
        if rule == KEEP and any(outer):
            rule = DROP
        if rule["rule"] not in ("keep", "drop") and len(set(map(type, values))) > 1:
            rule = rule | {"on_error": "null"}
        if rule != DROP and len(paths) < MAX_PATHS:
            paths[".".join(path)] = rule if len(rule) > 1 else rule["rule"]
    if not paths:
        return Proposal(DROP, 'no field in it is known to be safe; rule = "json" takes paths', doubt=True)
    return Proposal({"rule": "json", "paths": dict(sorted(paths.items()))}, "other paths are dropped")
