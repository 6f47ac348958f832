"""What `scrub` replaces in free text, and what it leaves."""

import json
from random import Random

import phonenumbers
import pytest

from pipeline.privacy.scrub.text import scrubbed
from tests.support.transforming import column_plan, converted

FOUND = {
    "[email]": """
        ada@example.com | Ada.O'Brien+beer@mail.example.co.uk | zoë@bräu.de | ADA_1@EXAMPLE.COM | 12345678901@qq.com
        ada%40example.com | ada&#64;example.com | ada [at] example [dot] com | ada(at)example.com | ada@163.com
        ada dot brewer at example dot com | ada at gmail.com | ada @ example.com | ada @example.com | ada@gmail
        ada@gmail,com | "ada brewer"@example.com | ada@[192.0.2.1] | ada\uff20example.com | a\u200bda@exam\xadple.com
        иван@пример.рф | 用户@例子.广告 | zoe\u0308@example.com | ada@xn--bru-rla.de | ada AT example DOT com
    """,
    "[phone]": """
        +44 20 7946 0958 | +44 (0)20 7946 0958 | 0044 20 7946 0958 | +442079460958 | (+44) 20 7946 0958 | 020 7946 0958
        07700900123 | (202) 555-0123 | (202)555-0123 | 202-555-0123 | 202.555.0123 | 202 555 0123 | 1-800-555-0199
        1 (800) 555-0199 | 2025550123 | 555-0123 | 202-555-0123 x12 | +1 202 555 0123 ext. 4 | 06 12 34 56 78
        06.12.34.56.78 | 030/1234567 | 030 / 123 456-78 | 0151 - 1234 5678 | 612 345 678 | (11) 91234-5678 | 98765 43210
        13800138000 | 447700900123 | +7 495 123-12-12 | 0475 12.11.10 | 32 12 34 56 | + 49 30 123456 | +1.2025550123
        202\u2011555\u20110123 | +33\xa06\xa012\xa034\xa056\xa078
        \u0660\u0665\u0660\u0661\u0662\u0663\u0664\u0665\u0666\u0667
        %2B442079460958 | +49 151 2345 6787 | 1 800-555-0199 | +44 20 7946\\n0958
    """,
    "[card]": """
        4111111111111111 | 4111 1111 1111 1111 | 4111-1111-1111-1111 | 4111.1111.1111.1111 | 4111  1111  1111  1111
        3782 822463 10005 | 378282246310005 | 5555 5555 5555 4444 | 2223003122003222 | 6011111111111117 | 30569309025904
        4222222222222 | 6205 5000 0000 0000 004 | 4111 1111 1111 1112 | 41 11 11 11 11 11 11 11
        4111 - 1111 - 1111 - 1111
        4111 1111\\n1111 1111
    """,
    "[iban]": """
        DE89370400440532013000 | DE89 3704 0044 0532 0130 00 | de89 3704 0044 0532 0130 00 | GB82 WEST 1234 5698 7654 32
        FR14 2004 1010 0505 0001 3M02 606 | NL91ABNA0417164300 | NO93 8601 1117 947 | BE68-5390-0754-7034
        DE 89 37040044 0532013000 | MT84 MALT 0110 0001 2345 MTLC AST0 01S | DE89 3704 0044 0532 0130 01
        DE8937040044053201300 | ES91 2100 0418 4502 0005 1332
    """,
    "[ip]": """
        192.0.2.77 | 8.8.8.8 | 192.168.001.001 | 192[.]0[.]2[.]77 | 2001:db8::1 | ::1 | ::ffff:192.0.2.77 | fe80::1%eth0
        2001:0db8:85a3:0000:0000:8a2e:0370:7334 | 2001:DB8:0:0:8:800:200C:417A | 2a02:8109:9c80::
    """,
}
AROUND = [
    "{}",
    "Use {}.",
    "({})",
    "<{}>, or",
    "x:{};",
    "'{}'",
    "one\n{}\ntwo",
    "请用{}谢谢",
    "On 2026-01-15 {} 12:30",
]
LEFT = """
    2026-01-15 | 15.01.2026 | 01/15/2026 | 1/5/26 | 15.01.26 | 2026-01-15 12:30:45 | 2026-01-15T12:30:45.123456+01:00
    2026-01-15 2026-01-16 | 01.02.2026-05.02.2026 | 09:00-17:30 | 2023-2024 | (2023-2024) | 15 January 2026 | 20260115
    $1,234,567.89 | 1.234.567,89 € | € 123 456 789 | 123456789 EUR | 19.99 24.99 100.00 | 12345678.90 | 1 234 567
    3.14159265358 | 48.858370, 2.294481 | +1234567.89 | 500-1000 | 3 @ 4.50 | 5@10.00 | react@18.2.0 | thanks @ada
    order 1234567890 | Order no. 987654321 | #123456789 | order_id=1234567890 | /orders/1234567890 | order 0001234567
    INV-2026-001234 | ORD20260001234 | 112-1234567-1234567 | 1Z999AA10123456784 | tracking 9400 1000 0000 0000 0000 00
    Rechnungsnummer 2026001234 | ISBN 978-3-16-148410-0 | 1234567890123456 | 1767225600000 | 12345678
    order 123 456 789
    a0eebc99-9c0b-4ef8-bb6d-123456789012 | 5551234567ab4d06f00b204e9800998e | sizes 38 40 42 44 46
    1 2 3 4 5 6 7 8 9 10
    version 1.2.3.4 | v10.0.1.25 | 1.2.3 | build 10.0.19045.3803 | std::vector | Face::add | 00:1a:2b:3c:4d:5e | a :: b
    look at example.com | meet at 5 on the dot | be 20 minutes late at 10 or 11 | Ada Brewer, 12 High Street | Zoë 😀
"""
MIXED = {
    "4111 1111 1111 1111 12/26 123": "[card] 12/26 123",
    "order 12345 4111111111111111 5555555555554444": "order 12345 [card] [card]",
    "order 4111111111111111": "order [card]",
    "card no: 1234567890123456": "card no: [card]",
    "202-555-0123 202-555-0124/202-555-0125": "[phone] [phone]/[phone]",
    "020 7946 0958 020 7946 0959": "[phone] [phone]",
    "order 12345 020 7946 0958": "order 12345 [phone]",
    "about my order: 202-555-0123": "about my order: [phone]",
    "about my order: 07700900123": "about my order: [phone]",
    "phone #2025550123, TEL2025550123, Ada-2025550123": "phone #[phone], TEL[phone], Ada-[phone]",
    "call me on 5550123": "call me on [phone]",
    "rang 020 7946 0958 3 times": "rang [phone] 3 times",
    "room 12 202-555-0123 19.99": "room 12 [phone] 19.99",
    "202 555 0123 $20": "[phone] $20",
    "IBAN:BE68 5390 0754 7034 BIC GKCCBEBB": "IBAN:[iban] BIC GKCCBEBB",
    "192.0.2.1:8080 [2001:db8::1]:443 10.0.0.1-10.0.0.9 10.0.0.0/8": "[ip]:8080 [[ip]]:443 [ip]-[ip] [ip]/8",
    "source:2001:db8::1: refused": "source:[ip]: refused",
    "mailto:a@example.com,b@example.com?x=1": "mailto:[email],[email]?x=1",
    "https://example.com/?to=ada%40example.com&n=1": "https://example.com/?to=[email]&n=1",
}


