"""Each way that a record names its Avro schema, and schemas that refer to others."""

import json

import fastavro
import pytest

from pipeline.config.load import parse_config
from pipeline.events.avro import Writers
from pipeline.events.avro_references import definitions, inlined
from pipeline.events.framing import reframe
from pipeline.kafka import registry as client
from tests.rows.test_fast_path import is_fast_path
from tests.support import recordings
from tests.support.events import CUSTOMERS, anonymized, raw
from tests.support.registry import CCOMPAT, Registry, guid
from tests.support.site import eventually
from tests.support.transforming import Table, live, messages_of, table_settings

RECORDS = [each._replace(topic="") for each in recordings.load("lifecycle", "avro")]
ROWS = [anonymized(row) for row in recordings.expected("lifecycle")["customers"]]
GLOBAL = 2**32 - 1000  # is added to an id, so that no kind of id can pass for another

# name: (the header's name, or None for the record's first bytes; what goes there for an id)
FRAMINGS = {
    "Confluent's id": (None, lambda id: b"\0" + id.to_bytes(4)),
    "Confluent's GUID": (None, lambda id: b"\1" + guid(id).bytes),
    "Confluent's id in a header": ("__{}_schema_id", lambda id: b"\0" + id.to_bytes(4)),
    "Confluent's GUID in a header": ("__{}_schema_id", lambda id: b"\1" + guid(id).bytes),
    "Apicurio's global id": (None, lambda id: b"\0" + (id + GLOBAL).to_bytes(8)),
    "Apicurio's global id in a header": ("apicurio.{}.globalId", lambda id: (id + GLOBAL).to_bytes(8)),
    "Apicurio's content id in a header": ("apicurio.{}.contentId", lambda id: id.to_bytes(8)),
}


def framed(record, framing):
    header, frame = FRAMINGS[framing]
    parts, headers = {}, list(record.headers)
    for part in ("key", "value"):
        if data := getattr(record, part):
            made = frame(int.from_bytes(data[:5]))
            parts[part] = data[5:] if header else made + data[5:]
            headers += [(header.format(part), made)] if header else []
    return record._replace(headers=headers, **parts)


def split_up(registry):
    """The envelope refers to its row and two more, and one of those to a type of another subject."""
    [(number, envelope)] = [(n, json.loads(t)) for n, t in registry.schemas.items() if "Envelope" in t]
    fields = {field["name"]: field for field in envelope["fields"]}
    row = fields["before"]["type"][1] | {"namespace": envelope["namespace"]}
    source = fields["source"]["type"]
    fields["before"]["type"][1], fields["source"]["type"] = "Value", f"{source['namespace']}.Source"
    block, fields["transaction"]["type"][1] = fields["transaction"]["type"][1], "event.block"
    inner = {"type": "record", "name": "other.Id", "fields": [block["fields"][0].copy()]}
    block["fields"][0]["type"] = "other.Id"  # a record of one field is encoded as that field is
    for subject, schema, references in (
        ("a/id", inner, []),
        ("block", block, [("a/id", 1)]),
        ("source", source, []),
        ("row", row, []),
    ):
        registry.register(subject, schema, references=references)
    registry.schemas[number] = json.dumps(envelope)
    registry.references[number] = [("row", 1), ("source", 1), ("block", 1)]


def as_apicurio(registry):
    def path(subject, version):
        return f"/groups/default/artifacts/{subject}/versions/{version}"

    for subject, [number] in registry.subjects.items():
        references = [{"artifactId": s, "version": str(v)} for s, v in registry.references[number]]
        for each in (f"/ids/globalIds/{number + GLOBAL}", f"/ids/contentIds/{number}", path(subject, 1)):
            registry.apicurio |= {
                each: registry.schemas[number],
                f"{each}/references": json.dumps(references),
            }


@pytest.fixture
def registry():
    with Registry("lifecycle") as made:
        split_up(made)
        as_apicurio(made)
        yield made


def transformed(registry, records):
    settings = parse_config({"registry": {"url": registry.url + CCOMPAT}}).registry
    table = Table(table_settings(CUSTOMERS), Writers(client.Registry(settings)))
    reframe(messages := messages_of(records))
    as_read = [each._replace(key=m.key(), value=m.value()) for each, m in zip(records, messages, strict=True)]
    return table, as_read, *table.transform(as_read)


