"""Older releases of ClickHouse, from the chdb wheels that hold them."""

from pathlib import Path
from typing import Any

from pipeline.demo.embedded.clickhouse import EmbeddedClickHouse
from stack import fetch

_WHEELS = {"25.8": ("chdb", "3.7.2"), "26.3": ("chdb-core", "26.3.0"), "26.7": ("chdb-core", "26.7.0")}
_CANNOT_LISTEN = {"25.8", "26.3"}


class OlderClickHouse(EmbeddedClickHouse):
    """Where the engine cannot listen, chdb_front.py stands before it, with the limits that it names."""

    def __init__(self, version: str, directory: Path, **options: Any) -> None:
        super().__init__(directory, **options)
        self._variables["PYTHONPATH"] = str(fetch.wheel(*_WHEELS[version]))
        if version in _CANNOT_LISTEN:
            self._script = [Path(__file__).with_name("chdb_front.py"), str(self.port)]
