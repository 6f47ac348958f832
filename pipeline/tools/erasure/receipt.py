"""What an erasure did, and what it could not reach. It names no person, so it can be filed."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from pipeline.common.wording import counted
from pipeline.config.settings import Config
from pipeline.tools.erasure.forget import Tally
from pipeline.tools.erasure.related import Untied


def receipt(
    config: Config,
    found: Tally,
    *,
    untied: list[Untied],
    by_names: bool,
    dry_run: bool,
    reason: str = "",
    copies: Sequence[str] = (),
) -> dict[str, Any]:
    """Related tables are judged `by_names` alone where Postgres could not be asked. `copies` have the list."""
    tables = {name: config.tables[name] for name in found.removed}
    sources = ", ".join(".".join(table.source_table(name)) for name, table in tables.items())
    has_kafka = not config.postgres.direct or config.connect.url
    events = (
        "from before the move" if config.postgres.direct else ", ".join(t.stream for t in tables.values())
    )
    return {
        "at": datetime.now(UTC).isoformat(timespec="seconds"),
        "dry_run": dry_run,
        "database": config.clickhouse.database,
        "reason": reason,
        "removed": found.removed,
        "earlier_versions": found.earlier,
        "kept_shared": found.shared,
        "blanked": found.blanked,
        "left": sorted(found.left),
        "untied": [each._asdict() for each in untied],
        "untied_by_names_alone": by_names,
        "warnings": sorted(found.warnings),
        "remains": {
            "Postgres": f"The source rows ({sources}) and their WAL. Delete them there.",
            **({"Kafka": f"The raw events ({events}), until they expire."} if has_kafka else {}),
            "ClickHouse's disk": "Replaced parts that no query can read, for 8 minutes (old_parts_lifetime).",
            "Backups": "Every backup made before now. After a restore, the workers erase the person again, by the "
            f"list in {' or '.join(copies) or 'its copies outside ClickHouse'}.",
        },
    }


def as_lines(made: dict[str, Any]) -> list[str]:
    verb = "Would erase" if made["dry_run"] else "Erased"
    return [
        f"{verb} from {made['database']} at {made['at']}, with all history:",
        *findings(made),
        *([f"Reason: {made['reason']}"] if made["reason"] else []),
        "The erasure is NOT complete. What remains elsewhere:"
        if made["left"]
        else "No replay, retry, rebuild or repair will bring them back. What remains elsewhere:",
        *(f"  {place}: {what}" for place, what in made["remains"].items()),
    ]


def findings(made: dict[str, Any]) -> list[str]:
    """What is shown before `forget` asks, too."""
    lines = []
    for table, count in made["removed"].items():
        earlier, shared = made["earlier_versions"].get(table), made["kept_shared"].get(table)
        lines.append(f"  {table}: {counted(count, 'row')}")
        if earlier:
            lines[-1] += (
                f", and {counted(earlier, 'earlier version')} of rows that have another owner or key now"
            )
        if blanked := made["blanked"].get(table):
            lines[-1] += f", and the person's values in {counted(blanked, 'other row')}"
        if shared:
            lines[-1] += f"; {counted(shared, 'row')} kept, which others point at too"
    if made["untied"]:
        lines.append("Not searched, since no tie leads there. These tables look related:")
        lines += [f"  {each['table']}: {each['why']}" for each in made["untied"]]
    if made["untied_by_names_alone"]:
        lines.append("Postgres was not asked for its foreign keys, so only names could show a missing tie.")
    return (
        lines
        + [f"Warning: {warning}" for warning in made["warnings"]]
        + [f"Left: {each}" for each in made["left"]]
    )
