"""The steps of `forget`: wait for the workers, look, erase, and keep the list outside ClickHouse."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from pipeline.clickhouse import catalog, renamed, suppressed
from pipeline.clickhouse.erasure import erase as erasing
from pipeline.clickhouse.erasure import pending, search
from pipeline.clickhouse.erasure.copies import Copies, Copy
from pipeline.clickhouse.erasure.exported import Exported, adopt
from pipeline.clickhouse.erasure.links import has_links
from pipeline.clickhouse.erasure.trail import Trail
from pipeline.clickhouse.server import Server
from pipeline.config.settings import Config
from pipeline.errors import Problem
from pipeline.kafka.cluster import TIMEOUT
from pipeline.kafka.heartbeats import last_mark
from pipeline.rows.forgotten import Values
from pipeline.rows.suppression import MENTIONS, Entry, reachable
from pipeline.source.connect import Connect
from pipeline.source.connection import postgres_connection
from pipeline.source.connector_settings import connectors
from pipeline.source.topics import beat_topics
from pipeline.tools.erasure import people as finding
from pipeline.tools.erasure.related import referring_rows
from pipeline.tools.erasure.request import Person
from pipeline.tools.erasure.source import Source
from pipeline.tools.erasure.unread import unread_key_changes
from pipeline.tools.sync import proof
from pipeline.tools.verify.catch_up import CatchUp, Stalled
from pipeline.worker.connections import Connections

KAFKA_SECONDS = TIMEOUT
_IN_FLIGHT_SECONDS = 1  # a mark may overtake the records that went to other partitions
_BEHIND = "The copy is behind Postgres, so rows that are on their way may be missed."
_UNKNOWN = "It is not known whether the copy has all that Postgres has."


class Unsure(Problem):
    """Nothing was erased, since it might have been the wrong person."""

    exit_code = 1


@dataclass
class Tally:
    """Counts by table, which name nobody."""

    removed: dict[str, int] = field(default_factory=dict)
    earlier: dict[str, int] = field(default_factory=dict)  # versions of rows with another owner or key now
    shared: dict[str, int] = field(default_factory=dict)  # rows that stay, since others point at them too
    blanked: dict[str, int] = field(default_factory=dict)  # others' rows, which lose the person's values
    matched: set[str] = field(default_factory=set)  # the tables that have anything of the person
    warnings: set[str] = field(default_factory=set)
    left: set[str] = field(default_factory=set)  # where something of the person may stay

    def with_caveats(self, more: "Tally") -> "Tally":
        return replace(self, warnings=self.warnings | more.warnings, left=self.left | more.left)


def tally(config: Config, tables: list[str], trails: list[Trail]) -> Tally:
    """Counts for all that is tied to these tables, and for any other that has something."""
    found, made, tied = [trail.findings for trail in trails], Tally(), reachable(config, tables)
    made.warnings = {warning for each in found for warning in each.warnings | each.notes}
    made.left = {place for each in found for place in each.left}
    for name in dict.fromkeys(name for trail in trails for name in trail.copies):
        rows: set[Values] = set().union(*(each.rows[name] for each in found))
        if earlier := set().union(*(each.versions(name) - each.single[name] for each in found)):
            made.earlier[name] = len(earlier)
        if shared := max(len(each.shared[name]) for each in found):
            made.shared[name] = shared
        if blanked := {mention.key for each in found for mention in each.mentions[name]}:
            made.blanked[name] = len(blanked)
        if blanked or any(each.whole[name] or each.single[name] for each in found):
            made.matched.add(name)
        if name in tied or name in made.matched or earlier:
            made.removed[name] = len(rows)
    return made


class People:
    """Those whom somebody has named in one table."""

    def __init__(self, server: Server, config: Config, table: str, people: list[Person]) -> None:
        self.source, self._config, self._server = Source(config), config, server
        self._tables = [table]
        self._subject = partial(finding.find, table=table, people=people, source=self.source)
        self._named = {(table, tuple(each.values)) for each in people}

    def trails(self) -> list[Trail]:
        """Searches, and changes nothing."""
        return search.survey(self._server, self._config, self._tables, self._subject, more=self._folds)

    def survey(self) -> Tally:
        return self._tally(self.trails())

    def erase(self) -> Tally:
        server, config = self._server, self._config
        suppressed.fix_key(server, config)
        pending.announce_new_ties(server, config)
        earlier = (
            pending.apply(server, config, unerased) if (unerased := pending.tables(server, config)) else []
        )
        lists = suppressed.tag_lists(server, config.tables, {})
        suppressed.add(server, (each for each in self._folds if each[:3] not in lists))
        made = self._tally(search.erase(server, config, self._tables, self._subject))
        made.left |= {place for trail in earlier for place in trail.findings.left}
        return made

    @cached_property
    def _folds(self) -> list[Entry]:
        return self.source.folds(self._named)

    def _tally(self, trails: list[Trail]) -> Tally:
        made = tally(self._config, self._tables, trails)
        made.left.update(referring_rows(self._server, trails[0], self.source.relations))
        if self.source.failure:
            made.left.add(
                "Postgres could not be asked for the person's addresses and foreign keys, so rows may have been "
                f"missed. {self.source.failure} Then run this again."
            )
        (name,) = self._tables
        relation = (self.source.relations or {}).get(self._config.tables[name].source_table(name))
        if relation and relation.partitioned:
            made.warnings.add(
                f"{name} is partitioned, and a row that moves to another partition counts as another person's. "
                "Name each key that they have had, and delete their row in Postgres."
            )
        if not made.matched:
            made.warnings.add(f"No row of {name} matches. Check the spelling.")
        return made


class Imported:
    """Everyone on an exported list."""

    def __init__(self, server: Server, config: Config, given: Exported) -> None:
        self._config, self._server, self._given = config, server, given

    @cached_property
    def _tables(self) -> list[str]:
        return [name for name in self._config.tables if catalog.load(self._server, name).live]

    def survey(self) -> Tally:
        key, tables = self._given.key or self._config.privacy.suppression_key.get_secret_value(), self._tables
        subject = search.listed(tables)
        return self._tally(
            search.survey(self._server, self._config, tables, subject, key, self._given.entries)
            if tables
            else []
        )

    def erase(self) -> Tally:
        if not self._given.entries:
            return self._tally([])
        adopt(self._server, self._config, self._given)
        pending.announce_new_ties(self._server, self._config)
        return self._tally(
            pending.apply(self._server, self._config, self._tables, thorough=True) if self._tables else []
        )

    def _tally(self, trails: list[Trail]) -> Tally:
        made, config = tally(self._config, self._tables, trails), self._config
        made.warnings |= {
            f"The list has people who were forgotten from {name}, which the config lacks. If that table was renamed, "
            f'add was = "{name}" to its entry, and run this again.'
            for name in {entry.table for entry in self._given.entries} - {*config.tables, MENTIONS}
            if not renamed.present_name(config, name, self._given.streams.get(name, ""))
        }
        return made


class Surroundings:
    """What an erasure needs of Kafka and Postgres. It goes on without either, and `caveats` says what is unknown."""

    def __init__(self, connections: Connections) -> None:
        self.caveats = Tally()
        self._connections, self._config, self._copies = (
            connections,
            connections.config,
            connections.list_copies,
        )
        self._in_file: list[Exported] = []
        self._in_topic: list[Exported] = []

    def wait_for_workers(self, table: str, people: list[Person], patience: float) -> None:
        """Waits until the tables that may hold the person have all that Postgres has now. May raise Unsure."""
        config, doubts = self._config, self.caveats.left
        tied, searched = reachable(config, [table]), erasing.searched(config, [table], anywhere=True)
        copies = Copies(self._connections.server, config, searched).live
        if self._kafka_trouble:
            doubts.add(f"{_UNKNOWN} {self._kafka_trouble} Then run this again.")
            tied = []
        elif self._has_kafka:
            with self._waiting():
                self._wait_for_connector(searched, patience)
        with closing(CatchUp(None, config, patience)) as catch_up:
            with self._waiting():
                list(catch_up.wait(*(each.target for name, each in copies.items() if name in tied)))
            if doubts and table in copies and self._may_have_changed_hands(copies[table], people):
                raise Unsure(
                    f"Nothing was erased: this key of {table} may be another row's by now. {min(doubts)} "
                    "Or name the person by a hashed column."
                )
            with self._waiting():
                list(catch_up.wait(*(each.target for each in copies.values() if not doubts)))

    def restore_list(self) -> None:
        """Adds to ClickHouse what only the list's copies have."""
        self._in_file = list(self._copies.in_file(self._config))
        try:
            self._in_topic = list(self._copies.in_topic(self._config)) if self._has_kafka else []
        except Problem as problem:
            self.caveats.left.add(
                f"It is not known whether ClickHouse has the whole suppression list. {problem}"
            )
        if objection := self._copies.restore(self._config, [*self._in_topic, *self._in_file]):
            self.caveats.left.add(objection)

    def save_list(self) -> list[str]:
        """Brings the list's copies up to date, and returns the places that have it."""
        places = []
        try:
            self._copies.save_to_file(self._config, self._in_file)
            places.append(f"the file {self._copies.file(self._config)}")
        except OSError as error:  # as where the config is a read-only mount
            unwritten = f"{self._copies.file(self._config)} cannot be written ({error.strerror})."
        try:
            if self._has_kafka:
                self._copies.save_to_topic(self._config, self._in_topic)
                places.append(f"the Kafka topic {self._copies.topic(self._config)}")
        except Problem as problem:
            self.caveats.warnings.add(f"The suppression list is not kept in Kafka. {problem}")
        if not places:
            self.caveats.warnings.add(
                f"Only ClickHouse has the list. {unwritten} Run `brew-cdc forget --export FILE`."
            )
        return places

    @property
    def _has_kafka(self) -> bool:
        return not (self._config.postgres.direct or self._kafka_trouble)

    @cached_property
    def _kafka_trouble(self) -> str:
        try:
            if not self._config.postgres.direct:
                self._connections.cluster.metadata(KAFKA_SECONDS)
        except Problem as problem:
            return str(problem)
        return ""

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Notes why a wait has failed, and goes on."""
        try:
            yield
        except (Stalled, Problem) as failure:
            known = isinstance(failure, Stalled) and not isinstance(failure.__context__, Problem)
            self.caveats.left.add(f"{_BEHIND if known else _UNKNOWN} {failure} Then run this again.")

    def _may_have_changed_hands(self, copy: Copy, people: list[Person]) -> bool:
        """Says whether somebody is named by a key that a row has moved to unread, or in a table where rows move."""
        keys = {finding.identifier_of(copy, each).stored for each in people if tuple(each.values) == copy.key}
        if not keys or has_links(copy.target.server, copy.target.layout):
            return bool(keys)
        return self._has_kafka and any(
            m.new.stored in keys for m in unread_key_changes(self._connections, copy.target)
        )

    def _wait_for_connector(self, tables: list[str], patience: float) -> None:
        """Sends a mark through Connect's connectors. Without those it goes by the slot, which takes a heartbeat."""
        config, deadline, is_known = self._config, time.monotonic() + patience, False
        if not config.reaches_postgres:
            self._wait_for_marks(tables, deadline)
            return
        with postgres_connection(config.dsn()) as postgres:
            with closing(CatchUp(postgres, config, patience)) as catch_up:
                with suppress(Problem):
                    is_known = bool(config.connect.url) and all(
                        Connect(config.connect).settings(each.name) for each in connectors(config)
                    )
                if not is_known:
                    list(catch_up.wait())
                    if catch_up.unsent:
                        raise Stalled("No connector is running. See `brew-cdc connector status`.")
                    return
            while found := proof.stalls(postgres, config):
                if time.monotonic() > deadline:
                    raise Stalled(found[0])
                time.sleep(1)
        time.sleep(_IN_FLIGHT_SECONDS)

    def _wait_for_marks(self, tables: list[str], deadline: float) -> None:
        """With no Postgres to ask, waits for a commit from after now, from each connector that sends marks."""
        asked, topics = time.time_ns() // 1000, beat_topics(self._config)
        cluster, decoder = self._connections.cluster, self._connections.plain_decoder()
        for each in {topics[name] for name in tables if name in topics}:
            while 0 < (committed := last_mark(cluster, decoder, each).committed) < asked:
                if time.monotonic() > deadline:
                    raise Stalled("The connector has sent no mark since. See `brew-cdc connector status`.")
                time.sleep(1)
            time.sleep(_IN_FLIGHT_SECONDS * bool(committed))
