"""Reads what follows the rows in JSON events, for many at once.

That tail is most of a narrow table's event, and from one event to the next only its digits and its op differ. So the
tails are the rows of a matrix of bytes, in which each number has its own columns.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_START = b',"source":{'
# An event that comes with its schema ends in a second brace.
_TAIL = re.compile(rb',"source":\{([^{}]*)\},"transaction":null,"op":"(\w)"(?:,"ts_\ws":\d+)*\}\}?')
_NUMBER = re.compile(rb'"(ts_\ws|txId|lsn)":(\d{1,19})[,}]')
_SEQUENCE = re.compile(rb'"sequence":"\[(?:null|\\"(\d{1,18})\\"),\\"(\d+)\\"\]"')
_AS_ONES = bytes.maketrans(b"0123456789", b"1" * 10)
_POWERS = 10 ** np.arange(17, -1, -1, dtype=np.uint64)
_ZERO, _READ = ord("0"), ord("r")


class Tails(NamedTuple):
    length: int  # of each, in bytes
    ops: NDArray[np.uint8]
    numbers: NDArray[np.uint64]  # a row for each event: its lsn, commit position, transaction and any time

    def among(self, chosen: NDArray[np.bool_]) -> "Tails":
        return Tails(self.length, self.ops[chosen], self.numbers.compress(chosen, axis=0))


class _Form(NamedTuple):
    """Places in a tail."""

    op: int
    fixed: NDArray[np.bool_]  # for each place, whether it is neither the op nor in a number
    lowest: NDArray[np.uint8]  # and the bytes that it may hold
    highest: NDArray[np.uint8]
    numbers: list[slice | None]  # those of `Tails.numbers`. The commit position may be null.


def read_tails(events: Sequence[bytes], *, timed: bool) -> Tails | None:
    """Returns None unless all differ from the first only in their numbers and op. The caller checks the first."""
    tail = events[0][events[0].rfind(_START) :]
    if not (form := _form(tail.translate(_AS_ONES), timed)):
        return None
    joined = b"".join(map(itemgetter(slice(-len(tail), None)), events))
    if len(joined) != len(tail) * len(events):
        return None
    matrix = np.frombuffer(joined, np.uint8).reshape(len(events), -1)
    ops, lowest, highest = matrix[:, form.op], matrix.min(axis=0), matrix.max(axis=0)
    if (
        ((lowest != highest) & form.fixed).any()
        or (lowest < form.lowest).any()
        or (highest > form.highest).any()
        or ops.tobytes().strip(b"crud")
        or (form.numbers[1] is None and (ops != _READ).any())
    ):
        return None
    numbers = np.zeros((len(events), len(form.numbers)), np.uint64)
    for column, digits in enumerate(form.numbers):
        if digits:
            numbers[:, column] = (matrix[:, digits] - _ZERO) @ _POWERS[digits.start - digits.stop :]
    numbers[ops == _READ, 1] = 0  # a snapshot's row belongs to no transaction
    return None if timed and numbers[:, 3].max() >= 2**53 else Tails(len(tail), ops, numbers)


@lru_cache(1024)
def _form(tail: bytes, timed: bool) -> _Form | None:
    if not (whole := _TAIL.fullmatch(tail)) or not (sequence := _SEQUENCE.search(tail)):
        return None
    found = list(_NUMBER.finditer(tail))
    of_source = {each[1]: slice(*each.span(2)) for each in found if each.start() < whole.end(1)}
    wanted = [of_source.get(name) for name in (b"lsn", b"txId", b"ts_us")[: 2 + timed]]
    if tail.count(b'"sequence"') > 1 or not all(
        each and each.stop - each.start <= len(_POWERS) for each in wanted
    ):
        return None
    commit = slice(*sequence.span(1)) if sequence[1] else None
    spans = [each.span(2) for each in (*found, sequence)] + [sequence.span(1)] * bool(commit)
    lowest, highest = np.zeros(len(tail), np.uint8), np.full(len(tail), 255, np.uint8)
    for start, stop in spans:
        lowest[start:stop], highest[start:stop] = _ZERO, ord("9")
        lowest[start] = ord("1")
    fixed = lowest == 0
    fixed[whole.start(2)] = False
    return _Form(whole.start(2), fixed, lowest, highest, [wanted[0], commit, *wanted[1:]])
