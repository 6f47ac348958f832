"""A real ClickHouse server from the chdb wheel, in a process of its own, on loopback."""

import importlib.util
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Self

import urllib3

from pipeline.demo.embedded.processes import Child, Restartable, free_port
from pipeline.errors import BadUsage, Unavailable

_START_SECONDS = 90
_STACK_FRAME = re.compile(r"\d+\. ")

_SERVER = """<clickhouse>
  <listen_host>127.0.0.1</listen_host>
  <http_port>{port}</http_port>
  <timezone>{timezone}</timezone>
  <users_config>users.xml</users_config>
  <query_log><database>system</database><table>query_log</table></query_log>
</clickhouse>
"""

# The server runs its own queries as `default`, which therefore cannot have a password.
_USERS = """<clickhouse>
  <profiles><default><log_queries>1</log_queries></default>{profiles}</profiles>
  <quotas><default/></quotas>
  <users>
    <default>
      <password/>
      <networks><ip>::/0</ip></networks>
      <profile>default</profile>
      <quota>default</quota>
      <access_management>1</access_management>
    </default>
    {users}
  </users>
</clickhouse>
"""


def require_chdb() -> None:
    if importlib.util.find_spec("chdb") is None:
        raise BadUsage(
            "The embedded ClickHouse server is not installed: it comes with the extra `demo`. "
            "Install brew-cdc again as 'brew-cdc[demo]' (in a checkout: pip install '.[demo]')."
        )


class EmbeddedClickHouse(Restartable):
    """Keeps its data in `directory`.

    `server_xml` is more elements for `<clickhouse>` in the server's config, `users_xml` for `<users>`,
    and `profiles_xml` for `<profiles>`.
    """

    def __init__(
        self,
        directory: Path,
        *,
        server_xml: str = "",
        users_xml: str = "",
        profiles_xml: str = "",
        timezone: str = "UTC",
        port: int | None = None,
    ) -> None:
        self.directory = directory.resolve()
        self.server_xml = server_xml
        self.users_xml = users_xml
        self.profiles_xml = profiles_xml
        self.timezone = timezone
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = self.directory / "server.log"
        self._script: list[str | Path] = [Path(__file__).with_name("chdb_server.py")]
        self._variables: dict[str, str] = {}

    def start(self) -> None:
        if self.running:
            return
        self.stop()
        require_chdb()
        self._write_config()
        with self.log.open("ab") as log:
            self._process = Child(
                [sys.executable, "-P", *self._script],
                cwd=self.directory,
                env=os.environ | {"TZ": self.timezone} | self._variables,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        try:
            self._wait_until_ready(self._process)
        except BaseException:
            self.kill()
            raise

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *details: object) -> None:
        self.stop()

    def _write_config(self) -> None:
        (self.directory / "config.d").mkdir(parents=True, exist_ok=True)
        files = {
            "config.xml": _SERVER.format(port=self.port, timezone=self.timezone),
            "config.d/extra.xml": f"<clickhouse>{self.server_xml}</clickhouse>",
            "users.xml": _USERS.format(users=self.users_xml, profiles=self.profiles_xml),
        }
        for name, text in files.items():
            (self.directory / name).write_text(text, encoding="utf-8")

    def _wait_until_ready(self, process: Child) -> None:
        deadline = time.monotonic() + _START_SECONDS
        with urllib3.PoolManager(retries=False, timeout=2) as http:
            while process.poll() is None and time.monotonic() < deadline:
                try:
                    http.request("GET", f"{self.url}/ping")
                except urllib3.exceptions.HTTPError:
                    time.sleep(0.05)
                else:
                    return
        lines = self.log.read_text(errors="replace").splitlines()
        last_lines = "\n".join([line for line in lines if line and not _STACK_FRAME.match(line)][-10:])
        raise Unavailable(f"The embedded ClickHouse server did not start. Its log ends:\n{last_lines}")
