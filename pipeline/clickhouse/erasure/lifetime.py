"""Works out from when until when a key was one row's. Keys change, and another row may take the one that was left."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from pipeline.clickhouse.erasure.stored import StoredRow
from pipeline.rows.forgotten import Identifier, Move
from pipeline.rows.suppression import NOW, SuppressionState, same_epoch


class Claim(NamedTuple):
    """The row that had this key at this place is the person's."""

    key: Identifier
    place: int = NOW
    since: int = 0  # where it took the key, if that is known
    onward: bool = True  # and stays theirs under a later key. A tied row may not.
    shared: bool = False  # the person only points at it, so what refers to it is not theirs
    named: bool = False  # it describes the person, and is not merely tied to them


class KeyLifetime(NamedTuple):
    since: int
    until: int  # NOW while it lasts
    inherited: bool = False  # another row is known to have had the key before
    taken: bool = False  # or to have it now

    def covers(self, place: int) -> bool:
        """Says whether the version at this place is this row's. One that only a repair wrote has no place."""
        return self.since <= place <= self.until or (not place and self.until == NOW)

    def covers_reference(self, place: int) -> bool:
        """Says whether a row that referred to the key there referred to this one."""
        if self.inherited and place < self.since and same_epoch(place, self.since):
            return False
        return not self.taken or (place <= self.until and same_epoch(place, self.until))


def lifetimes_of(
    claim: Claim, stored: Sequence[StoredRow], moves: Sequence[Move], state: SuppressionState
) -> list[KeyLifetime]:
    """Returns the claimed row's lifetime, and then an instant for each of its versions that lies before that.

    A row is logged before it waits for its key. Where no commit position corrects that, its place is among those of
    the key's holder before, and only the order of the versions shows whose it is. So may a repaired row's be.
    """
    freed = max((version.known_by for version in stored if version.deleted), default=0)
    present = [each for each in takewhile(lambda each: not each.deleted, reversed(stored)) if each.is_row]
    places = {each.place for each in present if each.place <= freed or each.is_repair}
    if claim.place in places and not claim.since:
        claim = claim._replace(place=NOW)
    lifetime = _lifetime_of(claim, stored, moves, state)
    if claim.place == NOW:  # the row that the view shows is meant, whatever its place
        places.update(each.place for each in present[:1])
    early = (each for each in places if lifetime.until == NOW and not lifetime.covers(each))
    return [lifetime, *(KeyLifetime(each - 1, each, inherited=True, taken=True) for each in early)]


def _lifetime_of(
    claim: Claim, stored: Sequence[StoredRow], moves: Sequence[Move], state: SuppressionState
) -> KeyLifetime:
    """Returns the claimed row's lifetime. Key changes bound it; a row deleted and inserted again is the same."""
    ends = {move.left for move in moves if move.old.stored == claim.key.stored}
    # Another row's instant does not cut this one's lifetime in two.
    instants = [range(each, each + 3) for each in state.starts if each + 2 in state.ends]
    passed = {place for each in instants if claim.place not in each for place in each}
    listed = {end - 1 for end in state.ends if end not in passed}
    # A key that a row moves to was free by then, also if its leaving is unread, or was a delete.
    freed = min([claim.place, *(version.place for version in stored if version.deleted)])
    arrivals = sorted((move.arrived for move in moves if move.new.stored == claim.key.stored), reverse=True)
    firsts = {each % 2**64: each for each in arrivals}  # by lsn: a repeat may have another commit position
    bounds = ends | listed | {each - 2 for each in firsts.values() if each - 2 > freed}
    place, last = claim.place, max(ends | listed, default=NOW)
    later = [version.place for version in stored] + state.starts
    if place == NOW and all(each <= last for each in later) and not (stored and stored[-1].is_row):
        place = last  # nobody has had the key since, so its last holder is meant
    until = min((end for end in bounds if end >= place), default=NOW)
    since = max((end + 1 for end in bounds if end < place), default=0)
    inherited = bool(since)
    if state.at(place) and not state.plain:
        since = max([since, *(start for start in state.starts if start <= place)])
    # The change itself is left out, so that reading it again does not lead on to the new key.
    last_own = until - (until in ends and not claim.onward)
    # A key that is left is held until somebody takes it. A rebuild's table may not have their row yet.
    has_later_row = any(each.is_row and each.place > until for each in stored)
    taken = has_later_row or max(arrivals, default=0) > until or (until in listed and not state.held)
    return KeyLifetime(max(since, claim.since), last_own, inherited, taken)


def missing_boundaries(lifetime: KeyLifetime, state: SuppressionState) -> Iterator[int]:
    """Yields the boundaries that the list lacks, to suppress the key for this lifetime."""
    if not state.at(lifetime.since):
        yield 2 * lifetime.since + 1
        if lifetime.inherited:  # so that ties tell its rows from those of the one before
            yield 2 * lifetime.since
    for edge in state.boundaries:
        if lifetime.since < edge // 2 <= lifetime.until and not state.at(edge // 2):
            yield edge + 1
    if lifetime.until == lifetime.since + 1 and state.at(lifetime.until):
        return  # an instant inside another row's period, which goes on
    if lifetime.until != NOW and all(edge // 2 != lifetime.until + 1 for edge in state.boundaries):
        yield 2 * (lifetime.until + 1)


def forgotten_places(state: SuppressionState) -> Iterator[int]:
    """Yields one place in each period in which the key is suppressed."""
    starts = [0, *(edge // 2 for edge in state.boundaries)]
    return (place for place in starts if state.at(place))
