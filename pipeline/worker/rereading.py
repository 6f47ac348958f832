"""Takes the values that Debezium may have lost from Postgres, before their changes are stored.

Where Postgres cannot tell, the change is stored as it came, and a notice ends trust in the table.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.clickhouse import conditions, fingerprints
from pipeline.clickhouse.condition_kinds import HISTORY_UNSURE, VALUES_LOST
from pipeline.clickhouse.target import Target
from pipeline.debezium.result import Result
from pipeline.errors import Problem, Unusable
from pipeline.events.batch import ChangeBatch
from pipeline.events.names import match_columns
from pipeline.rows.losses import Losses, Mended, Origin, Suspects, is_garbled, lacks_placeholder
from pipeline.rows.plan import RowPlan
from pipeline.source.attributes import read_attributes
from pipeline.source.connection import SharedConnection
from pipeline.source.fingerprint import Fingerprint
from pipeline.source.reread import Row, origin_as_noted, origin_of
from pipeline.worker.source_rows import SourceRows

_CATALOG_SECONDS = 10  # after which the columns' types are read again
_MOST_SHAPES = 256


class Rereader:
    """For one opening of one table."""

    def __init__(self, target: Target, postgres: SharedConnection) -> None:
        self._target, self._layout, self._postgres = target, target.layout, postgres
        self._table = target.config.tables[self._layout.table]
        self._dsn = target.config.dsn() if target.config.reaches_postgres else ""
        self._opened_at = time.monotonic()
        self._origins: Mapping[str, Origin] = {}
        self._origins_until = float("inf") if self._table.envelope == "outbox" else 0.0
        self._losses: dict[object, Losses] = {}  # by shape
        self._rows = SourceRows(target, postgres)

    def mend(self, plan: RowPlan, batch: ChangeBatch, is_partial: Callable[[int], bool]) -> Mended:
        """Returns what to store in place of the batch's suspect values. Raises Unavailable while Postgres is."""
        losses = self._losses_of(plan)
        if not (losses and (suspects := losses.suspects(batch, is_partial))):
            return Mended(batch)
        rows = None
        if self._dsn and losses.finds_rows:
            wanted = {name: each.indexes for name, each in suspects.items()}
            tests = {name: each.lost for name, each in suspects.items()}
            if (rows := self._rows.read(batch, wanted, partial(losses.key_texts, batch), tests)) is None:
                self._origins_until = 0  # a column may have another type by now
        mended = Mended(batch)
        for place, (name, own) in enumerate(suspects.items()):
            lost = self._judge(mended, name, own, rows, place)
            self._replace(mended, plan, name, own.indexes, lost)
        return mended

    def _judge(
        self, mended: Mended, name: str, suspects: Suspects, rows: Mapping[int, Row] | None, place: int
    ) -> dict[int, Any]:
        """Returns the values that were lost, by index, and notes what stays in doubt.

        A row that has changed again has a later event, which is on its way. That makes the view right, but nothing
        tells what the row held in between.
        """
        column = self._layout.column(name)
        assert column
        # An event with a placeholder takes the stored value along to a new key.
        is_carried = column.source_type.array and not lacks_placeholder(
            self._origins[name], column.source_type
        )
        changes, lost = list(mended.batch.tuples("_op", "_transaction")), {}
        for index in suspects.indexes:
            row, (op, transaction) = rows.get(index) if rows else None, changes[index]
            # A snapshot's row does not say which transaction wrote it.
            is_same = row and row.values is not None and (op == "r" or row.transaction == transaction)
            if self._layout.history and not is_same and index in suspects.rare:
                continue
            if rows is None or (row.values is None if row else is_carried):
                mended.unread.add(name)
            elif row and row.values and row.values[place] is not None:
                lost[index] = row.values[place]
            if self._layout.history and not is_same:
                mended.unsure.add(name)
        return lost

    def _replace(
        self, mended: Mended, plan: RowPlan, name: str, indexes: list[int], lost: dict[int, Any]
    ) -> None:
        new = self._rows.replacement(name, indexes, lost)
        field = plan.shape.stored.get(name, "")
        values = mended.batch.values(field) if field and plan.columns[name].source.array else []
        if garbled := {index for index, value in enumerate(values) if is_garbled(value)}:
            new.failures |= dict.fromkeys(garbled - lost.keys(), Unusable("does_not_fit", name))
            # Else they would be taken for a sign that the column has become one of texts.
            mended.batch = _with_values(mended.batch, field, [None if is_garbled(v) else v for v in values])
        mended.replacements[name] = new

    def _losses_of(self, plan: RowPlan) -> Losses:
        if time.monotonic() >= self._origins_until:
            self._origins, self._losses = self._read_origins(), {}
        shape = plan.shape.schema, plan.shape.delete, plan.shape.fields
        if shape not in self._losses:
            self._losses = dict(list(self._losses.items())[-_MOST_SHAPES:])
            self._losses[shape] = Losses(plan, self._layout, self._origins, asks=bool(self._dsn))
        return self._losses[shape]

    def _read_origins(self) -> dict[str, Origin]:
        """From Postgres, or else from the table's fingerprint. With neither, the stream is all that there is."""
        origins: dict[str, Origin] = {}
        with suppress(Problem):
            if self._dsn:
                read = partial(read_attributes, table=self._table, name=self._layout.table)
                origins = {
                    name: origin_of(each) for name, each in self._postgres.run(self._dsn, read).items()
                }
        server, layout = self._target.server, self._layout
        self._origins_until = time.monotonic() + _CATALOG_SECONDS
        if not origins and (
            text := fingerprints.recent(server, layout.table, layout.generation, self._opened_at)
        ):
            origins = {each.name: origin_as_noted(each) for each in Fingerprint.parse(text).columns}
        return origins | {name: origins[field] for name, field in match_columns(self._table, origins).items()}


@contextmanager
def noting_losses(target: Target, results: Collection[Result]) -> Iterator[None]:
    """Raises the notices before the results are stored. And again after, since a comparison may have come between."""
    table, notices = target.layout.table, []
    if unread := ", ".join(sorted({name for each in results for name in each.unread})):
        why = (
            "Postgres could not tell"
            if target.config.reaches_postgres
            else "the worker has no postgres.dsn to ask"
        )
        notices.append(VALUES_LOST.of(table, f"Debezium may have lost values of {unread}, and {why}."))
    if unsure := ", ".join(sorted({name for each in results for name in each.unsure})):
        cause = f"Its history may have wrong values of {unsure}: Debezium can lose them, and Postgres no longer told."
        notices.append(HISTORY_UNSURE.of(table, cause))
    conditions.add(target.server, notices)
    yield
    conditions.add(target.server, notices)


def _with_values(batch: ChangeBatch, field: str, values: list[Any]) -> ChangeBatch:
    return replace(batch, values=lambda name: values if name == field else batch.values(name))
