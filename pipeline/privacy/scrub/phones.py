"""Phone numbers. Any number of the right length is one, unless its form or the word before it says otherwise."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

_GROUP = r"(?:[0-9]+|\( ?\+?(?:[0-9]{1,6}|[0-9]{1,2}[ -][0-9]{1,4}) ?\))"
_RUN = re.compile(
    rf"(?=[0-9(+%])(?:\+ ?|%2[Bb])?{_GROUP}(?:(?:[ \t]{{1,2}}|\r?\n| ?[-/] ?|\.|%20)?{_GROUP})*"
)
_WORD = re.compile(r"[^\s/-][^\s/]*")
_NOT_DIGITS = re.compile(r"%2[Bb0]|[^0-9]")
_EXTENSION = re.compile(r",? ?(?:x|ext\.?|extension) ?[0-9]{1,6}(?![0-9a-z])", re.IGNORECASE)

_BETWEEN = r"(?:[\W_]{0,3}(?:number|num|nummer|no|nr|id|is|was|me|us|him|her|them|on|at|n°|nº))*[\W_]{0,4}\Z"
_PHONE_WORD = re.compile(
    r"(?:phone|(?<![a-z])(?:tel|tél|ph|tlf|mob|cell?|fax|sms|call|called|ring|dial|text|reach|contact)|mobile?"
    rf"|whatsapp|handy|telefon[eo]?|teléfono|móvil|celular|portable){_BETWEEN}",
    re.IGNORECASE,
)
_OTHER_WORD = re.compile(
    r"(?:(?<![a-z])(?:orders?|invoices?|ref|reference|ticket|case|tracking|shipment|parcel|booking|receipt|serial"
    r"|transaction|confirmation|item|sku|isbn|ean|upc|po|rma|id|timestamp|version|build|bestell(?:ung)?|rechnungs?|auftrags?"
    rf"|commande|facture|pedido|factura|fatura){_BETWEEN})|#\Z|(?-i:[A-Z]|[0-9][a-z]{{1,4}})[-_]?\Z",
    re.IGNORECASE,
)
_CURRENCY = "[$€£¥₹]|USD|EUR|GBP|CHF|JPY|INR"
_CURRENCY_BEFORE = re.compile(rf"(?:{_CURRENCY}) ?\Z")
_UNIT_AFTER = re.compile(rf",[0-9]{{2}}(?![0-9])| ?(?:{_CURRENCY}|euros?\b|dollars?\b|bytes\b)(?! ?[0-9])")

_UNMISTAKABLE = re.compile(r"^[+%(]|^0[1-9][0-9]{8,9}$|(?<![0-9])[0-9]{3}([-. ])[0-9]{3}\1[0-9]{4}(?![0-9])")
_AMOUNT = re.compile(r"[1-9][0-9]{0,2}(?:[. ][0-9]{3})+(?:\.[0-9]{2})?|[1-9][0-9]*")
_DECIMAL_OR_DATE = re.compile(
    r"(?:0|[1-9][0-9]*)\.[0-9]+(?:-[0-9]+\.[0-9]+)?|[0-3]?[0-9]([.-])[01]?[0-9]\1[0-9]{2}"
)
_SHORT_PHONE = re.compile(
    r"0[0-9 ./-]+|[2-9][0-9]{2}[- ][0-9]{4}|[2-9][0-9]{3}[- ][0-9]{4}|[0-9]{2}(?:[ .-][0-9]{2}){3}"
    r"|[0-9]{3}[ -][0-9]{2}[ -][0-9]{2,3}"
)
_RANGE = re.compile(r"(?:19|20)[0-9]{2}[- ](?:19|20)[0-9]{2}|[1-9][0-9]*[05]0-[1-9][0-9]*00")
_LIST = re.compile(r"[1-9][0-9]?(?:\s+[1-9][0-9]?){4,}")
_IN_FOURS = re.compile(r"[0-9]{4}(?: [0-9]{4}){3,}(?: [0-9]{1,3})?")  # as parcels are numbered

_FEWEST, _USUAL, _MOST = 7, 10, 15  # digits


class _Number(NamedTuple):
    start: int
    end: int
    digits: int
    words: int


def phones(text: str) -> Iterator[tuple[int, int]]:
    reached = 0
    for run in _RUN.finditer(text):
        if run.end() - run.start() < _FEWEST:
            continue
        for number in _numbers(text, run):
            if number.digits >= _FEWEST and _is_phone(text, number):
                extension = _EXTENSION.match(text, number.end)
                start, reached = max(number.start, reached), extension.end() if extension else number.end
                yield start, reached


def _numbers(text: str, run: re.Match[str]) -> Iterator[_Number]:
    """Cuts a run of digits and separators where one number plainly ends. In doubt, they stay together."""
    number = None
    for found in _WORD.finditer(text, *run.span()):
        word = _Number(*found.span(), len(_NOT_DIGITS.sub("", found[0])), 1)
        if number and _goes_on(text, number, word, run.end()):
            number = _Number(number.start, word.end, number.digits + word.digits, number.words + 1)
            continue
        if number:
            yield number
        number = word
    if number:
        yield number


def _goes_on(text: str, number: _Number, word: _Number, run_end: int) -> bool:
    dialled = text[number.start] in "+%(0"  # it begins as only phone numbers do
    if dialled and number.digits < _FEWEST and number.digits + word.digits >= _FEWEST:
        return True
    if _DECIMAL_OR_DATE.fullmatch(text, word.start, word.end) or "\n" in text[number.end : word.start]:
        return dialled and number.digits < _USUAL - 1
    if number.words == 1 and not dialled:
        if _DECIMAL_OR_DATE.fullmatch(text, number.start, number.end):
            return False
        if number.digits >= 5 and _before(_OTHER_WORD, text, number):
            return False
    if word.digits >= _USUAL:
        return text[number.start : number.end] in ("1", "+")
    if number.digits < _USUAL:
        return True
    another = text[word.start] in ("0(" if dialled else "(") and run_end - word.start >= _USUAL
    return not (another or word.digits == 1 or (number.words == 1 and not dialled))


def _is_phone(text: str, number: _Number) -> bool:
    written = text[number.start : number.end]
    if _DECIMAL_OR_DATE.fullmatch(written.lstrip("+")):
        dotted = re.fullmatch(r"\+[0-9]{1,3}\.[0-9]{7,}", written)  # as domain registries write them
        return bool(dotted) or _before(_PHONE_WORD, text, number)
    if _UNMISTAKABLE.search(written) or _before(_PHONE_WORD, text, number):
        return True
    priced = _before(_CURRENCY_BEFORE, text, number) or _UNIT_AFTER.match(text, number.end)
    if (priced and _AMOUNT.fullmatch(written)) or _IN_FOURS.fullmatch(written):
        return False
    if _LIST.fullmatch(written) and all(int(a) < int(b) for a, b in pairwise(written.split())):
        return False
    if (number.words == 1 or written[0] != "0") and _before(_OTHER_WORD, text, number):
        return number.words > 1 and number.digits > _MOST  # a phone number may follow it
    if number.digits <= 8:
        return bool(_SHORT_PHONE.fullmatch(written)) and not _RANGE.fullmatch(written)
    if written.isdigit() and written[0] != "0":
        return number.digits <= (11 if written[0] == "1" else 13)  # longer ones are times and barcodes
    return number.words > 1 or number.digits <= _MOST


def _before(words: re.Pattern[str], text: str, number: _Number) -> bool:
    return bool(words.search(text, max(number.start - 32, 0), number.start))
