"""Updates the list from a batch: forgotten rows' new keys, and rows that become a person's or cease to be."""

import logging
from collections.abc import Callable, Collection, Iterator

from pipeline.clickhouse import catalog, conditions, suppressed
from pipeline.clickhouse.condition_kinds import INCOMPLETE, gap_notices
from pipeline.clickhouse.erasure import stored
from pipeline.clickhouse.erasure.copies import Copies, Copy
from pipeline.clickhouse.erasure.erase import erase, restart_rebuilds
from pipeline.clickhouse.erasure.lifetime import Claim
from pipeline.clickhouse.erasure.trail import Trail
from pipeline.clickhouse.tables import MOVED
from pipeline.clickhouse.target import Target
from pipeline.rows.forgotten import Identifier, Match, Move, Values
from pipeline.rows.plan import VersionedRows
from pipeline.rows.suppression import HOLD, Entry, Suppression, reachable
from pipeline.rows.version import versions_of

log = logging.getLogger(__name__)


def before_storing(target: Target, batch: Collection[VersionedRows]) -> None:
    """Follows the batch's key changes. If the list grows, the batch fails at its fence and is read again."""
    moves = [move for each in batch for move in each.moves]
    named = [one for each in batch for one in each.matches if one.by == "value"]
    if not (moves or named):
        return
    own = Copy(target.layout.table, target)
    latest = _latest(own, named) if named else {}
    claims = [Claim(each.key, each.place) for each in named if latest.get(each.key.stored, 0) <= each.version]

    def subject(trail: Trail) -> None:  # by its list, since another worker may have ended a period meanwhile
        trail.note_moves(own.name, moves)
        trail.claim(own.name, [*claims, *_claims(own, trail.suppression, moves)])

    _withdraw_mistakes(own, moves)
    if any(_claims(own, target.policy.suppression, moves)):
        before = suppressed.tag_lists(target.server, [own.name], {})
        _erase(own, subject)
        if suppressed.tag_lists(target.server, [own.name], before) != before:
            _restart_snapshot(target)
    elif claims:
        _erase(own, subject)


def _restart_snapshot(target: Target) -> None:
    """One that was taken after a forgotten row had left its key has left out whoever took that key."""
    if (shadow := catalog.load(target.server, target.layout.table).shadow) and shadow.from_snapshot:
        restart_rebuilds(target.server, [shadow.table])


def after_storing(target: Target, batch: Collection[VersionedRows]) -> None:
    """Erases what refers to newly tied rows, and releases untied ones. Only a row's last version counts."""
    seen = [one for each in batch for one in each.matches if one.by != "value"]
    if not seen:
        return
    own = Copy(target.layout.table, target)
    latest = _latest(own, seen)
    markers = (rows.filter(rows["_deleted"].cast("bool")) for each in batch for rows in each.rows)
    deletes = {each.packed for rows in markers for each in versions_of(rows)}
    last = {each.key.stored: each for each in sorted(seen, key=lambda each: each.version)}
    current = [
        each
        for key, each in last.items()
        # A row that came and went within this batch was still the person's.
        if latest.get(key, 0) <= each.version or (each.by != "living" and latest[key] in deletes)
    ]
    release(target, current)
    theirs = [each for each in current if each.by != "living"]

    def subject(trail: Trail) -> None:
        trail.hold(own.name, own.key, [each.key for each in theirs if each.by == "tie"])
        for each in theirs:
            for names, known in each.referred.items():
                trail.hold(own.name, names, [known])

    if any(each.by == "tie" or each.referred for each in theirs):
        _erase(own, subject)


def _claims(own: Copy, suppression: Suppression, moves: list[Move]) -> Iterator[Claim]:
    """Yields each row that leaves a forgotten key, from then on, or that takes one which was named early.

    Read on the new key's partition, the old key may only seem forgotten: its partition may not have told yet that
    the person has left it. So nothing earlier is erased for that, and `_withdraw_mistakes` can undo the rest.
    """

    def is_forgotten(key: Identifier, place: int) -> bool:
        state = own.state(suppression, key)
        leavings = (each.left for each in moves if each.old.stored == key.stored and each.left < place)
        return state.at(place) and not any(state.at(left + 1) for left in leavings)

    for move in moves:
        if suppression.are_one(own.name, own.key, move.old.texts, move.new.texts):
            continue
        if move.ordered and is_forgotten(move.new, move.arrived - 2):
            since = max(
                (each for each in own.state(suppression, move.new).starts if each < move.arrived - 1),
                default=0,
            )
            if not since or _are_one_change(since + 1, move.arrived):
                yield Claim(move.old, move.left)
            else:  # the person had the key already, and has been deleted: this ends their period
                yield Claim(move.new, since, since)
        elif is_forgotten(move.old, move.arrived or move.left):
            yield Claim(move.old, move.left, since=move.arrived or move.left)


