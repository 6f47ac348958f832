"""Reads an Avro envelope without building what is not used: `before`, and most of `source`.

fastavro builds every field, and is slower still when a reader schema asks it to skip some. That would be
three quarters of the worker's time. So each writer schema becomes one straight Python function, which
handles numbers, text and their unions with null, and hands any other field to fastavro.
"""

import io
import re
import struct
from collections.abc import Callable, Sequence
from functools import partial
from textwrap import indent
from typing import Any

import fastavro
import numpy as np
from msgspec import Struct

from pipeline.events.avro_references import inlined
from pipeline.events.envelope import ORIGIN, Envelope, Expected, Source
from pipeline.types.wire import avro_branch

# `d` is the data and `p` the position in it. A number takes seven bits of each byte, and is zigzag encoded.
_LONG = """\
n = s = 0
while (b := d[p]) > 127 and s < 63: n |= (b & 127) << s; s += 7; p += 1
if b > 127: raise ValueError('a number that does not end')
n |= b << s; p += 1
"""
_SIZE = f"""\
if (n := d[p]) & 129:
{indent(_LONG, " ")} if n & 1: raise ValueError('a negative size')
else: p += 1
n >>= 1
"""
_READ = {
    "null": "{} = None\n",
    "boolean": "{} = d[p] != 0; p += 1\n",
    "long": _LONG + "{} = (n >> 1) ^ -(n & 1)\n",
    "double": "{} = unpack('<d', d, p)[0]; p += 8\n",
    "string": _SIZE + "{} = d[p:(p := p + n)].decode()\n",
    "bytes": _SIZE + "{} = d[p:(p := p + n)]\n",
}
_SKIP = {"null": "pass\n", "long": "while d[p] > 127: p += 1\np += 1\n", "string": _SIZE + "p += n\n"}
_ALIKE = {"int": "long"}
_SOURCE_TYPES = {"lsn": "long", "sequence": "string", "ts_ms": "long", "ts_us": "long"}
_ON_SLOW_PATH = dict.fromkeys(ORIGIN, "string") | {"txId": "long"}
_NUMBER = rb"[\x80-\xff]{0,8}+[\0-\x7f]"  # of up to 63 bits
_WEIGHTS = 128 ** np.arange(9)  # of its bytes
# A pattern cannot count, so each length that fits in one byte is spelled out. A longer text does not match.
_TEXT = b"(?>%b)" % b"|".join(rb"\x%02x.{%d}" % (2 * length, length) for length in range(64))
_PLAIN = {"null": b"", "boolean": b".", "int": _NUMBER, "long": _NUMBER, "string": _TEXT}
_NEVER = b"(?!)"
_MOST_FIELDS = {0: 12, 1: 40}  # of a record, by its depth; else a small schema could make a huge pattern

Path = tuple[str, ...]


class Outline(Struct, gc=False):
    """An envelope with only the change's place for its source. Its numbers are left to `longs`."""

    op: str
    after: dict[str, Any] | None
    before: Callable[[], dict[str, Any]] | None
    lsn: bytes
    txId: bytes
    sequence: str | None


def longs(encoded: Sequence[bytes]) -> list[int]:
    """Decodes the numbers of many outlines, far sooner than one by one. No bytes stand for 0."""
    zigzag = (np.array(encoded, "S9").view(np.uint8).reshape(-1, 9) & 127) @ _WEIGHTS
    numbers: list[int] = ((zigzag >> 1) ^ -(zigzag & 1)).tolist()
    return numbers


