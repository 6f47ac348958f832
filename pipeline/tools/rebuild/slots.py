"""Knows since when the replication slot has surely passed over no change.

Postgres cannot tell a slot from an earlier one of its name. But none can be dropped or moved on while a reader holds
it, and one that is made or moved later has a later position. So the slot is looked at often, and what was seen is
kept for the next run. Where neither shows that it is the same, it counts as new.
"""

import time

import msgspec
import psycopg

from pipeline.clickhouse import fingerprints
from pipeline.clickhouse.server import Server
from pipeline.source import snapshot

_LOOK_SECONDS = 1


class _Seen(msgspec.Struct, frozen=True):
    since: int  # it has all that was committed after this lsn
    at: int  # the lsn at which it was last seen
    reader: str


class SlotWatch:
    def __init__(self, server: Server, postgres: psycopg.Connection, slot: str) -> None:
        self._server, self._postgres, self._slot = server, postgres, slot
        self._name = f"slot of {slot}__0"  # no table can have it
        stored = fingerprints.load(server).get(self._name, {}).get(0, "{}")
        self._seen = msgspec.json.decode(stored, type=dict[str, _Seen])
        self._looked_at = 0.0

    def has_all_since(self, lsn: int) -> bool:
        self.look()
        return bool(self._seen) and all(each.since <= lsn for each in self._seen.values())

    def look_if_due(self) -> None:
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self.look()

    def look(self) -> int:
        """Returns the present lsn."""
        lsn, slots = snapshot.slot_positions(self._postgres, self._slot)
        seen = {}
        for name, position, reader in slots:
            last = self._seen.get(name)
            same = last and (position <= last.at or (reader and reader == last.reader))
            since = min(last.since, position) if last and same else position
            seen[name] = _Seen(since, max(lsn, position), reader)
        if _lasting(seen) != _lasting(self._seen):
            fingerprints.save(self._server, self._name, 0, msgspec.json.encode(seen).decode())
        self._seen, self._looked_at = seen, time.monotonic()
        return max([lsn, *(each.at for each in seen.values())])


def _lasting(seen: dict[str, _Seen]) -> dict[str, tuple[int, str]]:
    return {name: (each.since, each.reader) for name, each in seen.items()}
