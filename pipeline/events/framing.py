"""Where an Avro record names its writer's schema: in its first bytes, or in a Kafka header.

`reframe` moves a header's id in front of the record, so that whatever reads it needs only its bytes.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from confluent_kafka import Message

from pipeline.errors import Unusable

Kind = Literal["guid", "globalId", "contentId"]


class OtherId(NamedTuple):
    """Not Confluent's number: its GUID, or one of Apicurio's two numbers."""

    kind: Kind
    value: int


SchemaId = int | OtherId

_NUMBER = 5  # a zero and four bytes. Registries count from 1, and never beyond 2**31.
# (how a frame begins, where its id begins, its length, the id's kind). Those with \xff are only `reframe`'s.
_OTHER_FRAMES: tuple[tuple[bytes, int, int, Kind], ...] = (
    (b"\0\0\0\0\0", 1, 9, "globalId"),
    (b"\0\xffa", 3, 11, "globalId"),
    (b"\0\xffc", 3, 11, "contentId"),
    (b"\0\xff\1", 3, 19, "guid"),
    (b"\1", 1, 17, "guid"),
)
_PARTS = ("key", "value")
# header: (the part that it describes, {its value's length: what goes before that value})
_HEADERS = {
    name.format(part): (part, openings)
    for part in _PARTS
    for name, openings in {
        "__{}_schema_id": {5: b"", 17: b"\0\xff"},
        "apicurio.{}.globalId": {8: b"\0\xffa"},
        "apicurio.{}.contentId": {8: b"\0\xffc"},
    }.items()
}


def frame_of(data: bytes) -> bytes:
    """The bytes before the record."""
    for opening, _, length, _ in _OTHER_FRAMES:
        if data.startswith(opening):
            return data[:length]
    return data[:_NUMBER]


def schema_id(frame: bytes) -> SchemaId:
    for opening, start, length, kind in _OTHER_FRAMES:
        if frame.startswith(opening) and len(frame) == length:
            return OtherId(kind, int.from_bytes(frame[start:]))
    if len(frame) != _NUMBER or frame[0] or frame[1] > 127 or not any(frame):
        raise Unusable("malformed")
    return int.from_bytes(frame)


def reframe(messages: Sequence[Message]) -> None:
    """Changes them in place, and must do so only once.

    Headers are costly to read. Records that name their own format begin alike, so one of each beginning tells.
    """
    begin_alike = len(set(map(itemgetter(slice(4)), filter(None, map(Message.value, messages))))) == 1
    among = [next(filter(Message.value, reversed(messages))), messages[-1]] if begin_alike else messages
    unlike = {(message.value() or b"")[:4]: message for message in among}
    if not any(map(_frames, (*messages[:1], *unlike.values()))):
        return
    message: Any
    for message in messages:
        frames = _frames(message)
        if "key" in frames and _is_bare(key := message.key()):
            message.set_key(frames["key"] + key)
        if "value" in frames and _is_bare(value := message.value()):
            message.set_value(frames["value"] + value)


def _frames(message: Message) -> dict[str, bytes]:
    """Of two headers for one part the last counts: a record that was copied may still have its old one."""
    frames = {}
    headers: Any = message.headers()
    for name, value in headers or ():
        if name in _HEADERS and value:
            part, openings = _HEADERS[name]
            if len(value) in openings:
                frames[part] = openings[len(value)] + value
    return frames


def _is_bare(data: bytes | None) -> bool:
    """The serializers for JSON Schema write the same headers, and their JSON needs no schema."""
    return data is not None and not (data.startswith(b'{"') and data.endswith(b"}"))
