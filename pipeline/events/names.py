"""Finds the configured columns among an event's fields, or among a Postgres table's columns.

A name that only looks like a configured one may be another column, so it never gets that column's rule.
Another spelling counts only where the whole row shows that a connector or a database has respelled it.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection
from functools import lru_cache

from pipeline.config.tables import TableSettings
from pipeline.events.envelope import Schema

Spelling = Callable[[str], str]


def match_fields(
    table: TableSettings, fields: Collection[str], schema: Schema | None = None
) -> dict[str, str]:
    """{configured column: its field in an event}: by name, by `was`, by an Avro alias, or as it was respelled."""
    adjusting = table.name_adjustment != "none" and all(adjusted(field) == field for field in fields)
    return _match(table, fields, schema, adjusted if adjusting else str, str)


def match_columns(
    table: TableSettings, fields: Collection[str], schema: Schema | None = None
) -> dict[str, str]:
    """{configured column: its name in Postgres}. The config may spell a name as adjusted events do."""
    return _match(table, fields, schema, str, str if table.name_adjustment == "none" else adjusted)


@lru_cache(maxsize=4096)
def adjusted(name: str) -> str:
    """As field.name.adjustment.mode=avro spells it. Nothing would be left of a name with no ASCII letter."""
    return re.sub(r"[^a-zA-Z0-9_]", "_", name) if re.search("[a-zA-Z]", name) else name


def lookalikes(table: TableSettings, fields: Collection[str], found: dict[str, str]) -> dict[str, str]:
    """{field with no rule: the configured column that it resembles, and that the row lacks}."""
    lacking = {
        adjusted(spelling.lower()): name
        for name, column in table.columns.items()
        if name not in found
        for spelling in (name, *column.was)
    }
    if not lacking:
        return {}
    taken = set(found.values())
    alike = ((field, lacking.get(adjusted(field.lower()))) for field in fields if field not in taken)
    return {field: name for field, name in alike if name}


def _match(
    table: TableSettings, fields: Collection[str], schema: Schema | None, ours: Spelling, theirs: Spelling
) -> dict[str, str]:
    """`ours` respells the config's names, and `theirs` the fields."""
    found = {name: name for name in table.columns if name in fields}
    aliases = schema.aliases if schema else {}

    def more(case: Spelling, ours: Spelling, theirs: Spelling) -> dict[str, str]:
        """Pairs that fit each other and nothing else."""
        free: dict[str, set[str]] = {}
        for field in set(fields) - set(found.values()):
            for spelling in (field, *aliases.get(field, ())):
                free.setdefault(theirs(spelling), set()).add(field)
        pairs = {}
        for name in table.columns.keys() - found.keys():
            fitting = (free.get(case(ours(each)), ()) for each in (name, *table.columns[name].was))
            if only := next((each for each in fitting if len(each) == 1), None):
                (pairs[name],) = only
        wanted = Counter(pairs.values())
        return {name: field for name, field in pairs.items() if wanted[field] == 1}

    if len(found) < min(len(table.columns), len(fields)):
        found |= more(str, str, str)
        found |= more(str, ours, theirs)
        # Oracle has its names in upper case. A column that is added later cannot make the key look like that.
        for case in (str.upper, str.lower):
            if not found.keys() >= set(table.key):
                folded = more(case, ours, theirs)
                found |= folded if folded.keys() & set(table.key) else {}
    return found
