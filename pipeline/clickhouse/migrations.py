"""Creates the databases and the bookkeeping tables, and brings older ones up to date."""

from pipeline.clickhouse.server import Server
from pipeline.clickhouse.sql import FOLDER
from pipeline.errors import Fatal


def migrate(server: Server) -> None:
    files = {int(file.name[:3]): file.name for file in sorted((FOLDER / "migrations").glob("*.sql"))}
    server.run_file("databases.sql")
    applied = server.value(f"SELECT max(number) FROM {server.cdc}.migrations")
    if applied > max(files):
        cause = f"{server.cdc_database} has format {applied}, and this brew-cdc knows only {max(files)}."
        raise Fatal("newer-format", cause, "Upgrade brew-cdc.")
    for file in files.values():
        server.run_file(f"migrations/{file}")
    server.insert("migrations", [{"number": number} for number in files if number > applied])
