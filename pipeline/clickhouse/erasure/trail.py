"""Follows a person through key changes and ties: which stored rows are theirs, and which tags will keep them away."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import call, eq
from typing import Any, NamedTuple

from pipeline.clickhouse import tables
from pipeline.clickhouse.erasure import stored
from pipeline.clickhouse.erasure.copies import Copy
from pipeline.clickhouse.erasure.lifetime import Claim, KeyLifetime, lifetimes_of, missing_boundaries
from pipeline.clickhouse.erasure.mentions import Mention
from pipeline.clickhouse.erasure.spellings import Ask, absorbs, spellings
from pipeline.clickhouse.erasure.stored import StoredRow
from pipeline.common.side_by_side import side_by_side
from pipeline.config.settings import Config
from pipeline.config.ties import Tie
from pipeline.rows.forgotten import Identifier, Move, Values, equals
from pipeline.rows.suppression import HOLD, NOW, PERIOD, Entry, Suppression, identifies, referred

Names = tuple[str, ...]
Single = tuple[Values, int]  # a key and a version


_BY_TABLE: Callable[[], Any] = partial(defaultdict, set)


@dataclass
class Findings:
    """By table. Keys are in the config's order."""

    # The keys that are the person's in every stored version.
    whole: dict[str, set[Values]] = field(default_factory=_BY_TABLE)
    # Their versions of keys that others have had too, and of those keys the ones that they had last.
    single: dict[str, set[Single]] = field(default_factory=_BY_TABLE)
    last_held: dict[str, set[Values]] = field(default_factory=_BY_TABLE)
    # Their versions of rows with another owner or key now.
    moved: dict[str, set[Single]] = field(default_factory=_BY_TABLE)
    rows: dict[str, set[Values]] = field(default_factory=_BY_TABLE)  # each row once, under its last key
    shared: dict[str, set[Values]] = field(default_factory=_BY_TABLE)  # rows that others point at too
    entries: set[Entry] = field(default_factory=set)  # those that the list lacks
    unreached: set[str] = field(default_factory=set)  # tables with a tie that could not be followed
    warnings: set[str] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)  # warnings of what the list cannot promise
    left: set[str] = field(default_factory=set)  # where something of the person may stay, and why
    mentions: dict[str, set[Mention]] = field(default_factory=_BY_TABLE)  # in rows that are not theirs
    anywhere: bool = False  # their pseudonyms were looked for in every table

    def versions(self, table: str) -> set[Single]:
        whole = self.whole[table]
        return {each for each in self.single[table] | self.moved[table] if each[0] not in whole}


class _Stored(NamedTuple):
    """What a table has under some keys."""

    versions: dict[Values, list[StoredRow]]  # with the columns that ties refer to
    has_journal: bool  # of key changes, as of after the versions were read


class _Tied(NamedTuple):
    """What one tie leads to."""

    objection: str | None  # why it could not be followed, for some parents or all
    claims: list[Claim] | None = None  # None if it was not followed at all
    versions: dict[Values, list[StoredRow]] = {}  # as in `_Stored`
    past: set[Single] = set()  # the versions that were tied to the parents


