"""MySQL 8.4 from conda-forge, with the binary log that Debezium reads."""

from pathlib import Path
from typing import Any

from pipeline.demo.embedded.processes import Child, free_port
from pipeline.errors import Unavailable
from stack.fetch import cached, conda
from stack.server import Server, run_tool

_PACKAGE = "mysql=8.4"


class MySQL(Server):
    """Its root has no password, and it listens on loopback only."""

    def __init__(self) -> None:
        super().__init__()
        self.port = free_port()
        self._programs: Path = cached("mysql-8.4", lambda prefix: conda(_PACKAGE, prefix)) / "bin"

    def execute(self, statements: str) -> list[str]:
        """The lines that they print."""
        address = ["--protocol=tcp", "--host=127.0.0.1", f"--port={self.port}", "--user=root"]
        plain = ["--batch", "--raw", "--skip-column-names", "--default-character-set=utf8mb4"]
        client = [self._programs / "mysql", "--no-defaults", *address, *plain, f"--execute={statements}"]
        return run_tool([str(part) for part in client], "mysql").splitlines()

    def connector_settings(self, prefix: str, server_id: int) -> dict[str, str]:
        """No more than Debezium needs. It keeps its schema history in a file."""
        return {
            "connector.class": "io.debezium.connector.mysql.MySqlConnector",
            "database.hostname": "127.0.0.1",
            "database.port": str(self.port),
            "database.user": "root",
            "database.server.id": str(server_id),
            "topic.prefix": prefix,
            "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
            "schema.history.internal.file.filename": str(self.directory / f"{prefix}.history"),
            "topic.creation.default.partitions": "1",
            "topic.creation.default.replication.factor": "1",
        }

    def _launch(self, **output: Any) -> Child:
        data = self.directory / "data"
        server = [str(self._programs / "mysqld"), "--no-defaults", "--user=root", f"--datadir={data}"]
        if not data.exists():
            run_tool([*server, "--initialize-insecure"], "Initializing MySQL")
        address = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.directory}/socket"]
        return Child([*server, *address, "--mysqlx=OFF", "--default-time-zone=+00:00"], **output)

    def _answers(self) -> bool:
        try:
            return bool(self.execute("SELECT 1"))
        except Unavailable:
            return False
