"""Email and IP addresses."""

import re
from collections.abc import Iterator

# Scripts that put no space between words, so that an address in Latin letters ends where they begin.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTER = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963])"
_IN_LOCAL_PART = re.compile(rf"(?:{_LETTER}|[-.+'%&*!#$~^])*")
_IN_UNSPACED_LOCAL_PART = re.compile(r"[\w.+-]*")
_LABEL = rf"{_LETTER}(?:{_LETTER}|-){{0,62}}"
_SPELLED_DOT = r"(?:[ ]?[\[({<][ ]?(?:dot|punkt|point|punto|ponto|\.)[ ]?[\])}>][ ]?|[ ]dot[ ])"
_DOMAIN = rf"(?:{_LABEL}(?:\.|{_SPELLED_DOT})){{1,8}}(?![0-9]){_LABEL}"
_MAILBOXES = "gmail|googlemail|yahoo|hotmail|outlook|icloud|aol|gmx|proton|protonmail"
# The sign and the domain. The less the sign looks like one, the more the domain must.
_FROM_THE_SIGN = re.compile(
    rf"""(?=[@%&\[({{<\ ])(?:
      (?:@|%40|&\#0?64;|&commat;)
      (?:{_DOMAIN} | \[[0-9a-z:.]{{7,50}}\] | (?![0-9]){_LABEL}(?:,com(?![a-z]))? | [\w-]{{1,63}}\.[{_UNSPACED}]{{2,3}})
    | (?:[ ]?[\[({{<][ ]?(?:at|@|arroba)[ ]?[\])}}>][ ]? | [ ]?@[ ]) {_DOMAIN}
    | [ ]@ (?=(?:{_LABEL}\.){{1,8}}(?:com|org|net|edu|gov|[a-z]{{2}})(?![a-z])) {_DOMAIN}
    | [ ]at[ ] (?=(?:{_LABEL}\.){{0,3}}{_LABEL}{_SPELLED_DOT} | (?:{_MAILBOXES})\.) {_DOMAIN}
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# These two are matched against the text read backwards.
_QUOTED = re.compile(r'"[^"\n]{1,64}"')
_DOT_BACKWARDS = re.compile(r" ?[\])}>] ?(?:tod|\.) ?[\[({<] ?| tod ", re.IGNORECASE)
_SIGNS = re.compile(rf"%40|&#0?64;|&commat;|[\[({{<] ?(?:at|arroba) ?[\])}}>]|dot\b| at (?:{_MAILBOXES})\.")
_HINTS = ("%40", "&", "(", "[", "{", "<", " at ")

_OCTET = "(?:25[0-5]|2[0-4][0-9]|[01]?[0-9]?[0-9])"
_V4 = rf"{_OCTET}(?:(?:\.|\[\.\]){_OCTET}){{3}}"
# A fifth number after a dot is a port, as tcpdump prints it, unless it is as short as a phone number's or a version's.
_IPV4 = re.compile(rf"(?=[0-9])(?<![0-9+])(?<![0-9]\.){_V4}(?![0-9])(?!\.[0-9]{{1,2}}(?![0-9]))")
_VERSION = re.compile(
    r"(?<![a-z])(?:v|ver\.? ?|(?:version|release|firmware|build|section):? )\Z", re.IGNORECASE
)
_HEX = "[0-9a-f]{1,4}"
_IPV6 = re.compile(
    rf"""(?<![0-9a-z]) (?:
      (?:{_HEX}:){{6}} (?:{_V4}|{_HEX}:{_HEX})
    | (?:{_HEX}(?::{_HEX}){{0,6}})? :: (?:(?:{_HEX}:){{0,6}} (?:{_V4}|{_HEX}))?
    ) (?![0-9a-z]) (?:%[0-9a-z]{{1,16}})?""",
    re.IGNORECASE | re.VERBOSE,
)


def may_have_email(text: str) -> bool:
    if "@" in text:
        return True
    lower = text.lower()
    return any(map(lower.__contains__, _HINTS)) and bool(_SIGNS.search(lower))


def emails(text: str) -> Iterator[tuple[int, int]]:
    """From each sign it reads backwards, no further than the sign before."""
    reached = 0
    for found in _FROM_THE_SIGN.finditer(text):
        sign = found.start()
        if length := _local_part(text[reached:sign][::-1]):
            yield sign - length, found.end()
        reached = found.end()


def _local_part(backwards: str) -> int:
    """Its length."""
    if quoted := _QUOTED.match(backwards):
        return quoted.end()
    end = _run(_IN_LOCAL_PART, backwards, 0) or _run(_IN_UNSPACED_LOCAL_PART, backwards, 0)
    while end and (dot := _DOT_BACKWARDS.match(backwards, end)):
        if (further := _run(_IN_LOCAL_PART, backwards, dot.end())) == dot.end():
            break
        end = further
    return len(backwards[:end].rstrip(".'*-"))


def _run(characters: re.Pattern[str], text: str, start: int) -> int:
    found = characters.match(text, start)
    return found.end() if found else start


def ipv4(text: str) -> Iterator[tuple[int, int]]:
    if text.count(".") < 3:
        return
    for found in _IPV4.finditer(text):
        if not _VERSION.search(text, max(found.start() - 10, 0), found.start()):
            yield found.span()


def ipv6(text: str) -> Iterator[tuple[int, int]]:
    for found in _IPV6.finditer(text):
        if any(map(str.isdigit, found[0])) or found[0].count(":") > 2:  # Face::add is none
            yield found.span()