class Trail:
    """One search for a person's rows. It lists tied rows for good if `permanent`, else while they are tied."""

    def __init__(
        self,
        config: Config,
        copies: dict[str, Copy],
        suppression: Suppression,
        *,
        permanent: bool = True,
        live: dict[str, Copy] | None = None,
    ) -> None:
        """`live` tells who else points at a row, where `copies` are not filled yet."""
        self.config, self.copies, self.suppression = config, copies, suppression
        self.findings = Findings()
        self.order: dict[str, None] = {}  # the tables, as they were reached
        self._permanent = permanent
        self._live = live or copies
        self._moves: dict[tuple[str, Values], list[Move]] = defaultdict(list)
        self._lifetimes: dict[tuple[str, Values], list[KeyLifetime]] = defaultdict(list)
        self._pending: list[tuple[str, list[Claim], bool, _Stored | None]] = []
        # Values beside keys that ties refer to, by table and columns. They are followed last.
        self._referred: dict[tuple[str, Names], dict[Values, Identifier]] = defaultdict(dict)
        self._followed: set[tuple[str, Names, Values]] = set()
        self.named: dict[str, set[Values]] = (
            _BY_TABLE()
        )  # the keys of rows that describe the person themselves
        self.ask_source: Ask = lambda *_: None
        self.claimed: dict[str, dict[Values, Identifier]] = defaultdict(dict)  # keys that only they have

    def note_moves(self, table: str, moves: Iterable[Move]) -> None:
        for move in moves:
            for end in (move.old, move.new):
                self._moves[table, end.stored].append(move)

    def claim(self, table: str, claims: Iterable[Claim]) -> None:
        """Adds rows to follow, which are to be forgotten for good."""
        self._pending.append((table, list(claims), True, None))

    def hold(self, table: str, names: Names, values: Iterable[Identifier]) -> None:
        """Adds values that a forgotten row has: whatever refers to them is the person's."""
        if names == self.copies[table].key:
            values = list(values)
            self._hold(table, names, values)
            self._follow_ties(table, names, values, permanent=False)
        elif names in referred(self.config, table):
            self._referred[table, names] |= {each.stored: each for each in values}

    def has_now(self, table: str, key: Values) -> bool:
        """Says whether the key is the person's at present."""
        return any(lifetime.until == NOW for lifetime in self._lifetimes.get((table, key), ()))

    def follow(self) -> Findings:
        while True:
            while self._pending:
                self._follow_claims(*self._pending.pop())
            # Only now is it known which of the rows that share a value are the person's own.
            for (table, names), values in list(self._referred.items()):
                self._follow_referred(table, names, values)
            if not self._pending:
                return self.findings

    def _ends(self, copy: Copy) -> list[Names]:
        """Returns the stored columns beside its key that each tie to this table refers to."""
        return list(filter(copy.stores, referred(self.config, copy.name)))

    def _follow_claims(self, table: str, claims: list[Claim], permanent: bool, read: _Stored | None) -> None:
        """Follows these rows. The tie that has led to them has `read` them already."""
        copy = self.copies[table]
        ends = self._ends(copy)
        self.named[table] |= {claim.key.stored for claim in claims if claim.named}
        known = self._lifetimes
        claims = [c for c in claims if not any(each.covers(c.place) for each in known[table, c.key.stored])]
        self.order.setdefault(table)
        key, keys = copy.physical(copy.key), {claim.key.stored for claim in claims}
        names = [name for each in ends for name in each]
        versions, has_journal = read or _Stored(
            stored.versions(copy.target, key, keys, copy.physical(names)),
            bool(keys) and tables.tracks_origins(copy.target.server, copy.target.layout),
        )
        self.note_moves(table, stored.moves(copy.target, key, keys, in_journal=has_journal))
        parents: list[Identifier] = []
        linked: list[Claim] = []
        for claim in claims:
            own, moves = versions.get(claim.key.stored, []), self._moves[table, claim.key.stored]
            respelled = [m for m in moves if self._is_respelling(copy, m)]
            linked += [claim._replace(key=end) for move in respelled for end in (move.old, move.new)]
            moves = [move for move in moves if move not in respelled]
            lifetimes = lifetimes_of(claim, own, moves, copy.state(self.suppression, claim.key))
            self._lifetimes[table, claim.key.stored] += lifetimes
            lifetime = lifetimes[0]
            theirs = [version for version in own if any(each.covers(version.place) for each in lifetimes)]
            if lifetime.until != NOW and not any(version.place for version in theirs):
                theirs = []  # a repair has written the key's next holder
            self._mark_for_deletion(table, claim.key.stored, own, theirs, lifetime)
            if claim.place == NOW != lifetime.until:
                self.findings.warnings.add(f"A key of {table} has been changed. Its last holder is meant.")
            for span in lifetimes:
                linked += _linked(claim, span, moves)
                if permanent:
                    self._list(table, claim.key, span, theirs if claim.named else [])
            if not claim.shared:
                parents.append(claim.key)
                if not lifetime.taken:
                    self.claimed[table].setdefault(claim.key.stored, claim.key)
                if not (lifetime.taken or (permanent and lifetime.until == NOW)):
                    self._hold(table, copy.key, [claim.key], anyway=True)
            for version in filter(lambda each: each.is_row, theirs):
                row = dict(zip(names, version.values, strict=True))
                for each in ends:
                    if None not in (values := tuple(row[name] for name in each)):
                        self._referred[table, each].setdefault(values, copy.known(each, values))
        if linked:
            self._pending.append((table, linked, permanent, None))
        self._follow_ties(table, copy.key, parents, permanent=permanent and self._permanent)

    def _mark_for_deletion(
        self, table: str, key: Values, own: list[StoredRow], theirs: list[StoredRow], lifetime: KeyLifetime
    ) -> None:
        if not theirs:
            return
        if lifetime.until == NOW:
            self.findings.rows[table].add(key)
        if len(theirs) == len(own):
            self.findings.whole[table].add(key)
            return
        self.findings.single[table] |= {(key, version.number) for version in theirs}
        if theirs[-1] is own[-1]:  # else an earlier holder's row might show again, its delete merged away
            self.findings.last_held[table].add(key)

    def _is_respelling(self, copy: Copy, move: Move) -> bool:
        texts = (end.texts or copy.known(copy.key, end.stored).texts for end in (move.old, move.new))
        return self.suppression.are_one(copy.name, copy.key, *texts)

    def _list(self, table: str, key: Identifier, lifetime: KeyLifetime, seen: list[StoredRow]) -> None:
        """Adds the key's lifetime. A start where the person was last `seen` tells a later arrival from theirs."""
        copy, last = self.copies[table], max((each.known_by for each in seen), default=0)
        for form, texts in copy.forms(copy.key, key).items():
            state = self.suppression.state(table, form, texts)
            edges = list(missing_boundaries(lifetime, state))
            if last and lifetime.until == NOW and not (lifetime.since or state.starts):
                edges.append(2 * last + 1)
            self.findings.entries |= {
                self.suppression.entry(table, texts, form, "" if edge == 1 else PERIOD, edge)
                for edge in edges
            }

    def _hold(self, table: str, names: Names, values: Iterable[Identifier], *, anyway: bool = False) -> None:
        for form, texts in (each for one in values for each in self.copies[table].forms(names, one).items()):
            state = self.suppression.state(table, form, texts)
            if not (state.held if anyway else state.covers_reference()):
                self.findings.entries.add(self.suppression.entry(table, texts, form, HOLD, state.hold + 1))

    def _follow_referred(self, table: str, names: Names, values: dict[Values, Identifier]) -> None:
        wanted = {key: each for key, each in values.items() if (table, names, key) not in self._followed}
        if not wanted:
            return
        shared = [(child, tie) for child, tie in self._ties_to(table, names) if tie.shared]
        users = [(table, names, names)]
        users += [(*each, tie.references) for child, tie in shared for each in self._pointers(child, tie)]
        used = {value for each in users for value in self._used_by_others(*each, table, wanted.values())}
        for child, _ in shared:
            self.findings.shared[child] = self.findings.shared[child] - wanted.keys() | used
        free = [each for key, each in wanted.items() if key not in used]
        self._followed |= {(table, names, each.stored) for each in free}
        self._hold(table, names, free)
        self._follow_ties(table, names, free, permanent=self._permanent)

    def _pointers(self, table: str, tie: Tie) -> Iterator[tuple[str, Names]]:
        """Yields whatever else may point at the rows of a shared tie: by a tie in either direction, or by its name."""
        for other in self.config.tables[table].ties:
            if other.shared and other != tie and other.columns == tie.columns:
                yield other.table, other.references
        key = self.config.tables[table].key
        for name, settings in self.config.tables.items():
            own = [each for each in settings.ties if each.table == table and not each.shared]
            yield from ((name, each.columns) for each in own if (each.references or key) == tie.columns)
            if name != table and len(tie.references) == 1:
                yield from ((name, (each,)) for each in settings.columns if each.endswith(tie.references[0]))

    def _used_by_others(
        self, table: str, names: Names, ends: Names, origin: str, values: Collection[Identifier]
    ) -> Iterator[Values]:
        """Yields those of the origin's values that a live row of this table has, which is not the person's."""
        copies = {each[table] for each in (self.copies, self._live) if table in each}
        for copy in (each for each in copies if each.stores(names)):
            given, _ = self.referring(copy, names, self.copies[origin], ends, values)
            for key, found in stored.live_holders(
                copy.target, copy.physical(copy.key), copy.physical(names), given
            ):
                if not self.has_now(table, key):
                    yield given[found]

    def _ties_to(self, table: str, names: Names) -> Iterator[tuple[str, Tie]]:
        for child, settings in self.config.tables.items():
            for tie in settings.ties:
                ends = tie.references or self.config.tables[table].key
                if tie.table == table and set(ends) == set(names):
                    yield child, tie

    def _follow_ties(self, table: str, names: Names, values: list[Identifier], *, permanent: bool) -> None:
        """Claims the rows that refer to these values of a table's columns."""
        ties = [
            (self.copies[child], tie)
            for child, tie in self._ties_to(table, names)
            if values and child in self.copies
        ]
        found = side_by_side(lambda each: self._follow_tie(*each, names, values), ties)
        claimed = [copy.target.layout for (copy, _), tied in zip(ties, found, strict=True) if tied.claims]
        journals = tables.tracking_origins(self.copies[table].target.server, claimed)
        for (copy, tie), tied in zip(ties, found, strict=True):
            if tied.past:
                self.findings.moved[copy.name] |= tied.past
            if tied.claims is not None:
                read = _Stored(tied.versions, copy.target.layout.physical in journals)
                self._pending.append((copy.name, tied.claims, permanent and not tie.shared, read))
            if tied.objection:
                self.findings.unreached.add(copy.name)
                self.findings.left.add(tied.objection)
        for child, settings in self.config.tables.items():
            for tie in settings.ties:
                if tie.table == table and not self.copies[table].stores(tie.references):
                    self.findings.left.add(
                        f"{table} does not store all of {', '.join(tie.references)}, so the tie of {child} was "
                        "not followed."
                    )

    def referring(
        self, copy: Copy, columns: Names, parent: Copy, ends: Names, values: Collection[Identifier]
    ) -> tuple[dict[Values, Values], str | None]:
        """Returns what these columns hold where they refer to the parent's values, and why that may not be all."""
        found, objection = {}, None
        for each in values:
            try:
                if own := copy.taken_from(columns, parent, ends, each):
                    found[own.stored] = each.stored
            except LookupError:
                objection = (
                    f"The key of {parent.name} is hashed and its tie in {copy.name} is not. Forget by key."
                )
        folds = dict(zip(columns, self.suppression.folds(parent.name, ends).values(), strict=False))
        if all(absorbs(copy, *each) for each in folds.items()) or not copy.follows_the_config(columns):
            return found, objection
        texts = {each.texts or parent.known(ends, each.stored).texts: each.stored for each in values}
        spelled, complete = spellings(copy, folds, list(filter(None, texts)), self.ask_source)
        found = {own.stored: texts[each] for each, its in spelled.items() for own in its} | found
        if None in texts or not complete:
            objection = (
                f"{copy.name} may hold other spellings of the person's {', '.join(columns)}, whose pseudonyms differ. "
                f"Name the person by {', '.join(ends)} with postgres.dsn set, or give those a `fold` and rebuild."
            )
        return found, objection

    def parents_of(self, copy: Copy, tie: Tie, keys: set[Values]) -> Iterator[tuple[Values, Identifier]]:
        """Yields each of these keys with the key of a row that it has referred to by a tie."""
        parent, names, width = self.copies[tie.table], (*tie.columns, *tie.where), len(tie.columns)
        with suppress(LookupError, ValueError):  # `_follow_tie` tells why such a tie cannot be followed
            tests = [_test(copy, name, text) for name, text in tie.where.items()]
            found = stored.versions(copy.target, copy.physical(copy.key), keys, copy.physical(names))
            for key, row in ((key, each.values) for key, versions in found.items() for each in versions):
                if None not in row and all(map(call, tests, row[width:])):
                    known = copy.known(tie.columns, row[:width])
                    if own := parent.taken_from(parent.key, copy, tie.columns, known):
                        yield key, own

    def _follow_tie(self, copy: Copy, tie: Tie, ends: Names, parents: list[Identifier]) -> _Tied:
        """Finds the rows that one tie binds to these parents. It changes nothing, so several run side by side."""
        table, tied_to = copy.name, tie.references or self.config.tables[tie.table].key
        columns = tuple(tie.columns[tied_to.index(name)] for name in ends)
        names = (*columns, *tie.where)
        if not copy.stores(names):
            return _Tied(f"{table} does not store all of {', '.join(names)}, so its tie was not followed.")
        if not all(identifies(copy.settings.columns[name].rule) for name in names):
            return _Tied(
                f"The rules of {', '.join(names)} in {table} merge values, so its tie was not followed."
            )
        try:
            tests = [_test(copy, name, text) for name, text in tie.where.items()]
        except ValueError as error:
            return _Tied(f"The tie of {table} to {tie.table} can match no row: in its `where`, {error}.")
        referring, objection = self.referring(copy, columns, self.copies[tie.table], ends, parents)
        by_key = ends == self.copies[tie.table].key
        values = {
            own: self._lifetimes.get((tie.table, each)) if by_key else None for own, each in referring.items()
        }

        def matches(version: StoredRow) -> bool:
            own, rest = version.values[: len(columns)], version.values[len(columns) : len(names)]
            lifetimes = values[own] or [KeyLifetime(0, NOW)] if own in values else []
            passes = (value is not None and test(value) for test, value in zip(tests, rest, strict=True))
            return any(each.covers_reference(version.shared_place) for each in lifetimes) and all(passes)

        key = copy.physical(copy.key)
        keys = set(copy.in_order(stored.find_keys(copy.target, copy.physical(columns), set(values))))
        referred_to = copy.physical(name for each in self._ends(copy) for name in each)
        claims, read, past = [], {}, set[Single]()
        for row_key, versions in stored.versions(
            copy.target, key, keys, [*copy.physical(names), *referred_to]
        ).items():
            # A row is whose it was last. One that was only cut loose, as by ON DELETE SET NULL, is nobody else's.
            owned = [each for each in versions if each.is_row and None not in each.values[: len(columns)]]
            known = copy.known(copy.key, row_key)
            # One that went to another forgotten person has left only a marker.
            passed_on = versions[-1].deleted and copy.state(self.suppression, known).held
            if owned and matches(owned[-1]) and not passed_on:
                claims.append(Claim(known, owned[-1].place or NOW, onward=False, shared=tie.shared))
                read[row_key] = [each._replace(values=each.values[len(names) :]) for each in versions]
            past |= {(row_key, each.number) for each in versions if not each.deleted and matches(each)}
        return _Tied(objection, claims, read, past)


def _linked(claim: Claim, lifetime: KeyLifetime, moves: Iterable[Move]) -> Iterator[Claim]:
    """Yields the same row under its previous and its next key, by a move that has the source's key if any."""
    key, moves = claim.key.stored, sorted(moves, key=lambda move: move.old.texts is None)
    arrivals = [
        move for move in moves if move.new.stored == key and lifetime.covers(move.arrived or lifetime.since)
    ]
    if arrivals and not claim.since:
        last = max(arrivals, key=lambda move: (move.arrived, -move.left))
        yield Claim(last.old, last.left, shared=claim.shared, named=claim.named)
    if onward := next(
        (move for move in moves if move.old.stored == key and move.left == lifetime.until), None
    ):
        # It begins one place early, where no change is, so that an end at the arrival can withdraw it.
        yield Claim(onward.new, onward.arrived or NOW, max(onward.arrived - 1, 0), named=claim.named)


def _test(copy: Copy, name: str, text: str) -> Callable[[Any], bool]:
    """Returns a test of stored values against a tie's `where`. May raise ValueError."""
    value, _ = copy.read(name, text)
    return equals(text, copy.column(name).source_type) if copy.keeps([name]) else partial(eq, value)
