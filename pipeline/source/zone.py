"""The time zone of Kafka Connect's JVM, which no setting of a connector can fix.

Outside UTC, Debezium shifts the elements of timestamp arrays, and spells a tstzrange in that zone. Its driver gives
each session the JVM's zone, so the connector puts that into the session's name, which every user may read.
"""

from typing import TYPE_CHECKING

from pipeline.types.postgres import PgType

if TYPE_CHECKING:  # the worker reads connectors' settings, and does without the driver
    import psycopg

_NAMED = "Debezium in "
_OFF_UTC = " OR ".join(
    f"timestamptz '{day}' <> timestamptz '{day}Z'" for day in ("2025-01-01 00:00", "2025-07-01 00:00")
)
STATEMENT = f"SELECT set_config('application_name', '{_NAMED}' || current_setting('TimeZone'), false) WHERE {_OFF_UTC}"
CURE = "Start Kafka Connect with -Duser.timezone=UTC in KAFKA_OPTS."


def other_zone(postgres: "psycopg.Connection") -> str:
    """That of a running connector of this database, unless it is UTC."""
    query = "SELECT application_name FROM pg_stat_activity WHERE datname = current_database()"
    names = (name or "" for (name,) in postgres.execute(query))
    return min((name.removeprefix(_NAMED) for name in names if name.startswith(_NAMED)), default="")


def depends_on_zone(spelled: str, kind: PgType | None) -> bool:
    return spelled.startswith("tstzrange") or bool(kind and kind.array and kind.family == "timestamp")
