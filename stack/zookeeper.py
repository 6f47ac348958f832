"""ZooKeeper, which ClickHouse's replicated tables take for their Keeper."""

import socket
from typing import Any

from pipeline.demo.embedded.processes import Child, free_port
from stack.java import java, write_properties
from stack.server import Server


class ZooKeeper(Server):
    def __init__(self) -> None:
        super().__init__()
        self.port = free_port()

    def _launch(self, **output: Any) -> Child:
        settings = {
            "dataDir": self.directory / "data",
            "clientPort": self.port,
            "clientPortAddress": "127.0.0.1",
            "admin.enableServer": "false",
            "forceSync": "no",
            "tickTime": 500,  # a session lasts 20 ticks at most, so a killed replica soon counts as down
        }
        config = write_properties(self.directory / "zoo.cfg", settings)
        main = "org.apache.zookeeper.server.ZooKeeperServerMain"
        return Child(java(main, config, profile="zookeeper"), **output)

    def _answers(self) -> bool:
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=2) as connection:
                connection.sendall(b"srvr")
                return connection.recv(100).startswith(b"Zookeeper version")
        except OSError:
            return False