def envelope_reader(
    schema: dict[str, Any],
    named: dict[str, Any],
    start: int,
    whole: bool = True,
    expected: Expected | None = None,
) -> Callable[[bytes], Any]:
    """`schema` is parsed, has no logical types, and `named` holds its definitions.

    It gives an Envelope if `whole`. Else it gives an Outline, twice as fast, and may refuse a good record.
    Given what is `expected`, it does not read the source table's names, and refuses a record with others.
    """
    compiler = _Compiler(named, expected)
    reading = f"p = {start}; before = after = lsn = sequence = ts_ms = ts_us = txId = None\n"
    origin = ORIGIN if expected is None else ()
    reading += "".join(f"{name} = None\n" for name in origin)
    code = ""
    for place, field in enumerate(schema["fields"]):
        name, kind = field["name"], field["type"]
        if name == "before":
            present = "d[p]" if isinstance(kind, list) and kind[0] == "null" else "True"
            reading += f"if {present}: before = partial(read_before, d, p)\n"
            reading += compiler.value(kind, None, compiler.skipped)
            code += "def read_before(d, p):\n" + _block(
                compiler.value(kind, "row", compiler.row) + "return row\n"
            )
        elif name == "after":
            reading += compiler.value(kind, "after", compiler.row)
        elif name == "source" and not whole:
            reading += compiler.rest(schema["fields"][place:])
            break
        elif name == "source":
            reading += compiler.value(kind, None, compiler.source)
        else:
            reading += compiler.value(kind, "op" if name == "op" else None)
    reading += "if p != len(d): raise ValueError('written with another schema')\n"
    source = f"Source({', '.join((*_SOURCE_TYPES, *origin))}, txId=txId)"
    made = (
        f"Envelope(op, after, {source}, before)"
        if whole
        else "Outline(op, after, before, lsn, txId, sequence)"
    )
    reading += f"return {made}\n"
    # Nothing of the schema is in this text: its names and types are looked up in `scope`.
    exec(code + "def read(d):\n" + _block(reading), compiler.scope)
    read: Callable[[bytes], Any] = compiler.scope["read"]
    return read


