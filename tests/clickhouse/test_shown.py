"""What a view shows of a stored value under a declared type."""

import pytest

from pipeline.clickhouse.design import expired, misfit, shown_condition, shown_type, shown_value
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import literal
from pipeline.config.settings import ClickHouseSettings
from pipeline.config.tables import TableSettings
from pipeline.rows.arrow import arrow_type
from pipeline.rows.design import configured
from pipeline.rows.fit import misfits
from pipeline.rows.layout import new_layout
from pipeline.types.declared import own_type, parse_declared

# type, clickhouse_type, {a stored value that fits: as it is shown}, stored values that do not fit
CASES = [
    (
        "numeric",
        "Decimal(6, 2)",
        {"1.5": "1.5", "-9999.99": "-9999.99", "1.500000000000": "1.5", "0.00": "0", "1000": "1000"},
        ["1.001", "10000", "-10000.0", "NaN", "Infinity", "9" * 200, "0." + "0" * 90 + "1"],
    ),
    ("numeric", "Decimal(2, 2)", {"0.99": "0.99", "-0.10": "-0.1", "0": "0"}, ["1", "1.00"]),
    ("numeric", "Decimal(76, 6)", {"9" * 70 + ".5000000000": "9" * 70 + ".5"}, ["9" * 71]),
    ("numeric", "UInt8", {"255.00": "255", "0": "0", "100": "100"}, ["256", "-1", "1.5", "NaN", "9" * 99]),
    ("numeric(20,4)", "Decimal(5, 1)", {"1234.5": "1234.5"}, ["1.25", "10000", "9999999999999999"]),
    ("numeric(2,2)", "Int8", {"0": "0"}, ["0.01", "-0.99"]),
    ("numeric(76,70)", "Decimal(76, 2)", {"-999999.99": "-999999.99"}, ["0." + "0" * 69 + "1"]),
    ("numeric(5,1)", "Decimal(38, 6)", {"-9999.9": "-9999.9"}, []),
    ("numeric(50,2)", "Int16", {"-32768": "-32768"}, ["32768", "0.5", "9" * 48]),
    ("bigint", "Int8", {"-128": "-128", "127": "127"}, ["128", "-129", "9223372036854775807"]),
    ("bigint", "UInt64", {"9223372036854775807": "9223372036854775807"}, ["-1"]),
    ("bigint", "Decimal(4, 2)", {"99": "99"}, ["100", "-9223372036854775808"]),
    ("boolean", "UInt8", {"true": "1"}, []),
    ("real", "Float64", {"0.5": "0.5"}, []),
    ("text", "LowCardinality(String)", {"": "", "é": "é"}, []),
    ("text", "LowCardinality(FixedString(2))", {"de": "de", "é": "é"}, ["", "d", "deu"]),
    ("text", "Enum('it''s', 'b\\\\' = 7)", {"it's": "it's", "b\\": "b\\"}, ["", "1", "7", "B"]),
    (
        "text",
        "UUID",
        dict.fromkeys(["6f1c2a9e-3b4d-4e5f-8a7b-0c1d2e3f4a5b"], "6f1c2a9e-3b4d-4e5f-8a7b-0c1d2e3f4a5b"),
        ["", "6F1C2A9E-3B4D-4E5F-8A7B-0C1D2E3F4A5B", "6f1c2a9e3b4d4e5f8a7b0c1d2e3f4a5b"],
    ),
    ("text", "IPv4", {"10.0.0.255": "10.0.0.255"}, ["", "10.0.0.256", "10.0.0.01", "10.0.0.0/8", "::1"]),
    (
        "jsonb",
        "JSON",
        {
            '{"b": {"c": [1, "x"]}, "a": 1.5}': '{"a":1.5,"b":{"c":[1,"x"]}}',
            '{"at": "2026-01-01T10:00:00+02:00", "no": null}': '{"at":"2026-01-01T10:00:00+02:00"}',
            " {}": "{}",
        },
        [
            *("[1]", "3", '"a"', "null", "{", '{"n": 1e400}', r'{"a": "\ud800"}', '{"a": 1, "a": 2}'),
            '{"a": {"b": 1}, "a": {"c": 2}}',
            *('{"x": [{"a.b": 1, "a": {"b": 2}}]}', '{"a":' * 1100 + "1" + "}" * 1100),
        ],
    ),
    ("uuid", "String", {"6f1c2a9e-3b4d-4e5f-8a7b-0c1d2e3f4a5b": "6f1c2a9e-3b4d-4e5f-8a7b-0c1d2e3f4a5b"}, []),
    ("date", "Date", {"1970-01-01": "1970-01-01", "2149-06-06": "2149-06-06"}, ["1969-12-31", "2149-06-07"]),
    (
        "timestamptz",
        "DateTime",
        {"2106-02-07 06:28:15": "2106-02-07 06:28:15", "1970-01-01 00:00:00": "1970-01-01 00:00:00"},
        ["2106-02-07 06:28:16", "1969-12-31 23:59:59", "2026-01-01 00:00:00.5"],
    ),
    (
        "timestamptz",
        "DateTime64(3, 'Asia/Tokyo')",
        {"1960-01-01 00:00:00.123": "1960-01-01 09:00:00.123"},
        ["1960-01-01 00:00:00.1234"],
    ),
]