@pytest.mark.parametrize("framing", FRAMINGS)
def test_each_framing_gives_the_same_rows_and_takes_the_fast_path(registry, framing):
    table, records, result, rows = transformed(registry, [framed(each, framing) for each in RECORDS])
    found = sorted(live(table, rows), key=lambda row: row["id"])
    assert ([{name: row[name] for name in ROWS[0]} for row in found], result.unusable) == (ROWS, {})
    assert len(registry.requests) == len(set(registry.requests))
    assert is_fast_path(table, records[:1], records[1:4])


def test_one_record_with_its_id_in_a_header_is_found_among_others(registry):
    records = RECORDS[:9]
    records[4] = framed(records[4], "Confluent's GUID in a header")
    _, _, result, rows = transformed(registry, records)
    assert (len(rows), result.unusable) == (9, {})


def test_json_stays_as_it_is_under_such_a_header_and_so_does_a_record_with_a_bad_header():
    records = [
        raw(b'{"id":1}')._replace(headers=[("__value_schema_id", b"\1" + guid(1).bytes)]),
        raw(b"\2")._replace(headers=[("__value_schema_id", b"\1short"), ("apicurio.value.globalId", None)]),
    ]
    reframe(messages := messages_of(records))
    assert [each.value() for each in messages] == [each.value for each in records]


@pytest.mark.parametrize("framing", FRAMINGS)
def test_an_id_or_a_reference_that_the_registry_lacks_is_a_dead_letter(registry, framing):
    del registry.subjects["a/id"], registry.apicurio["/groups/default/artifacts/a/id/versions/1"]
    records = [framed(each, framing) for each in (RECORDS[0], raw(b"\0\0\0\0\x63\2", None))]
    reasons = [each.reason for each in transformed(registry, records)[2].unusable.values()]
    assert reasons == ["bad_schema", "unknown_schema"]


def test_a_type_is_defined_once_however_many_refer_to_it_or_spell_it_out():
    def record(name, *types):
        fields = [{"name": f"f{number}", "type": kind} for number, kind in enumerate(types)]
        return {"type": "record", "name": name, "fields": fields}

    shared = {"type": "enum", "name": "Size", "symbols": ["S"]}
    others = [
        record("a.Left", shared, ["null", "b.Right"]),
        record("b.Right", shared | {"namespace": "a"}, "a.Left"),
    ]
    top = record("a.Top", {"type": "array", "items": "b.Right"}, {"type": "map", "values": "Left"}, "Size")
    named = {}
    fastavro.parse_schema(inlined(top, definitions(others).get), named)
    assert named.keys() == {"a.Top", "a.Left", "b.Right", "a.Size"}


def test_every_command_reads_ids_in_headers_and_references(site, registry, tmp_path):
    site.table()
    site.produce([framed(each, "Confluent's GUID in a header") for each in RECORDS])
    assert "Set registry.url" in site.run(code=3)
    site.config["registry"] = {"url": registry.url}
    row = registry.subjects.pop("row")
    site.run()
    assert {reason for _, _, reason in site.dead_letters()} == {"bad_schema"}
    registry.subjects["row"] = row
    site.command("dlq", "retry")
    assert site.rows() == ROWS
    site.command("rebuild", "customers")
    eventually(site.rows, ROWS)
    assert (
        ROWS[0]["email"]
        in site.command("tail", "--from-beginning", "--until-idle", "--format", "jsonl").stdout
    )

    [subject] = [name for name in registry.subjects if name.endswith("-value")]
    (new := tmp_path / "new.avsc").write_text(registry.schemas[registry.subjects[subject][0]])
    assert site.json("schema", "check", new, "--subject", subject)["compatible"]
    changed = json.loads(registry.schemas[row[0]])
    changed["fields"][0]["type"] = "string"
    (tmp_path / f"{changed['namespace']}.Value.avsc").write_text(json.dumps(changed))
    problems = site.json("schema", "check", new, "--subject", subject, code=1)["problems"]
    assert "id" in {each["field"].rpartition(".")[2] for each in problems}
    assert "is not defined" in site.command("schema", "check", new, new, code=2).stderr