class _Compiler:
    """Its methods return lines that move `p` past a value, and put that in the variable `into` if one is named."""

    def __init__(self, named: dict[str, Any], expected: Expected | None) -> None:
        self._named = named
        self._wanted = _SOURCE_TYPES | (_ON_SLOW_PATH if expected is None else {})
        self._expected = {name: _encoded(text) for name, text in expected or ()}
        self.scope: dict[str, Any] = {"other": _other, "unpack": struct.unpack_from, "partial": partial}
        self.scope |= {"Envelope": Envelope, "Outline": Outline, "Source": Source}

    def value(
        self, kind: Any, into: str | None, record: Callable[[Any, str | None], str] | None = None
    ) -> str:
        if isinstance(kind, list) and len(kind) <= 2:
            branches = (
                f"{'elif' if number else 'if'} n == {number * 2}:\n{_block(self.value(branch, into, record))}"
                for number, branch in enumerate(kind)
            )
            return f"n = d[p]; p += 1\n{''.join(branches)}else: raise ValueError('no such branch')\n"
        definition = {"type": "union"} if isinstance(kind, list) else avro_branch(kind, self._named)
        name = _ALIKE.get(definition["type"], definition["type"])
        if name == "record" and record:
            return record(definition["fields"], into)
        if into is None and name in _SKIP:
            return _SKIP[name]
        if name in _READ:
            return _READ[name].format(into or "_")
        field = {"name": "value", "type": inlined(kind, self._named.get)}
        parsed = fastavro.parse_schema({"type": "record", "name": "__One", "fields": [field]})
        return f"{into or '_'}, p = other(d, p, {self._constant(parsed)})\n"

    def row(self, fields: list[dict[str, Any]], into: str | None) -> str:
        lines = "".join(self.value(field["type"], f"v{number}") for number, field in enumerate(fields))
        items = (f"{self._constant(field['name'])}: v{number}" for number, field in enumerate(fields))
        return f"{lines}{into} = {{{', '.join(items)}}}\n"

    def skipped(self, fields: list[dict[str, Any]], into: str | None) -> str:
        return "".join(self.value(field["type"], None) for field in fields) or "pass\n"

    def source(self, fields: list[dict[str, Any]], into: str | None) -> str:
        types = {field["name"]: avro_branch(field["type"], self._named)["type"] for field in fields}
        wanted = {name: name for name, kind in self._wanted.items() if types.get(name) == kind}
        lines = (
            self._exactly(fixed)
            if (fixed := self._fixed(field))
            else self.value(field["type"], wanted.get(field["name"]))
            for field in fields
        )
        return "".join(lines) or "pass\n"

    def _fixed(self, field: dict[str, Any]) -> bytes | None:
        """The bytes that this field of `source` must be, if any are expected."""
        text, kind = self._expected.get(field["name"]), field["type"]
        if text is None or avro_branch(kind, self._named)["type"] != "string":
            return None
        if not isinstance(kind, list):
            return text
        return (
            bytes([2 * kind.index("null")])
            if text == b"\0" and "null" in kind
            else bytes([2 * kind.index("string")]) + text
        )

    def _exactly(self, data: bytes) -> str:
        return (
            f"if d[p:(p := p + {len(data)})] != {self._constant(data)}: raise ValueError('another table')\n"
        )

    def rest(self, fields: list[dict[str, Any]]) -> str:
        """Takes the op and the change's place from the record's last fields, in one match."""
        groups: dict[Path, str] = {("op", "string"): "op", ("source", "lsn", "long"): "lsn"}
        groups |= {("source", "sequence", "string"): "sequence", ("source", "txId", "long"): "txId"}
        source = avro_branch(fields[0]["type"], self._named).get("fields", ())
        fixed: dict[Path, bytes] = {("source", f["name"]): data for f in source if (data := self._fixed(f))}
        record = {"type": "record", "fields": fields}
        rest = re.compile(pattern(record, self._named, groups, fixed=fixed), re.DOTALL)
        return (
            f"m = {self._constant(rest.match)}(d, p); p = m.end(); [{', '.join(rest.groupindex)}] = m.groups()\n"
            "if not lsn: raise ValueError('no lsn')\n"
            "op = op[1:].decode(); sequence = sequence and sequence[1:].decode(); txId = txId or b''\n"
        )

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name


def _encoded(text: str) -> bytes:
    stream = io.BytesIO()
    fastavro.schemaless_writer(stream, "string", text)
    return stream.getvalue()


def _block(lines: str) -> str:
    return indent(lines, " ")


def _other(data: bytes, position: int, schema: Any) -> tuple[Any, int]:
    stream = io.BytesIO(data)
    stream.seek(position)
    record: Any = fastavro.schemaless_reader(stream, schema)
    return record["value"], stream.tell()


def pattern(
    kind: Any,
    named: dict[str, Any],
    groups: dict[Path, str],
    path: Path = (),
    fixed: dict[Path, bytes] | None = None,
) -> bytes:
    """Returns a regular expression for `re.DOTALL`, which passes over fields several times as fast as Python.

    `groups` says what to capture, by the names that lead to a field and then its type. `fixed`
    has the only bytes that some fields may be.
    """
    if fixed and path in fixed:
        return re.escape(fixed[path])
    if isinstance(kind, list):
        branches = (
            rb"\x%02x%b" % (2 * number, pattern(branch, named, groups, path, fixed))
            for number, branch in enumerate(kind[:2])
        )
        return b"(?>%b)" % b"|".join(branches)
    definition = avro_branch(kind, named)
    if definition["type"] == "record" and len(definition["fields"]) <= _MOST_FIELDS.get(len(path), -1):
        fields = definition["fields"]
        return b"".join(
            pattern(field["type"], named, groups, (*path, field["name"]), fixed) for field in fields
        )
    plain = _PLAIN.get(definition["type"], _NEVER)
    group = groups.pop((*path, definition["type"]), None)
    return b"(?P<%b>%b)" % (group.encode(), plain) if group else plain
