"""Walks sampled JSON documents."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.privacy.json_paths import MAX_NESTING
from pipeline.tools.init.names import read, tokens
from pipeline.tools.init.subject import CONTACT

_FIELDS = (*CONTACT, "birth", "age", "income", "label", "category", "identity", "amount")
_PLAIN_FIELDS = re.compile("(created|updated)(_at|At)|items")


def json_fields(
    documents: Sequence[Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    """Each path with its scalars, through arrays.

    An object's keys may be data, as in {"ada@example.com": 3}. Those that do not look like field names come
    as the step *, and also as values of that path.
    """
    values = list(_through_arrays(documents))
    objects = [value for value in values if isinstance(value, dict)]
    if scalars := [value for value in values if not isinstance(value, dict)]:
        yield path, scalars
    if len(path) >= MAX_NESTING:
        return
    counts = Counter(key for found in objects for key in found)
    steps = {key: key if _is_field_name(key, count, len(objects)) else "*" for key, count in counts.items()}
    inner: dict[str, list[Any]] = {"*": [key for key, step in steps.items() if step == "*"]}
    for found in objects:
        for key, value in found.items():
            inner.setdefault(steps[key], []).append(value)
    for step, children in inner.items():
        if children:
            yield from json_fields(children, (*path, step))


def json_at(documents: Sequence[Any], path: tuple[str, ...]) -> Sequence[Any]:
    for step in path:
        documents = [found.get(step) for found in _through_arrays(documents) if isinstance(found, dict)]
    return documents


def json_family(values: Sequence[Any]) -> str:
    kinds = set(map(type, values))
    return "text" if str in kinds else "boolean" if kinds == {bool} else "numeric"


def _through_arrays(values: Sequence[Any]) -> Iterator[Any]:
    waiting = list(reversed(values))
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += reversed(value)
        elif value is not None:
            yield value


def _is_field_name(key: str, count: int, objects: int) -> bool:
    if not re.fullmatch(r"[A-Za-z_]{1,40}\d?", key):
        return False
    if _PLAIN_FIELDS.fullmatch(key) or count >= max(3, objects / 2):
        return True
    # Spelled as it is listed: an abbreviation or a compound may be somebody's name.
    name = read(key)
    return (
        len(name.words) == 1
        and name.is_a(*_FIELDS)
        and name.head.text.replace("_", "") == "".join(tokens(key))
    )
