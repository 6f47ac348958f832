"""Blanks forgotten people's pseudonyms in rows that are somebody else's.

The list has a tag for each *address* of theirs, such as an email address or a login, and for each *name*: any other
hashed text. An address goes wherever it stands. A name may be a namesake's, so it goes only from a row with an address.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.privacy.pseudonyms import DIGITS
from pipeline.rows.column import ColumnPlan
from pipeline.rows.layout import Column
from pipeline.rows.suppression import ADDRESS, Check, Suppression

# A pseudonym in a JSON document, with the domain that `email` may have kept. ClickHouse reads this pattern too.
IN_JSON = f'"[0-9a-f]{{{DIGITS}}}(?:@[^"]*)?"'


def is_json(column: Column) -> bool:
    return column.output_type.family == "json"


def pseudonyms_in(value: Any, column: Column) -> Iterator[str]:
    """Yields the pseudonyms in one stored value, in order."""
    for each in filter(None, value if type(value) is list else [value]):
        if is_json(column):
            yield from (found[1 : DIGITS + 1] for found in re.findall(IN_JSON, each))
        else:
            yield each[:DIGITS]


def without(value: Any, column: Column, gone: Collection[str]) -> Any:
    """Returns a stored value with NULL for each of these pseudonyms."""
    if type(value) is list:
        return [without(each, column, gone) for each in value]
    if value and is_json(column):
        return re.sub(IN_JSON, lambda found: "null" if found[0][1 : DIGITS + 1] in gone else found[0], value)
    return None if value and value[:DIGITS] in gone else value


class MentionScreen:
    """Checks the pseudonyms of one shape's rows against the list."""

    def __init__(
        self,
        columns: Mapping[str, Column],
        key: Collection[str],
        suppression: Suppression,
        checks: list[Check],
        secret: str,
        under_list_key: Callable[[], Mapping[str, ColumnPlan]],
    ) -> None:
        """`secret` is a fingerprint. `under_list_key` gives plans that make tags in place of pseudonyms."""
        self._columns = columns
        self._key, self._suppression = key, suppression
        own = [check for check in checks if check.by == "mention"]
        self._checks = [check for check in own if check.form.endswith(f":{secret}")]
        # Tags of the source's values cost a second hash, and add nothing until the secret has changed.
        by_source = [check for check in own if check.form.endswith(":")]
        rotated = len(self._checks) + len(by_source) < len(own)
        self._source_checks, self._source_plans = (by_source, under_list_key()) if rotated else ([], {})

    def blank(self, values: Callable[[str], list[Any]], rows: pa.Table) -> tuple[pa.Table, dict[int, bool]]:
        """Returns the rows without those pseudonyms, and of each that had an address whether it is in its key."""
        addresses: dict[int, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        names: dict[int, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for name, column in self._columns.items() if self._checks or self._source_checks else ():
            indexes, pseudonyms = _flattened(rows[column.physical], column)
            passes = [(self._checks, self._suppression.hash.joined_of_bytes(pseudonyms))]
            if name in self._source_plans:
                tagged = self._source_plans[name].convert(values(name), {}, {})
                passes.append((self._source_checks, b"".join(_flattened(tagged, column)[1])))
            for checks, tags in passes:
                for check in (each for each in checks if name not in each.columns):
                    found = addresses if check.form.startswith(ADDRESS) else names
                    for place in self._suppression.mentioned(check, tags):
                        found[indexes[place].as_py()][name].add(pseudonyms[place].decode())
        for name, column in self._columns.items() if addresses else ():
            gone = {index: addresses[index][name] | names[index][name] for index in addresses}
            if name not in self._key and any(gone.values()):
                stored = rows[column.physical].to_pylist()
                for index, its in gone.items():
                    stored[index] = without(stored[index], column, its)
                field = rows.schema.field(column.physical)
                rows = rows.set_column(
                    rows.column_names.index(field.name), field, pa.array(stored, field.type)
                )
        return rows, {index: any(map(found.get, self._key)) for index, found in addresses.items()}


def _flattened(stored: pa.Array | pa.ChunkedArray, column: Column) -> tuple[pa.Array, list[bytes]]:
    """Returns all pseudonyms of a column, after the index of each one's row."""
    if not (is_json(column) or column.output_type.array):
        present = pc.binary_slice(stored.drop_null().cast(pa.binary()), 0, DIGITS)
        return pc.indices_nonzero(stored.is_valid()), present.to_pylist()
    pairs = [(n, each) for n, value in enumerate(stored.to_pylist()) for each in pseudonyms_in(value, column)]
    return pa.array([index for index, _ in pairs]), [each.encode() for _, each in pairs]
