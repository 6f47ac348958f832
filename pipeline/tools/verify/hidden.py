"""Tells which rows a table's `where` and `ttl` keep out of its view. ClickHouse works it out, as for the view."""

from typing import NamedTuple

import pyarrow as pa

from pipeline.clickhouse import design
from pipeline.clickhouse.sql import identifier
from pipeline.clickhouse.target import Target
from pipeline.config import expressions

_NUMBER = "_number"  # no stored column begins with a lone _


class Sifted(NamedTuple):
    rows: pa.Table  # without the expired ones, which the purge may have taken already
    expired: int = 0
    outside: int = 0  # of `where`. They are stored, and so are among `rows`.


def sifted(target: Target, rows: pa.Table) -> Sifted:
    layout = target.layout
    if not (len(rows) and (layout.design.ttl or layout.design.where)):
        return Sifted(rows)
    named = expressions.names(layout.design.ttl) | layout.design.where.keys()
    columns = [c for c in layout.columns if c.name in named or c.physical == layout.key[0]]
    physical, types = [column.physical for column in columns], layout.clickhouse_types()
    given, structure = target.given(rows, physical)
    stored = (f"CAST(_given.k{place} AS {types[n]}) AS {identifier(n)}" for place, n in enumerate(physical))
    shown = (f"{design.shown_value(layout, c)} AS {identifier(c.name)}" for c in columns)
    found = target.server.query_arrow(
        f"SELECT toBool(NOT {design.expired(layout)}), toBool(NOT {design.within_where(layout)}) "
        f"FROM (SELECT {', '.join(shown)}, _row.{_NUMBER} AS __cdc_number "
        f"FROM (SELECT {', '.join(stored)}, {_NUMBER} FROM _given) AS _row) ORDER BY __cdc_number",
        given.append_column(_NUMBER, pa.array(range(len(rows)), pa.int64())),
        f"{structure}, {_NUMBER} Int64",
    )
    current, outside = (column.cast(pa.bool_()).combine_chunks() for column in found.columns)
    return Sifted(rows.filter(current), current.false_count, outside.filter(current).true_count)
