"""The SQL that a DBA runs so that Debezium can read a config's tables. Nothing here runs it."""

import psycopg

from pipeline.config.settings import Config
from pipeline.config.tables import TableSettings
from pipeline.events.names import match_columns
from pipeline.source.catalog import Relation
from pipeline.source.connector_settings import SourceTable, signal_table
from pipeline.source.replication import publication_sql, quoted
from pipeline.types.postgres import PgType

LOGICAL_WAL = "ALTER SYSTEM SET wal_level = logical; -- then restart Postgres"


def setup_sql(
    postgres: psycopg.Connection, config: Config, relations: dict[SourceTable, Relation], role: str
) -> list[str]:
    """What is still missing, and the grants. `role` is the user that Debezium logs in as."""
    tables = {table.source_table(name): table for name, table in config.tables.items()}
    tables = {source: table for source, table in tables.items() if source in relations}
    signals = signal_table(config)
    statements = [] if postgres.execute("SHOW wal_level").fetchone() == ("logical",) else [LOGICAL_WAL]
    if signals not in relations:
        statements.append(signal_table_sql(signals))
    for source, table in tables.items():
        relation = relations[source]
        lossy = lost_under_toast(relation, table)
        statements += full_identity_sql(partly_logged(relation) if lossy else keyless(relation, table))
    sources = [*tables, signals]
    statements += publication_sql(postgres, config.connect.publication, sources)
    return (
        statements + _role_sql(postgres, role) + grant_sql(role, sources) + [insert_grant_sql(role, signals)]
    )


def signal_table_sql(signals: SourceTable) -> str:
    return (
        f"CREATE TABLE {quoted(*signals)} (id varchar(64) PRIMARY KEY, type varchar(32) NOT NULL, data text);"
    )


def grant_sql(role: str, tables: list[SourceTable]) -> list[str]:
    schemas = ", ".join(dict.fromkeys(quoted(schema) for schema, _ in tables))
    return [
        f"GRANT USAGE ON SCHEMA {schemas} TO {quoted(role)};",
        f"GRANT SELECT ON {', '.join(quoted(*table) for table in tables)} TO {quoted(role)};",
    ]


def insert_grant_sql(role: str, signals: SourceTable) -> str:
    return f"GRANT INSERT ON {quoted(*signals)} TO {quoted(role)};"


def full_identity_sql(tables: list[SourceTable]) -> list[str]:
    return [f"ALTER TABLE {quoted(*table)} REPLICA IDENTITY FULL;" for table in tables]


def keyless(relation: Relation, table: TableSettings) -> list[SourceTable]:
    """The table, or those of its partitions, whose deletes are logged without the configured key."""
    return [
        source
        for source, logged in relation.identities.items()
        if logged is not None and not match_columns(table, logged).keys() >= set(table.key)
    ]


def partly_logged(relation: Relation) -> list[SourceTable]:
    return [source for source, logged in relation.identities.items() if logged is not None]


def lost_under_toast(relation: Relation, table: TableSettings) -> list[str]:
    """The stored columns whose large, unchanged values arrive as null, unless the identity is FULL."""
    if table.envelope == "outbox":
        return []
    return [
        name
        for name, field in match_columns(table, relation.columns).items()
        if table.columns[name].rule.rule != "drop" and _has_no_placeholder(relation.columns[field].type)
    ]


def _has_no_placeholder(kind: PgType | None) -> bool:
    if kind is None or not kind.array:  # a numeric with a precision is too short to be moved out of its row
        return kind == PgType("numeric")
    return kind.family not in ("text", "json", "uuid", "date") and kind.name not in ("integer", "bigint")


def domain_trouble(domains: list[str]) -> tuple[str, str]:
    """The cause, and the fix."""
    return (
        f"Debezium 3.6 fails to start in a database with a domain over an enum: {', '.join(domains)}.",
        "Give its columns the enum itself, and drop the domain.",
    )


def can_replicate(postgres: psycopg.Connection, role: str) -> bool | None:
    """None if there is no such role. Amazon RDS gives the right through a role of its own."""
    query = """
        SELECT rolsuper OR rolreplication OR coalesce(pg_has_role(oid, to_regrole('rds_replication'), 'USAGE'), false)
        FROM pg_roles WHERE rolname = %s
    """
    found = postgres.execute(query, [role]).fetchone()
    return bool(found[0]) if found else None


def _role_sql(postgres: psycopg.Connection, role: str) -> list[str]:
    match can_replicate(postgres, role):
        case None:
            return [f"CREATE ROLE {quoted(role)} LOGIN REPLICATION; -- then give it a password"]
        case False:
            return [f"ALTER ROLE {quoted(role)} REPLICATION;"]
    return []
