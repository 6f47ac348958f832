"""A Postgres table with a column of every type and of its array, filled with edge values."""

import re

from psycopg import sql

SETUP = """
CREATE EXTENSION hstore; CREATE EXTENSION citext; CREATE EXTENSION ltree;
CREATE TYPE mood AS ENUM ('sad', 'so, so', 'happy');
CREATE DOMAIN price AS numeric(8,2);
CREATE DOMAIN label AS text;
"""

_TIMES = ["00:00:00", "23:59:59", "12:34:56.789012", "24:00:00", "00:00:00.5"]
_ZONED_TIMES = ["00:00:00+00", "23:59:59.123-08", "12:34:56.789012+05:45", "00:30:00+02"]
_MOMENTS = [
    "2026-03-08 02:30:00.123456",
    "1969-12-31 23:59:59.4",
    "0001-01-01 00:00:00",
    "9999-12-31 23:59:59",
    "infinity",
    "-infinity",
    "0044-03-15 12:00:00 BC",
    "12345-06-07 08:09:10",
    "1582-10-10 00:00:00",
]
_ZONED = [moment + "+05:45" * moment.startswith("2026") for moment in _MOMENTS]
_FLOATS = ["0.1", "-0", "NaN", "Infinity", "-Infinity"]

# {type as \d prints it: its values}
CASES = {
    "smallint": ["0", "-32768", "32767"],
    "integer": ["0", "-2147483648", "2147483647"],
    "bigint": ["0", "-9223372036854775808", "9223372036854775807"],
    "oid": ["0", "4294967295"],
    "real": [*_FLOATS, "3.4028235e38", "1e-45", "16777216"],
    "double precision": [*_FLOATS, "1.7976931348623157e308", "5e-324"],
    "numeric": [
        "0",
        "1.500",
        "-0.000000000000000000001",
        "9" * 100 + "." + "9" * 50,
        "1e30",
        "NaN",
        "Infinity",
    ],
    "numeric(12,2)": ["0", "-9999999999.99", "0.01", "1234.5"],
    "numeric(5,0)": ["0", "-99999", "128"],
    "numeric(38,10)": ["0.5", "8" * 28 + "." + "9" * 10],
    "numeric(76,20)": ["0.5", "-" + "8" * 56 + "." + "9" * 20],
    "numeric(100,10)": ["0.5", "8" * 90 + "." + "9" * 10],
    "numeric(5,-2)": ["0", "1234500", "-100"],
    "numeric(3,5)": ["0", "0.00123", "-0.00999"],
    "money": ["0", "1234.56", "-0.01", "92233720368547758.07", "-92233720368547758.08"],
    "boolean": ["true", "false"],
    "text": ["", "plain", "Zoë 日本 😀 'a' \"b\" \\ {c,d}\n\t", "NULL"],
    "character varying(10)": ["", "ten chars."],
    "character(5)": ["", "ab", "abcde"],
    "citext": ["MiXed"],
    "mood": ["sad", "so, so"],
    "label": ["a domain"],
    "price": ["123456.78"],
    "uuid": ["00000000-0000-0000-0000-000000000000", "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"],
    "json": ['{"b": 1,  "a": [1.10, null]}', "null", '"text"'],
    "jsonb": ['{"b": 12345678901234567890.123, "a": {}}', "null", "[]"],
    "hstore": ["a=>1, b=>NULL", ""],
    "xml": ["<a b='c'>d</a>"],
    "ltree": ["top.science"],
    "inet": ["192.168.0.1", "2001:db8::1/64"],
    "cidr": ["10.0.0.0/8"],
    "macaddr": ["08:00:2b:01:02:03"],
    "int4range": ["[1,10)", "empty"],
    "numrange": ["(,1.5]"],
    "daterange": ["[2026-01-01,)"],
    "tsrange": ["[2026-01-01 10:00,2026-01-02)"],
    "tstzrange": ["[2026-01-01 10:00+02,)"],
    "bytea": ["\\x", "\\x00fffbff80", "\\x616263"],
    "bit(1)": ["0", "1"],
    "bit(10)": ["0000000000", "0000000101", "1000000000"],
    "bit varying(70)": ["", "101", "1" + "0" * 69, "0010"],
    "bit varying": ["1", "110"],
    "date": [re.sub(r" \d.{7}(\.\d+)?", "", moment) for moment in _MOMENTS],
    **{f"time{digits} without time zone": _TIMES for digits in ("", "(0)", "(3)", "(4)")},
    **{f"time{digits} with time zone": _ZONED_TIMES for digits in ("", "(0)")},
    **{f"timestamp{digits} without time zone": _MOMENTS for digits in ("", "(0)", "(3)", "(4)")},
    **{f"timestamp{digits} with time zone": _ZONED for digits in ("", "(0)", "(3)")},
    "interval": ["0", "1 year 2 mons 3 days 04:05:06.789012", "-1 day +00:00:00.000001", "-00:00:01.5"],
}
ROWS = max(map(len, CASES.values())) + 3


def column_name(type):
    return re.sub(r"\W+", "_", type.replace("[]", " array").replace("-", "minus ")).strip("_") + "_"


def columns():
    """{name: type}. Debezium describes an array of bit(n) as a single value, which halts a table that keeps it."""
    types = [*CASES, *(f"{type}[]" for type in CASES if not type.startswith("bit("))]
    return {column_name(type): type for type in types}


def create(database, table):
    fields = ", ".join(f"{name} {type}" for name, type in columns().items())
    database.execute(f"CREATE TABLE {table} (id integer PRIMARY KEY, {fields})")


def insert(database, table, first_id):
    """Row n holds each type's nth value, alone and in an array. Then come a NULL element, {} and NULLs."""
    for row in range(ROWS):
        values = {}
        for type, cases in CASES.items():
            value = sql.SQL("{}::" + type).format(cases[row] if row < len(cases) else None)
            first = sql.SQL("{}::" + type).format(cases[0])
            array = {0: "ARRAY[{1}, NULL]", 1: "'{{}}'"}.get(row - len(cases), "NULL")
            array = "ARRAY[{0}, {1}]" if row < len(cases) else array
            values[type], values[f"{type}[]"] = value, sql.SQL(f"{array}::{type}[]").format(value, first)
        listed = sql.SQL(", ").join(values[type] for type in columns().values())
        database.execute(sql.SQL(f"INSERT INTO {table} VALUES ({first_id + row}, {{}})").format(listed))
