"""IBANs and card numbers. One with a typing mistake gives away nearly as much, so its shape counts too."""

import re
from collections.abc import Iterator

_COUNTRIES_BY_LENGTH = {
    15: "NO",
    16: "BE",
    18: "DK FI FK FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU YE",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
_LENGTHS = {country: length for length, each in _COUNTRIES_BY_LENGTH.items() for country in each.split()}
_IBAN_START = re.compile(r"(?:(?<![0-9a-z])|(?<=iban))[a-z]{2} ?[0-9]{2}", re.IGNORECASE | re.ASCII)
_IBAN_GROUP = re.compile(r"[\s.-]{0,3}([0-9a-zA-Z]{1,34})(?![0-9a-zA-Z])")
_LONGEST_IBAN = 34

_RUN = re.compile(r"[0-9](?<![0-9]{2})(?:(?:\s{1,3}|\s?[-._/]\s?)?[0-9]){12,}")
_GROUP = re.compile("[0-9]+")
_CARD_GROUPINGS = re.compile(r"4,4,4,[1-4]|4,4,4,4,[1-3]|4,6,[45]|4,4,5|8,8|6,1[03]|1[3-9]")
_CARD_WORD = re.compile(
    r"(?:card|visa|amex|\bcc|karte|carte|tarjeta|cart[aã]o)(?: ?(?:number|nummer|no|is))*\W{0,4}\Z",
    re.IGNORECASE,
)
_DOUBLED = str.maketrans("0123456789", "0246813579")


def ibans(text: str) -> Iterator[tuple[int, int]]:
    reached = 0
    for found in _IBAN_START.finditer(text):
        if found.start() >= reached and (end := _iban_end(text, found.start())):
            yield found.start(), end
            reached = end


def _iban_end(text: str, start: int) -> int | None:
    """Where its check digits agree. Failing that, where it is about as long as its country's are."""
    country = text[start : start + 2]
    expected = _LENGTHS.get(country.upper())
    number, end, near = "", start, None
    while (group := _IBAN_GROUP.match(text, end)) and len(number := number + group[1]) <= _LONGEST_IBAN:
        end = group.end()
        if len(number) < 15:
            continue
        # Unknown countries must be in capitals, or one phrase in 97 would pass.
        if (len(number) == expected or (not expected and country.isupper())) and _is_iban(number):
            return end
        written_as_one = country.isupper() or text[start + 2] != " "
        if expected and abs(len(number) - expected) <= 1 and written_as_one and not group[1].isalpha():
            mostly_digits = sum(map(str.isdigit, number)) >= 0.6 * len(number)
            near = end if mostly_digits and (near is None or len(number) == expected) else near
    return near


def _is_iban(number: str) -> bool:
    return int("".join(str(int(each, 36)) for each in number[4:] + number[:4])) % 97 == 1


def cards(text: str) -> Iterator[tuple[int, int]]:
    for run in _RUN.finditer(text):
        groups = list(_GROUP.finditer(text, *run.span()))
        digits = "".join(group[0] for group in groups)
        if text[run.start() - 1 : run.start()] == "+" and len(digits) <= 15:
            continue  # a phone number
        if spans := _joined(_cards_among(groups)):
            yield from spans
        elif len(digits) <= 19 and (
            _is_card(digits) or _CARD_WORD.search(text, max(run.start() - 30, 0), run.start())
        ):
            yield run.span()


def _cards_among(groups: list[re.Match[str]]) -> Iterator[tuple[int, int]]:
    """Other numbers may stand before and after a card's, such as its expiry date."""
    reached = 0
    for first, opening in enumerate(groups):
        if len(opening[0]) < 4:
            continue
        for count in range(1, 6):
            parts = [group[0] for group in groups[first : first + count]]
            grouping = ",".join(str(len(part)) for part in parts)
            if len(parts) < count or not _CARD_GROUPINGS.fullmatch(grouping):
                continue
            mistyped = grouping == "4,4,4,4" and parts[0][0] in "3456" and opening.start() >= reached
            if mistyped or _is_card("".join(parts)):
                reached = groups[first + count - 1].end()
                yield opening.start(), reached


def _is_card(digits: str) -> bool:
    """By its first digit and Luhn's check. Timestamps begin with 1 or 20, and ISBNs with 9."""
    issued = digits[0] in "3456" or (len(digits) >= 16 and digits[0] in "289" and digits[:2] != "20")
    return issued and sum(map(int, digits[::-2] + digits[-2::-2].translate(_DOUBLED))) % 10 == 0


def _joined(spans: Iterator[tuple[int, int]]) -> list[tuple[int, int]]:
    """Of two that overlap, either may be the card."""
    joined: list[tuple[int, int]] = []
    for start, end in spans:
        if joined and start < joined[-1][1]:
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((start, end))
    return joined
