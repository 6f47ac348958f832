"""Runs the finders over a text, and puts a marker in place of each find."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from pipeline.privacy.scrub import accounts, addresses, phones

Finder = Callable[[str], Iterable[tuple[int, int]]]

_INVISIBLE = frozenset(
    "\xad\u200b\u200c\u200d\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\u2066\u2067\u2068\u2069\ufeff"
)
_FOUR_DIGITS = re.compile(r"[0-9](?:[^0-9]{0,6}[0-9]){3}")
_DAY, _MONTH, _YEAR = "(?:[12][0-9]|3[01]|0?[1-9])", "(?:1[0-2]|0?[1-9])", "(?:19|20)[0-9]{2}"
_DATES_AND_IDS = re.compile(
    rf"""(?=[0-9a-f])(?:
      (?<![0-9a-z]) [0-9a-f]{{8}} (?:-[0-9a-f]{{4}}){{3}} -[0-9a-f]{{12}} (?![0-9a-z])
    | (?<![0-9a-z]) (?=[0-9a-f]{{24}}) (?=(?:[0-9]{{0,20}}[a-f]){{5}}) [0-9a-f]{{24,128}} (?![0-9a-z])
    | (?<![0-9+]) (?<![0-9][-./]) (?:
          (?:{_YEAR} ([-./]) {_MONTH} \1 {_DAY} | {_DAY} ([-./]) {_DAY} \2 {_YEAR} | {_DAY} / {_DAY} / [0-9]{{2}})
          (?:[-/] (?:{_YEAR}-{_MONTH}-{_DAY} | {_DAY}[./]{_DAY}[./]{_YEAR}))? (?![-./]?[0-9])
        | [012]?[0-9] (?::[0-5][0-9]){{1,2}} (?:\.[0-9]{{1,9}})? (?:[-+][012][0-9]:?[0-5][0-9])? (?!\.?[0-9])
    ))""",
    re.IGNORECASE | re.VERBOSE,
)


def _dates_and_ids(text: str) -> Iterable[tuple[int, int]]:
    return (found.span() for found in _DATES_AND_IDS.finditer(text))


# What one finds, the later ones do not see. With no marker, it stays as it is.
_IN_NUMBERS: list[tuple[Finder, str]] = [
    (accounts.ibans, "[iban]"),
    (addresses.ipv4, "[ip]"),
    (_dates_and_ids, ""),
    (accounts.cards, "[card]"),
    (phones.phones, "[phone]"),
]


def scrubbed(text: str) -> str:
    plain, places = (text, range(len(text))) if text.isascii() else _plain(text)
    finders: list[tuple[Finder, str]] = []
    if addresses.may_have_email(plain):
        finders.append((addresses.emails, "[email]"))
    if "::" in plain or plain.count(":") > 5:
        finders.append((addresses.ipv6, "[ip]"))
    if _FOUR_DIGITS.search(plain):
        finders += _IN_NUMBERS
    finds = []
    for finder, marker in finders:
        if spans := list(finder(plain)):
            plain = _replaced(plain, [(start, end, "\0" * (end - start)) for start, end in spans])
            finds += [(places[start], places[end - 1] + 1, marker) for start, end in spans if marker]
    return _replaced(text, sorted(finds)) if finds else text


def _replaced(text: str, parts: list[tuple[int, int, str]]) -> str:
    pieces: list[str] = []
    reached = 0
    for start, end, new in parts:
        pieces += text[reached:start], new
        reached = end
    return "".join(pieces) + text[reached:]


def _plain(text: str) -> tuple[str, Sequence[int]]:
    """The text as it looks, with ASCII for digits, dashes and spaces, and where each of its characters came from."""
    places: Sequence[int] = range(len(text))
    if not _INVISIBLE.isdisjoint(text):
        places = [place for place, character in enumerate(text) if character not in _INVISIBLE]
        text = "".join(text[place] for place in places)
    return text.translate(_look_alikes()), places


@cache
def _look_alikes() -> dict[int, str]:
    table = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # full width
    for code in range(0x80, 0x10000):
        category = unicodedata.category(chr(code))
        if category == "Nd":
            table[code] = str(unicodedata.decimal(chr(code)))
        elif category in ("Zs", "Pd"):
            table[code] = " " if category == "Zs" else "-"
    return table | {0x2212: "-", 0x2019: "'"}
