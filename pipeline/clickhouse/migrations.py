"""Creates the databases and the bookkeeping tables, and brings older ones up to date."""

import re

from pipeline.clickhouse.growth import add_servers
from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import FOLDER, literal, literals
from pipeline.errors import Fatal

_ADDED = re.compile(r"ADD COLUMN IF NOT EXISTS `?(\w+)")


def migrate(server: Server) -> None:
    """Runs only what is lacking: on a cluster, even an ALTER that changes nothing concerns every replica."""
    add_servers(server)
    files = {int(file.name[:3]): file.name for file in sorted((FOLDER / "migrations").glob("*.sql"))}
    statements = {number: server.statements(f"migrations/{file}") for number, file in files.items()}
    named = {server.subject(statement) for own in statements.values() for statement in own}
    columns = _columns(server, {"migrations", *named})
    if "migrations" not in columns or not server.value(_has_database(server.database)):
        server.run_file("databases.sql")
    applied = set(server.value(f"SELECT groupUniqArray(number) FROM {server.cdc}.migrations"))
    if (newest := max(applied, default=0)) > max(files):
        cause = f"{server.cdc_database} has format {newest}, and this brew-cdc knows only {max(files)}."
        raise Fatal("newer-format", cause, "Upgrade brew-cdc.")
    for number, own in statements.items():
        for statement in own:
            if not _is_done(statement, server.subject(statement), columns, number in applied):
                server.define(statement)
    server.insert("migrations", [{"number": number} for number in files if number not in applied])


def _is_done(statement: str, table: str, columns: dict[str, set[str]], applied: bool) -> bool:
    """By what it makes, where that shows. `columns` are those from before the first statement."""
    if table and table not in columns:
        return False
    if added := _ADDED.findall(statement):
        return columns.get(table, set()).issuperset(added)
    return statement.startswith("CREATE TABLE") or applied


def _columns(server: Server, tables: set[str]) -> dict[str, set[str]]:
    rows = server.query(
        "SELECT table, groupArray(name) AS names FROM system.columns "
        f"WHERE database = {literal(server.cdc_database)} AND table IN ({literals(tables)}) GROUP BY table"
    )
    return {row["table"]: set(row["names"]) for row in rows}


def _has_database(name: str) -> str:
    return f"SELECT count() FROM system.databases WHERE name = {literal(name)}"