def layout_of(columns, **settings):
    columns = {"id": {"type": "int"}} | columns
    listed = {name: {"rule": "keep"} | column for name, column in columns.items()}
    table = TableSettings.model_validate({"topic": "t", "key": "id", "columns": listed} | settings)
    return configured(new_layout("t", table), table, "")


def stored(layout, name, texts):
    """A query with a row for each text, under the column's stored type."""
    column = layout.column(name)
    listed = ", ".join("NULL" if text is None else literal(text) for text in texts)
    value = f"arrayJoin(CAST([{listed}] AS Array(Nullable(String))))"
    value = f"[{value}]" if column.output_type.array else value
    return f"SELECT CAST({value} AS {layout.clickhouse_type(column)}) AS {name}"


@pytest.fixture(scope="module")
def server(clickhouse):
    return Server(ClickHouseSettings(url=clickhouse.url))


@pytest.mark.parametrize(("source", "declared", "fitting", "others"), CASES)
def test_a_value_that_fits_is_shown_exactly_and_no_other_throws(server, source, declared, fitting, others):
    forms = {source: declared, f"{source} NOT null": declared, f"{source}[]": f"Array({declared})"}
    for spelled, kind in forms.items():
        layout = layout_of({"c": {"type": spelled, "clickhouse_type": kind}})
        column = layout.column("c")
        rows = server.query(
            f"SELECT toTypeName({shown_value(layout, column)} AS v) AS type, "
            f"{misfit(layout, column, '_row.c')} AS misfit, "
            f"toString(v{'[1]' * column.output_type.array}) AS text "
            f"FROM ({stored(layout, 'c', [*fitting, *others, None])}) AS _row"
        )
        assert [row["text"] for row in rows[: len(fitting)]] == list(fitting.values())
        beyond = list(range(len(fitting), len(fitting) + len(others)))
        assert [place for place, row in enumerate(rows) if row["misfit"]] == beyond
        query = stored(layout, "c", [*fitting, *others, None])
        as_sent = layout.clickhouse_type(column).replace("UUID", "String")
        query = f"SELECT CAST(_row.c AS {as_sent}) FROM ({query}) AS _row"
        values = server.query_arrow(query)[0].cast(arrow_type(column.output_type)).combine_chunks()
        assert misfits(values, own_type(column.output_type), parse_declared(kind)) == beyond
        assert {row["type"] for row in rows} == {shown_type(layout, column)}
        assert ("Nullable" in rows[0]["type"]) == (rows[-1]["text"] is None) == ("NOT" not in spelled)


def test_with_no_design_a_view_shows_what_is_stored():
    layout = layout_of({"c": {"type": "numeric"}, "d": {"type": "time[]"}})
    for column in layout.columns:
        assert shown_type(layout, column) == layout.clickhouse_type(column)
        assert shown_value(layout, column) == f"_row.`{column.physical}`"
    assert (shown_condition(layout), expired(layout)) == ("1", "0")


@pytest.mark.parametrize(
    ("column", "where", "inside", "outside"),
    [
        ({"type": "text"}, ["eu", "it's\\"], ["eu", "it's\\"], ["EU", ""]),
        ({"type": "boolean"}, False, ["false"], ["true"]),
        ({"type": "int"}, [7, "8"], ["7", "8"], ["0"]),
        ({"type": "real"}, 0.1, ["0.1"], ["0.2"]),
        ({"type": "numeric(5,2)"}, 1.5, ["1.50"], ["1.51"]),
        ({"type": "numeric", "clickhouse_type": "Decimal(9, 3)"}, "1.5", ["1.5", "1.500"], ["15"]),
        ({"type": "date"}, "2026-01-31", ["2026-01-31"], ["2026-01-30"]),
        ({"type": "time"}, "12:00", ["12:00:00"], ["12:00:01"]),
        ({"type": "timestamptz"}, "2026-01-31 12:00+01", ["2026-01-31 11:00:00"], ["2026-01-31 12:00:00"]),
        ({"type": "uuid"}, "A" * 32, ["aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"], []),
        ({"type": "text", "clickhouse_type": "Enum('a', 'b')"}, "b", ["b"], ["a"]),
    ],
)
def test_where_takes_values_as_the_source_has_them(server, column, where, inside, outside):
    layout = layout_of({"c": column}, where={"c": where})
    view = f"SELECT {shown_value(layout, layout.column('c'))} AS c FROM "
    view += f"({stored(layout, 'c', [*inside, *outside, None])}) AS _row"
    found = [row["shown"] for row in server.query(f"SELECT {shown_condition(layout)} AS shown FROM ({view})")]
    assert found == [1] * len(inside) + [0] * (len(outside) + 1)


@pytest.mark.parametrize("source", ["date", "timestamptz"])
def test_a_row_expires_at_its_ttl_and_never_by_null_or_infinity(server, source):
    layout = layout_of({"c": {"type": source}}, ttl="c + INTERVAL 2 YEAR")
    days = ["2001-01-01", "2200-01-01", server.calendar.last.date().isoformat(), None]
    rows = server.query(
        f"SELECT {expired(layout)} AS gone, {shown_condition(layout)} AS shown FROM ({stored(layout, 'c', days)})"
    )
    assert [(row["gone"], row["shown"]) for row in rows] == [(1, 0), (0, 1), (0, 1), (0, 1)]