def listed(text):
    return [
        each.strip().replace("\\n", "\n") for line in text.strip().split("\n") for each in line.split(" | ")
    ]


@pytest.mark.parametrize("marker", FOUND)
def test_it_is_replaced_whole_wherever_it_stands(marker):
    cases = [(around, each) for each in listed(FOUND[marker]) for around in AROUND]
    got = {(around, each): scrubbed(around.format(each)) for around, each in cases}
    unspaced = ("请用{}谢谢", "用户@例子.广告")  # nothing tells where this one begins
    assert got.pop(unspaced, marker).startswith(marker)
    assert {case: text for case, text in got.items() if text != case[0].format(marker)} == {}


def test_dates_prices_and_order_numbers_stay():
    texts = [around.format(each) for each in listed(LEFT) for around in AROUND]
    assert {text: scrubbed(text) for text in texts if scrubbed(text) != text} == {}


def test_neighbours_are_told_apart():
    assert {text: scrubbed(text) for text in MIXED} == MIXED


def test_every_countrys_example_numbers_are_found():
    formats, missed = phonenumbers.PhoneNumberFormat, {}
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        for kind in (phonenumbers.PhoneNumberType.MOBILE, phonenumbers.PhoneNumberType.FIXED_LINE):
            number = phonenumbers.example_number_for_type(region, kind)
            for form in (formats.E164, formats.INTERNATIONAL, formats.NATIONAL) if number else ():
                written = phonenumbers.format_number(number, form)
                digits = sum(map(str.isdigit, written))
                text = f"Try {written} today" if digits > 8 else f"Call {written} today"
                if digits >= 7 and scrubbed(text) != text.replace(written, "[phone]"):
                    missed[text] = scrubbed(text)
    assert missed == {}


def test_nothing_of_any_two_neighbours_is_left():
    random, found = Random(1), [each for texts in FOUND.values() for each in listed(texts)]
    pairs = (
        random.choice([", ", " or ", "; ", "\n", " "]).join(random.sample(found, 2)) for _ in range(2000)
    )
    left = {text: scrubbed(text) for text in pairs}
    assert {text: rest for text, rest in left.items() if sum(map(str.isdigit, rest)) > 4} == {}


@pytest.mark.parametrize(
    "unit", ["a", "1", "1 ", "a@", "a.", "1:", "(1)", "a at ", " dot a", "DE12 ", '"@a ', "+1-"]
)
def test_hostile_text_ends(unit):
    """It is long enough for a pattern that backtracks to stall the suite."""
    text = f"ada@example.com {unit * (40_000 // len(unit))}(1x@ ::1"
    assert scrubbed(text).startswith("[email]")


def test_it_is_a_rule_for_columns_arrays_and_paths():
    note = "Ada: ada@example.com"
    assert converted(column_plan({"type": "text", "rule": "scrub"}), [note, None, ""]) == [
        "Ada: [email]",
        None,
        "",
    ]
    assert converted(column_plan({"type": "text[]", "rule": "scrub"}), [[note]]) == [["Ada: [email]"]]
    in_paths = column_plan({"type": "jsonb", "rule": "json", "paths": {"notes.text": "scrub"}})
    [stored] = converted(in_paths, [json.dumps({"notes": [{"text": note, "by": "Ada"}]})])
    assert json.loads(stored) == {"notes": [{"text": "Ada: [email]"}]}
