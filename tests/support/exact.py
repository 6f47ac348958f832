"""Plays the stories of tests/stories/exact, whose views must end equal and trusted with no command but their own.

Each is a psql script. The first half is run before `init`, `sync --yes` and `run`; the second half after them.

| A line | Means |
|---|---|
| `-- May be untrusted` | The story is also right if `freshness` does not trust its table, and says why. |
| `-- drop: table.column` | That column gets the rule drop. Every other is kept. |
| `-- history: table` | That table gets a history. |
| `-- run: sync --yes` | A command of brew-cdc, between the statements around it. It must exit 0. |
"""

import os
import re
import shlex
import subprocess
import time
import tomllib
from dataclasses import dataclass

import tomlkit

from tests.support.site import QueryFailed, eventually
from tests.support.stories import STORIES, Story

SECONDS = 180
_MADE = re.compile(r"CREATE (?:TABLE|TYPE|(?:UNIQUE )?INDEX) (\w+)")


@dataclass(frozen=True)
class ExactStory(Story):
    @classmethod
    def all(cls):
        """What each one makes gets a name of its own, so that they can share a database."""
        for number, file in enumerate(sorted((STORIES / "exact").glob("*.sql"))):
            story = cls.read("exact", file.stem)
            made = re.compile(rf"\b({'|'.join(_MADE.findall(story.before + story.after))})\b")
            yield cls(story.name, *(made.sub(rf"\1_s{number}", half) for half in (story.before, story.after)))

    @property
    def may_be_untrusted(self):
        return "-- May be untrusted" in self.before

    @property
    def dropped(self):
        return re.findall(r"(?m)^-- drop: (\w+)\.(\w+)", self.before)

    @property
    def has_commands(self):
        return "\n-- run: " in f"\n{self.after}"


class Play:
    """All stories on one stage, whose commands have the database owner's DSN."""

    def __init__(self, stage, psql, stories):
        self.stage, self.site = stage, stage.site
        self.faults = {}  # by story, what was wrong in the end
        self._psql, self._stories = psql, stories

    def run(self):
        """A command could mend other stories too. So stories that have one go first, each by itself."""
        self.start()
        alone = [[story] for story in self._stories if story.has_commands]
        for act in alone:
            self._play(act)
        self._accept_gaps()
        self._play([story for story in self._stories if not story.has_commands])

    def _play(self, act):
        for story in act:
            self._go_on(story)
        self._judge([story for story in act if story.name not in self.faults])

    def _accept_gaps(self):
        """A story that drops the shared publication leaves a gap in the histories of the others."""
        for row in self.site.sql("SELECT notice FROM $db.freshness"):
            if cure := re.search(r"`brew-cdc (verify [^`]*--accept-history)`", row["notice"]):
                self.site.command(*shlex.split(cure[1]), input="y\n")

    def start(self, equal=()):
        """Plays the first halves, and returns once these tables, or else all, are copied and trusted."""
        for story in self._stories:
            self._script(story.before)
            self.stage.note_tables(story)
        self._set_up()
        tables = equal or self.site.config["tables"]
        eventually(lambda: {name: why for name in tables if (why := self._fault(name))}, {})

    def freshness(self, table):
        return next(row for row in self.site.sql("SELECT * FROM $db.freshness") if row["table"] == table)

    def _set_up(self):
        site, file = self.site, self.site.folder / "brew-cdc.toml"
        site.environment["BREW_CDC_POSTGRES"] = self.stage.database.dsn
        site.command("init", *["--direct"] * self.stage.direct, config=file)
        site.config = tomllib.loads(file.read_text(encoding="utf-8"))
        dropped = {each for story in self._stories for each in story.dropped}
        for story in self._stories:
            for name in re.findall(r"-- history: (\w+)", story.before):
                site.config["tables"][name]["history"] = True
        for name, table in site.config["tables"].items():
            for column, entry in table["columns"].items():
                rule = "drop" if (name, column) in dropped else "keep"
                table["columns"][column] = {"type": entry["type"], "rule": rule}
        site.config.get("connect", {})["partitions"] = 1
        self.stage.share_config(tomlkit.dumps(site.config))
        site.command("sync", "--yes")
        site.watches = True
        self.stage.worker = site.start()
        self.stage.worker.url = f"http://{site.config['http']['listen']}"
        self.stage.settle()

    def _go_on(self, story):
        try:
            for place, part in enumerate(re.split(r"(?m)^-- run: (.*)\n", story.after)):
                if place % 2:
                    self.site.command(*shlex.split(part))
                else:
                    self._script(part)
        except AssertionError as failure:
            self.faults[story.name] = str(failure)

    def _judge(self, stories):
        """All must be right at one moment, after a later change to another table has arrived."""
        deadline, mark = time.monotonic() + SECONDS, self.stage.mark()
        while True:
            arrived = self.site.value("SELECT max(id) FROM $db.story_marks") == mark
            faults = {
                story.name: f"{table}: {why}"
                for story in stories
                for table in self.stage.tables[story.name]
                if (
                    why := self._fault(table, story.may_be_untrusted)
                    if arrived
                    else "the stream stands still"
                )
            }
            if not faults or time.monotonic() > deadline:
                self.faults |= faults
                return
            time.sleep(1)

    def _fault(self, table, may_be_untrusted=False):
        row = self.freshness(table)
        if not row["trusted"]:
            explained = any(row[column] for column in ("halt", "drift", "notice", "dead_letters"))
            return "" if may_be_untrusted and explained else f"not trusted: {row}"
        without = [column for story in self._stories for name, column in story.dropped if name == table]
        try:
            copied = self.stage.copied_rows(table, without=without)
        except QueryFailed as failure:
            return f"trusted, and cannot be read: {failure}"
        source = self.stage.source_rows(table, without=without)
        return "" if copied == source else f"trusted, and has {copied!s:.500} for {source!s:.500}"

    def _script(self, text):
        dsn = self.stage.database.dsn
        done = subprocess.run(
            [self._psql, "-Xq", "--set=ON_ERROR_STOP=1", dsn],
            input=text,
            env=os.environ | {"DSN": dsn, "PATH": f"{self._psql.parent}{os.pathsep}{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "ERROR" not in done.stderr, done.stderr
