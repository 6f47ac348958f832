"""With the fast path or without it, records give the same."""

import itertools
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.debezium import fast_reader
from pipeline.debezium.order import Mark, Order
from pipeline.debezium.result import Result
from pipeline.debezium.tails import read_tails
from pipeline.events.avro import Writers
from pipeline.events.batch import Stop
from pipeline.rows.evolution import Evolved
from stack import converters
from stack.converters import registered
from tests.events.test_fuzzed_events import mutated
from tests.support import recordings
from tests.support.events import CUSTOMERS, UNCHANGED, customer, event, kept, key_change, raw, tombstone
from tests.support.transforming import PARTITION, Schemas, Table, messages_of, table_settings

FORMATS = ["json", "json-schema", "avro"]


@pytest.fixture(autouse=True, scope="module")
def few_records_make_a_matrix():
    with patch.object(fast_reader, "_WORTH_A_MATRIX", 2):
        yield


def comparable(result):
    by_place = [("_offset", "ascending"), ("_op", "ascending")]
    rows = pa.concat_tables(result.rows).sort_by(by_place).to_pylist() if result.rows else []
    facts = result.order, result.skipped, result.unlisted, result.latest, result.records
    unusable = {offset: str(why) for offset, why in result.unusable.items()}
    return repr(rows), *facts, unusable, result.truncates


def outcome(transform, records, order):
    try:
        return transform(messages_of(records), PARTITION, order)
    except Evolved as evolved:
        return evolved.layout
    except Stop as stop:
        return stop.offset, stop.halt.kind


def left_to_slow_path(table, first, records, marks=(), undamaged=None):
    """The offsets that are read one by one, once `first` have been seen. Both ways must agree."""
    table.transform(first)
    transformer = table.transformer()
    transformer.transform(messages_of(first), PARTITION, Order([]))
    order = Order(list(marks), high=5)
    with patch.object(transformer, "_result", wraps=transformer._result) as watched:
        fast = outcome(transformer.transform, records, order)
    assert order == Order(list(marks), high=5)
    left = [message.offset() for message in watched.call_args.args[1].others]
    slow = outcome(table.transformer().one_by_one, records, order)
    if isinstance(fast, Result):
        if undamaged and not left and [why.reason for why in slow.unusable.values()] == ["malformed"]:
            # The damage must be in a field of `source` that the fast path has no use for.
            slow = table.transformer().one_by_one(messages_of(undamaged), PARTITION, order)
            slow.latest = fast.latest
        fast, slow = comparable(fast), comparable(slow)
    assert fast == slow
    return left


def is_fast_path(*arguments, **more):
    return not left_to_slow_path(*arguments, **more)


def simulated(format, history=False, changes=12):
    source = converters.simulator(format, clock=itertools.count(18 * 10**17, 1234).__next__)
    schemas = Schemas({number: text for number, (_, text) in registered().items()})
    records = [*source.snapshot(5), *source.stream(changes)]
    return Table(table_settings(CUSTOMERS, history=history), Writers(schemas)), records


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("history", [False, True])
@pytest.mark.parametrize(
    "marks", [[], [Mark(0, 1, 2**40)], [Mark(20, 2, 7), Mark(9, 1, 2**40), Mark(0, 1, 0)]]
)
def test_a_snapshot_and_all_ordinary_changes_take_the_fast_path(format, history, marks):
    table, records = simulated(format, history)
    assert is_fast_path(table, records[:1], records, marks)
    assert is_fast_path(table, records[:1], records[5:], marks)


@pytest.mark.parametrize("format", FORMATS)
def test_a_long_first_run_takes_the_fast_path_after_a_sample(format):
    table, records = simulated(format, history=True, changes=900)
    table.transform(records)
    messages = messages_of(records)
    transformer = table.transformer()
    with patch.object(transformer, "one_by_one", wraps=transformer.one_by_one) as watched:
        fast = transformer.transform(messages, PARTITION, Order([]))
    slow = table.transformer().one_by_one(messages, PARTITION, Order([]))
    assert comparable(fast) == comparable(slow)
    assert [len(call.args[0]) for call in watched.call_args_list] == [10]


