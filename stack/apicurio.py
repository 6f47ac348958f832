"""Apicurio Registry, with its schemas in memory."""

import tarfile
from pathlib import Path
from typing import Any

import urllib3

from pipeline.demo.embedded.processes import Child, free_port
from stack.fetch import cached
from stack.java import jars, jvm
from stack.server import Server


class Apicurio(Server):
    """`url` is for registry.url, and speaks Confluent's API."""

    def __init__(self) -> None:
        super().__init__()
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}/apis/ccompat/v6"

    def _launch(self, **output: Any) -> Child:
        [archive] = jars("apicurio").iterdir()

        def unpack(into: Path) -> None:
            with tarfile.open(archive) as packed:
                packed.extractall(into, filter="data")

        [runner] = cached(archive.name.removesuffix(".tar.gz"), unpack).glob("*-runner.jar")
        address = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self._port}"]
        return Child([*jvm(), *address, "-jar", runner], **output)

    def _answers(self) -> bool:
        try:
            return urllib3.request("GET", f"{self.url}/subjects", retries=False, timeout=30).status == 200
        except urllib3.exceptions.HTTPError:
            return False
