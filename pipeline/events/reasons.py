"""Why an event became a dead letter."""

EXPLANATIONS = {
    "malformed": "neither JSON nor Avro",
    "not_an_event": "not a Debezium event",
    "unknown_op": "an op other than c, u, r, d, t or m",
    "no_row": "an insert or update with no `after`",
    "no_key": "the key column is missing or NULL",
    "key_collision": "an infinity and the first or last date would be stored as one key; use only one in the source",
    "bad_columns": "too many columns, or a name that no table can have",
    "bad_position": "an lsn out of range",
    "wrong_type": "the value is not of the column's type",
    "bad_value": "the value cannot be read as the column's type",
    "does_not_fit": "storing the value would wrap or round it; widen the type, or the clickhouse_type",
    "null_value": "NULL in a column whose type says not null; take that off, as `brew-cdc sync` does",
    "rule_failed": 'the rule cannot parse the value; on_error = "null" stores NULL instead',
    "too_large": "larger than limits.event_bytes",
    "too_deep": "nested too deeply",
    "unknown_schema": "the registry has no schema of that id",
    "bad_schema": "the registry's schema is not Avro",
    "avro_without_registry": "it looks like Avro, and registry.url is not set",
}