@pytest.mark.parametrize("place", [0, 9, 10, 450])
def test_a_new_column_is_noticed_inside_and_beyond_the_sample(place):
    table = Table(table_settings(CUSTOMERS, unlisted="keep"))
    records = [event("c", customer(id)) for id in range(500)]
    table.transform(records)
    records[place] = event("c", customer(place, points=3))
    _, rows = table.transform(records)
    assert len(rows) == 500
    assert [row["id"] for row in rows.to_pylist() if row["points"] == 3] == [place]


@pytest.mark.parametrize("format", FORMATS)
def test_both_ways_agree_on_the_recordings(format):
    taken = 0
    for name in (name for name in recordings.names() if format in recordings.formats(name)):
        entries = recordings.registered(name) if format == "avro" else {}
        schemas = {number: entry["schema"] for number, entry in entries.items()}
        records = recordings.load(name, format)
        records = [record for record in records if record.topic == records[0].topic][:40]
        table = Table(table_settings(kept(id="bigint"), unlisted="keep"), Writers(Schemas(schemas)))
        for start in range(0, len(records), 3):
            try:
                table.transform(records[start : start + 4])
            except Stop:  # its key is another
                break
            taken += is_fast_path(table, records[start : start + 1], records[start + 1 : start + 4])
    assert taken > 30


@pytest.mark.parametrize("format", FORMATS)
@given(data=st.data())
def test_both_ways_agree_on_a_mutated_record(format, data):
    table, records = simulated(format)
    good = data.draw(st.sampled_from(records))
    odd = good._replace(value=data.draw(mutated(good.value)))
    # Without its delete, a tombstone is no ordinary record.
    earlier = records[5] if good.value else records[records.index(good) - 1]
    assert is_fast_path(table, records[:1], [earlier, good])
    is_fast_path(table, records[:1], [records[5], odd], undamaged=[records[5], good])


@pytest.mark.parametrize("format", ["json", "json-schema"])
@pytest.mark.parametrize("history", [False, True])
def test_both_ways_agree_whichever_byte_of_a_tail_differs(format, history):
    table, records = simulated(format, history)
    first, good = [each for each in records[5:] if each.value][-2:]
    length = read_tails([first.value, good.value], timed=history).length
    taken = 0
    for place, byte in itertools.product(range(len(good.value) - length, len(good.value)), b"07d"):
        odd = good._replace(value=good.value[:place] + bytes([byte]) + good.value[place + 1 :])
        if read_tails([first.value, odd.value], timed=history):
            taken += 1
            left_to_slow_path(table, records[:1], [first, odd])
    assert 100 < taken < length


@pytest.mark.parametrize("format", ["json", "json-schema"])
@pytest.mark.parametrize("end", [b"", b"}}"])
def test_events_that_all_close_too_few_or_too_many_braces_are_not_ordinary(format, end):
    table, records = simulated(format)
    odd = [each._replace(value=each.value[:-1] + end) for each in records[5:] if each.value][-2:]
    assert left_to_slow_path(table, records[:1], odd) == [0, 1]


def test_an_event_with_another_schema_of_the_same_length_is_not_ordinary():
    table, records = simulated("json-schema")
    first, good = [each for each in records[5:] if each.value][-2:]
    odd = good._replace(value=good.value.replace(b'"int64"', b'"int32"', 2))
    assert left_to_slow_path(table, records[:1], [first, odd]) == [1]


@pytest.mark.parametrize(
    "odd",
    [
        key_change(1, customer(2))[0],
        event("u", customer(1))._replace(key=None),
        event("t"),
        event("x", customer(1)),
        event("c", customer(1, more=1)),
        event("c", {"id": 1, "status": "gold"}),
        event("d", {"id": 1, "ID": 2}),
        event("r", customer(1), lsn=None),
        event("c", customer(1), lsn=2**64),
        event("c", customer(1, "x" * 9 * 2**20)),
        raw(b'{"ts_ms":1}'),
    ],
    ids=range(11),
)
def test_an_odd_record_is_left_to_be_read_on_its_own(odd):
    ordinary = [event("u", customer(1, UNCHANGED)), event("d", {"id": 1}), tombstone({"id": 1})]
    table, first = Table(table_settings(CUSTOMERS)), [event("c", customer(1))]
    assert is_fast_path(table, first, ordinary)
    assert not is_fast_path(table, first, [*ordinary, odd])