def _withdraw_mistakes(own: Copy, moves: list[Move]) -> None:
    """Takes a row off the list that was taken for the person, and turns out to be their key's next holder."""
    suppression = own.target.policy.suppression
    for move in moves:
        if move.arrived - 1 in own.state(suppression, move.new).starts:
            old = own.state(suppression, move.old)
            places = [move.arrived, *(end - 1 for end in old.ends if _are_one_change(end - 1, move.arrived))]
            if not any(map(old.at, places)):
                give_back(own, [own.name], list(suppression.withdrawals(own.name, move.arrived)))


def _are_one_change(place: int, other: int) -> bool:
    """Compares by lsn, since Debezium may repeat a change under another commit position."""
    return place % 2**64 == other % 2**64


def _latest(own: Copy, matches: list[Match]) -> dict[Values, int]:
    """Returns each key's highest stored version. For a rebuild, the live table may know a higher one."""
    copies, keys = [own], {each.key.stored for each in matches}
    if not own.target.layout.live:
        live = Copies(own.target.server, own.target.config, [own.name]).live.get(own.name)
        copies += [live] if live and _is_alike(live, own) else []
    latest: dict[Values, int] = {}
    for copy in copies:
        for key, versions in stored.versions(copy.target, copy.physical(copy.key), keys).items():
            # A link has the version of its delete, whose offset is one of another partition.
            numbers = (each.number for each in versions if each.suffix != MOVED)
            latest[key] = max([latest.get(key, 0), *numbers])
    return latest


def _is_alike(copy: Copy, own: Copy) -> bool:
    same_stream = copy.target.layout.stream == own.target.layout.stream
    return same_stream and copy.has_the_key and copy.follows_the_config(copy.key)


def _erase(own: Copy, subject: Callable[[Trail], None]) -> None:
    """Erases the subject from the live tables, and from those that rebuilds are filling."""
    config = own.target.config

    def look(copies: Copies, suppression: Suppression) -> list[Trail]:
        trails = []
        for chosen in [copies.live] + [copies.live | copies.shadows] * bool(copies.shadows):
            usable = {name: copy for name, copy in chosen.items() if copy.has_the_key}
            if own.name not in usable or not _is_alike(usable[own.name], own):
                usable[own.name] = own
            trails.append(Trail(config, usable, suppression, permanent=False, live=copies.all_live))
            subject(trails[-1])
            trails[-1].follow()
        return trails

    erase(own.target.server, config, [own.name], look, thorough=False)


def release(target: Target, current: list[Match]) -> None:
    """Ends the holds on the values of those rows that are not forgotten, so that what refers to them is copied."""
    own, suppression, config = Copy(target.layout.table, target), target.policy.suppression, target.config
    entries = []
    for each in (each for each in current if each.by == "living"):
        for names, known in {own.key: each.key, **each.referred}.items():
            for form, texts in own.forms(names, known).items():
                if (state := suppression.state(own.name, form, texts)).held:
                    entries.append(suppression.entry(own.name, texts, form, HOLD, state.hold + 1))
    ends = {frozenset(entry.columns) for entry in entries}
    children = [
        name
        for name, table in config.tables.items()
        if any(tie.table == own.name and frozenset(tie.references or own.key) in ends for tie in table.ties)
    ]
    give_back(own, children, entries)


def give_back(own: Copy, tables: list[str], entries: list[Entry]) -> None:
    """Adds entries that end a suppression, after a notice for each table that has skipped rows under it."""
    config = own.target.config
    cause = f"A row of {own.name} counted as a forgotten person's, and no longer does. Rows may be missing."
    for name in reachable(config, tables) if entries else ():
        if config.tables[name].envelope == "outbox":  # nothing could close its notice
            log.warning("%s: %s Run `brew-cdc replay --from earliest --table %s`.", name, cause, name)
        else:
            cure = f"Run `brew-cdc verify --repair {name}`."
            conditions.warn(own.target.server, INCOMPLETE.of(name, cause, cure))
            if live := catalog.load(own.target.server, name).live:
                why = f"a row of {own.name} counted as a forgotten person's for a while"
                conditions.add(own.target.server, gap_notices(live, config.tables[name], why))
    suppressed.add(own.target.server, entries)
