"""The settings that our statements and views rely on, whatever a profile of the server says.

Limits of memory, time and size stay the operator's: passing one is an error, and never a short answer.
"""

import json
import re
from typing import Any

from pipeline.clickhouse.topology import Topology

_OVERFLOWS = "set", "group_by", "sort", "join", "distinct"

# Each view carries these, so every supported server must have them.
FOR_VIEWS: dict[str, Any] = {
    **dict.fromkeys((f"{kind}_overflow_mode" for kind in _OVERFLOWS), "throw"),
    "read_overflow_mode_leaf": "throw",
    **dict.fromkeys(("force_primary_key", "force_index_by_date", "force_optimize_projection"), 0),
    "final": 0,  # it hides delete markers and earlier versions from a query that looks for them
    "apply_deleted_mask": 1,
    "use_skip_indexes_if_final_exact_mode": 1,
    "empty_result_for_aggregation_by_empty_set": 0,
    "aggregate_functions_null_for_empty": 0,
    "prefer_column_name_to_alias": 0,
    "enable_global_with_statement": 1,
    "join_algorithm": "direct,hash",  # some others have no ASOF
    "join_default_strictness": "ALL",
    "join_use_nulls": 0,
    "transform_null_in": 0,
    "cast_keep_nullable": 0,
    "least_greatest_legacy_null_behavior": 0,
    "enforce_strict_identifier_format": 0,
    # In a column of the type JSON, a text that looks like a time would be respelled, and lose its zone.
    **dict.fromkeys(("input_format_try_infer_dates", "input_format_try_infer_datetimes"), 0),
}
# Else a cast to JSON bends an array's values to a type that another row has: true to "true", or null to {}.
FOR_JSON = {
    **{f"input_format_json_read_{kind}_as_strings": 0 for kind in ("bools", "numbers", "arrays", "objects")},
    "input_format_json_read_bools_as_numbers": 0,
    "input_format_null_as_default": 0,
}

_ALWAYS = FOR_VIEWS | {
    # What a query gives
    **dict.fromkeys(("read_overflow_mode", "result_overflow_mode"), "throw"),
    **dict.fromkeys(("timeout_overflow_mode", "timeout_overflow_mode_leaf"), "throw"),
    **dict.fromkeys(("limit", "offset", "extremes", "use_query_cache", "rewrite_in_to_join"), 0),
    "asterisk_include_virtual_columns": 0,
    "enable_order_by_all": 1,
    "sql_compatible_division_for_integers": 0,
    "optimize_prewhere_after_pushdown": 0,
    "apply_mutations_on_fly": 0,  # it hides rows that are still on the disk
    "enable_named_columns_in_function_tuple": 0,
    "optimize_trivial_approximate_count_query": 0,
    "session_timezone": "",
    "select_sequential_consistency": 1,  # in ClickHouse Cloud, read what was acknowledged
    # How values travel, beside the defaults that `SURVEY` finds
    "output_format_json_quote_64bit_integers": 0,
    "output_format_arrow_string_as_string": 0,
    "output_format_binary_write_json_as_string": 1,  # in which equal documents have equal bytes
    # What is stored, and by when
    "async_insert": 0,
    "insert_deduplicate": 0,  # it would swallow a replayed block
    "deduplicate_insert": "disable",
    "deduplicate_insert_select": "disable",
    "insert_null_as_default": 1,
    "data_type_default_nullable": 0,
    "optimize_throw_if_noop": 0,
    "mutations_sync": 2,
    "alter_sync": 2,
    "alter_update_mode": "heavy",  # a patch would leave the old value on the disk
    "allow_nondeterministic_mutations": 1,  # they take their keys from a subquery
}
_WHOLE_ANSWER = {"wait_end_of_query": 1}  # else an error after the first bytes looks like a short answer
_ON_A_CLUSTER = {
    "select_sequential_consistency": 0,  # replication.py takes its place
    "allow_experimental_parallel_reading_from_replicas": 0,
    "insert_quorum": 0,
    "insert_quorum_parallel": 1,
    # An insert is acknowledged once each shard has stored it, and a query that misses a shard fails.
    "distributed_foreground_insert": 1,
    "parallel_distributed_insert_select": 0,
    "skip_unavailable_shards": 0,
    "distributed_group_by_no_merge": 0,
    "prefer_global_in_and_join": 1,  # else each shard would run a subquery over all shards again
    # A replica that is down catches up later. The first is for the DDL queue, the second for ALTER and OPTIMIZE.
    "distributed_ddl_output_mode": "throw_only_active",
    "replication_wait_for_inactive_replica_timeout": 0,
}
# Only the statements that need these ask for them. A server may forbid them, or an insert needs the default.
_FOR_SOME = {
    **{name: (re.compile(r", 'JSON'\)"), value) for name, value in FOR_JSON.items()},
    # Older servers call this type experimental, and ClickHouse Cloud refuses a query that asks for such a feature.
    "enable_time_time64_type": (re.compile(r"Time64(?<!DateTime64)"), 1),
    # The guard against dropping over 50 GB by mistake would keep a replaced table's values for ever.
    "max_table_size_to_drop": (re.compile(r"\ADROP TABLE"), 0),
    "max_partition_size_to_drop": (re.compile(r"\AALTER TABLE .* DROP PART"), 0),
}
# A fence reads a few rows of three small tables. Starting threads and planning for it would cost more than that.
# These only save time, so one that a profile constrains is left out.
_FOR_FENCES = {
    "max_threads": 1,
    "local_filesystem_read_method": "pread",
    **dict.fromkeys(
        ("optimize_move_to_prewhere", "optimize_use_projections", "use_query_condition_cache"), 0
    ),
}