def older(id):
    return {name: value for name, value in customer(id).items() if name != "status"}


ODD = {  # records, and which of them are read one by one
    "key change": (lambda id: key_change(id, customer(id + 9, UNCHANGED)), [0]),
    "older shape": (lambda id: [event("u", older(id))], [0]),
    "snapshot row of an older shape": (lambda id: [event("r", older(id), lsn=7)], [0]),
    "lone tombstone": (lambda id: [tombstone({"id": id + 100})], []),
    "rubbish": (lambda id: [raw(b"{")], [0]),
    "bad value": (lambda id: [event("c", customer(id, updated_at="soon"))], []),
    "no key": (lambda id: [event("c", customer(None))], []),
    "heartbeat": (lambda id: [raw(b'{"ts_ms":1}')], [0]),
    "delete with no row": (lambda id: [event("d")._replace(key=b'{"id":1}')], [0]),
    "snapshot row": (lambda id: [event("r", customer(id))], []),
    "delete": (lambda id: [event("d", {"id": id}), tombstone({"id": id})], []),
    "update": (lambda id: [event("u", customer(id), ts_ms=10**12 + id)], []),
}


@given(kinds=st.lists(st.sampled_from(list(ODD)), max_size=8), marked=st.none() | st.integers(0, 12))
def test_an_odd_record_takes_no_other_off_the_fast_path(kinds, marked):
    records, expected = [], []
    for id, kind in enumerate([*kinds[:4], "update", *kinds[4:]]):
        make, singly = ODD[kind]
        expected += [len(records) + place for place in singly]
        records += make(id)
    table = Table(table_settings(CUSTOMERS, history=True))
    table.transform(records)
    marks = [] if marked is None else [Mark(marked, 1, 2**40)]
    assert left_to_slow_path(table, [event("c", customer(1))], records, marks) == expected


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_record_of_another_schema_takes_no_other_off_the_fast_path(format):
    table, records = simulated(format)
    records[7] = simulated("json")[1][7]
    assert left_to_slow_path(table, records[:1], records) == [7]


def test_a_new_column_is_noticed_after_the_fast_path_has_begun():
    table, first = Table(table_settings(CUSTOMERS, unlisted="keep")), [event("c", customer(1))]
    table.transform(first)
    transformer = table.transformer()
    transformer.transform(messages_of(first), PARTITION, Order([]))
    with pytest.raises(Evolved) as evolved:
        transformer.transform(messages_of([event("c", customer(2, points=3))]), PARTITION, Order([]))
    assert evolved.value.layout.column("points")


def test_a_column_name_that_json_escapes_is_read_one_by_one():
    table, records = (
        Table(table_settings(kept(id="bigint"), unlisted="keep")),
        [event("c", {"id": 1, 'a"b': 2})],
    )
    assert not is_fast_path(table, records, records)
    assert table.transform(records)[1]['a"b'].to_pylist() == [2]


WIDE = kept(id="bigint", small="smallint", at="timestamptz", price="numeric(5,2)", weight="double precision")
USUAL = {"small": 1, "at": "2026-01-02T03:04:05.000006Z", "price": "ASs=", "weight": 0.5}


@pytest.mark.parametrize("field", ["id", *USUAL])
@pytest.mark.parametrize("odd", [None, True, 7, 2**15, 2**64, -0.0, 1.5, "", "7", "NaN", UNCHANGED, [1]])
def test_a_value_of_another_type_or_range_comes_out_as_on_the_slow_path(field, odd):
    records = [event("c", {"id": id} | USUAL) for id in range(4)]
    records[2] = event("u", {"id": 2} | USUAL | {field: odd})
    left_to_slow_path(Table(table_settings(WIDE)), records[:1], records)


def test_the_fast_path_follows_values_that_change_their_type():
    table = Table(table_settings(WIDE))
    usual, other = (
        [event("c", {"id": id} | USUAL | more) for id in range(3)] for more in ({}, {"price": 2.99})
    )
    table.transform(usual)
    transformer = table.transformer()
    for records in (usual, other):
        transformer.transform(messages_of(records), PARTITION, Order([]))
    assert not transformer.fast_reader.read(messages_of(other), 0).others
