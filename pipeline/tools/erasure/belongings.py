"""All that the copy holds of the people named. It only reads."""

from dataclasses import dataclass
from functools import partial

from pipeline.clickhouse.server import Server
from pipeline.clickhouse.target import Target
from pipeline.config.settings import Config
from pipeline.rows.forgotten import Values
from pipeline.tools.erasure.forget import survey
from pipeline.tools.erasure.related import Untied, source_relations, untied
from pipeline.tools.erasure.request import Person
from pipeline.tools.erasure.search import Search


@dataclass(frozen=True)
class Belongings:
    """Keys are as stored, in the order of `layout.key`. Each mapping has every table that was searched."""

    targets: dict[str, Target]
    keys: dict[str, set[Values]]  # rows that are theirs in every version
    # (key, _version), of rows that are or were somebody else's too: only these versions are theirs.
    versions: dict[str, set[tuple[Values, int]]]
    untied: list[Untied]
    warnings: set[str]


def belongings(server: Server, config: Config, table: str, people: list[Person]) -> Belongings:
    trail = survey(server, config, [table], partial(Search.add_people, table=table, people=people))[0]
    found, copies = trail.findings, trail.copies
    return Belongings(
        {name: copy.target for name, copy in copies.items()},
        {name: {copy.as_stored(key) for key in found.present[name]} for name, copy in copies.items()},
        {
            name: {(copy.as_stored(key), n) for key, n in found.versions(name)}
            for name, copy in copies.items()
        },
        untied(config, [table], source_relations(config)),
        found.warnings,
    )
