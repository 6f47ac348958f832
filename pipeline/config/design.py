"""The settings of a table's design: how each is written, and which columns it may name."""

import re
from collections.abc import Mapping
from datetime import date, time
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from pipeline.config import expressions
from pipeline.privacy.rules import Drop, Email, Hash, Keep, Phone
from pipeline.types.typed_text import read_text
from pipeline.types.values import as_text

if TYPE_CHECKING:
    from pipeline.config.tables import ColumnSettings, TableSettings

SYNCED_AT = "_synced_at"


def _index_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII):
        raise ValueError("an index's name is a letter, then letters, digits and underscores. Rename it")
    return name


def _texts(given: Any) -> tuple[str, ...]:
    """As psql would print them: the column's type says what each means."""
    values = given if isinstance(given, list | tuple) else [given]
    if not values or not all(isinstance(value, str | int | float | date | time) for value in values):
        raise ValueError('must be a value, or a list of values, as in ["eu", "uk"]')
    return tuple(map(as_text, values))


Expression = Annotated[str, AfterValidator(expressions.one_expression)]
# Empty, as "${VAR:-}" gives, it is none.
OptionalExpression = Annotated[str, AfterValidator(lambda text: text and expressions.one_expression(text))]
Expressions = Annotated[
    tuple[Expression, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]
Indexes = dict[
    Annotated[str, AfterValidator(_index_name)], Annotated[str, AfterValidator(expressions.one_index)]
]
Where = dict[str, Annotated[tuple[str, ...], PlainValidator(_texts)]]


def expressions_of(table: "TableSettings") -> list[tuple[str, str]]:
    """Each expression over the view's columns, after the name of its setting."""
    found = [("order_by", each) for each in table.order_by]
    found += [("partition_by", table.partition_by), ("ttl", table.ttl)]
    found += [(f"indexes.{name}", expressions.index_parts(text)[0]) for name, text in table.indexes.items()]
    return [(setting, text) for setting, text in found if text]


def new_names(table: "TableSettings") -> Mapping[str, str]:
    """A design may go on using a column's earlier name."""
    return {old: name for name, column in table.columns.items() for old in column.was}


def settings_naming(table: "TableSettings", column: str) -> list[str]:
    spellings = {column, *table.columns[column].was}
    found = [setting for setting, text in expressions_of(table) if spellings & expressions.names(text)]
    return list(dict.fromkeys(found + ["where"] * bool(spellings & table.where.keys())))


def check_design(table: "TableSettings") -> None:
    """Raises ValueError for what is wrong whatever the server says."""
    dropped = (name for name, column in table.columns.items() if isinstance(column.rule, Drop))
    for name in dropped:
        if settings := settings_naming(table, name):
            raise ValueError(
                f"{settings[0]} names {name!r}, which has the rule drop and so is not in the view. "
                "Give it another rule, or name another column"
            )
    current = new_names(table)
    if len({current.get(name, name) for name in table.where}) < len(table.where):
        raise ValueError("where names one column by two of its names. Remove one of the two")
    for name, values in table.where.items():
        column = table.columns.get(current.get(name, name))
        if column is None:
            raise ValueError(f"where names {name!r}, which has no rule. List it under columns")
        if reason := _cannot_match(column, values):
            raise ValueError(f"where.{name}: {reason}")
    for name in table.key if table.decimal_mode == "string" else ():
        column = table.columns[name]
        is_text = column.type and column.type.family == "numeric" and not column.type.decimal
        if is_text and column.clickhouse_type and column.clickhouse_type.kind in ("Decimal", "Int"):
            raise ValueError(
                f"the key column {name!r} arrives as text, where 1.5 and 1.50 are two keys that a number would "
                "show as one. Remove its clickhouse_type"
            )
    if table.synced_at and SYNCED_AT in table.columns and not isinstance(table.columns[SYNCED_AT].rule, Drop):
        raise ValueError(f"synced_at adds the column {SYNCED_AT}, which the table has already. Remove one")


def _cannot_match(column: "ColumnSettings", values: tuple[str, ...]) -> str | None:
    """No message quotes a value: under a rule, it is personal."""
    if not isinstance(column.rule, Keep | Hash | Email | Phone):
        return (
            f"the rule {column.rule.rule} may store different values alike, so rows cannot be told apart "
            "by it. Use a column under keep, hash, email or phone"
        )
    source = column.type
    if source is None:
        return 'the column needs a type, to say what the values mean. Add type = "..." to it'
    if source.array or source.family in ("json", "bytea", "interval") or source.name == "timestamp_ns":
        return f"a column of the type {source} cannot be compared with a value. Use another"
    is_number = column.clickhouse_type and column.clickhouse_type.kind != "String"
    if source.family == "numeric" and not (source.decimal or (is_number and isinstance(column.rule, Keep))):
        return "a numeric with no digits is stored as text, where 1.5 is not 1.50. Give it a clickhouse_type"
    for number, text in enumerate(values, 1):
        try:
            column.rule.function(source, str)(read_text(text, source))
        except Exception:
            return f"value {number} is not one that this {source} column can hold. Write it as psql prints it"
    return None
