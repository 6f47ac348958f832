"""Verifies tables one by one, repairs them if asked, and closes the notices that this answers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from pipeline.clickhouse import conditions
from pipeline.clickhouse.server import Server
from pipeline.config.settings import Config
from pipeline.errors import BadUsage, Fatal, Halt
from pipeline.source.connection import postgres_connection
from pipeline.verify.examination import Examination, Progress
from pipeline.verify.passage import Passage
from pipeline.verify.repair import repair
from pipeline.verify.report import Findings, Report

_ANSWERED = ("incomplete", "snapshot-repeated", "source-restored")
_EXIT_CODES = {"equal": 0, "differs": 1, "undecided": 3}
_OUTBOX = (
    "An outbox table keeps events whose rows Postgres has deleted, and lacks those from before its connector."
)


@dataclass
class Request:
    most: int  # differences to list for each table
    patience: float
    dry_run: bool
    may_repair: Callable[[Report], bool]
    progress: Callable[[str], Progress]  # for a table


def verify(config: Config, names: Sequence[str], request: Request) -> Iterator[Report]:
    tables = {name: config.table(name) for name in names or config.tables}
    if not tables:
        raise BadUsage("The config has no tables to verify. Draft them with: brew-cdc init")
    config.secret()
    server = Server(config.clickhouse)
    with (
        postgres_connection(config.dsn()) as postgres,
        closing(Passage(postgres, config, request.patience)) as passage,
    ):
        for name, table in tables.items():
            if table.envelope == "outbox":
                yield Report(name, "skipped", Findings(notes=[_OUTBOX]))
                continue
            try:
                examination = Examination(config, name, server, postgres, passage, request.progress(name))
                with closing(examination):
                    report = _verify_table(examination, request)
            except Fatal:
                raise
            except (Halt, BadUsage) as problem:
                report = Report(name, "failed", Findings(notes=[str(problem)]), exit_code=problem.exit_code)
            yield report


def _verify_table(examination: Examination, request: Request) -> Report:
    server, name = examination.target.server, examination.target.layout.table
    notices = [each for each in conditions.open_conditions(server, name) if each.kind in _ANSWERED]
    began = server.value("SELECT toString(now64(6, 'UTC'))")
    examination.compare_all()
    found = examination.settle(request.most)
    report = Report(name, found.result, found, exit_code=_EXIT_CODES[found.result])
    if found.repairable and request.may_repair(report):
        repair(examination)
        examination.sheet.reopen()
        left = examination.settle(0)
        report.repaired = max(0, found.repairable - left.repairable - left.undecided)
        found.undecided, found.stalled = found.undecided + left.undecided, found.stalled or left.stalled
        after = "undecided" if left.result == "equal" and found.undecided else left.result
        report.result, report.exit_code = after.replace("equal", "repaired"), _EXIT_CODES[after]
    if not report.exit_code and not request.dry_run:
        # As of when it began, so that a notice raised again meanwhile stays open.
        server.insert("conditions", [each._asdict() | {"open": False, "at": began} for each in notices])
    return report