# The server's settings, the defaults of those among the formats' hundreds that a profile has changed, and those
# that it constrains.
# It is one row, which a profile's `limit` cannot cut short.
SURVEY = """
    SELECT groupArray(name), groupArrayIf([name, `default`], match(name, '^((in|out)put_format|date_time|bool)_')
        AND value != `default` AND NOT is_obsolete), groupArrayIf(name, readonly OR min IS NOT NULL)
    FROM system.settings FORMAT JSONCompactEachRow
"""


class Settings:
    """What to send to one server, by its answer to `SURVEY`."""

    def __init__(self, surveyed: bytes, timeout_seconds: float) -> None:
        names, defaults, constrained = json.loads(surveyed.splitlines()[0])
        self._always = (
            dict(defaults) | {name: _ALWAYS[name] for name in _ALWAYS.keys() & names} | _WHOLE_ANSWER
        )
        # A statement that reads for longer than the timeout is no outage, as long as it reports its progress.
        self._always["http_headers_progress_interval_ms"] = int(timeout_seconds * 1000 / 3)
        self._on_a_cluster = {name: _ON_A_CLUSTER[name] for name in _ON_A_CLUSTER.keys() & names}
        self._for_some = {name: _FOR_SOME[name] for name in _FOR_SOME.keys() & names}
        self._for_fences = {
            name: _FOR_FENCES[name] for name in _FOR_FENCES.keys() & {*names} - {*constrained}
        }
        # The server gives up before we do, so that no insert is still waiting when it is sent again.
        self._quorum = {"insert_quorum": "auto", "insert_quorum_timeout": int(timeout_seconds * 1000 / 2)}

    def of(self, sql: str, topology: Topology | None = None) -> dict[str, Any]:
        wanted = self._always | {
            name: value for name, (needs, value) in self._for_some.items() if needs.search(sql)
        }
        if sql.startswith("INSERT") and " FROM input(" in sql:
            wanted |= self._for_fences
        if topology and topology.cluster:
            wanted |= self._on_a_cluster
            wanted |= self._quorum if sql.startswith("INSERT") and topology.has_quorum else {}
        return wanted
