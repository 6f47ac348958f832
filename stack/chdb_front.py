"""Enough of ClickHouse's HTTP interface for brew-cdc, before a chdb engine that cannot listen by itself.

Run it as a script with a port, in a directory that holds the server's config.xml. Statements run one at a time,
and all as the user `default`. The engine reads no request body, so rows reach it through a file.
"""

import importlib
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from email.message import Message
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

_ROWS = Path("rows").resolve()
_INSERT = re.compile(rb"\s*(INSERT\b.*?)\sFORMAT (\w+) *\n?", re.DOTALL)
_FORMAT = re.compile(r"\sFORMAT (\w+)\s*$")
_CODE = re.compile(r"Code: (\d+)")


class Engine:
    def __init__(self) -> None:
        Path("data/metadata").mkdir(parents=True, exist_ok=True)  # without it, DROP ... SYNC never returns
        self._connection = importlib.import_module("chdb").connect("data")
        self._turn = threading.Lock()
        self._settings = set(self._ask("SELECT name FROM system.settings").decode().split())

    def answer(self, text: bytes, parameters: Mapping[str, str], tables: Mapping[str, bytes]) -> bytes:
        with self._turn, self._set(parameters), self._given(tables, parameters):
            if insert := _INSERT.match(text):
                _ROWS.write_bytes(text[insert.end() :])
                return self._ask(_from_file(insert[1].decode(), insert[2].decode()))
            sql = text.decode()
            named = _FORMAT.search(sql)
            return self._ask(sql, named[1] if named else parameters.get("default_format", "TabSeparated"))

    def _ask(self, sql: str, format: str = "TabSeparated") -> bytes:
        return bytes(self._connection.query(sql, format).bytes())

    @contextmanager
    def _set(self, parameters: Mapping[str, str]) -> Iterator[None]:
        names = self._settings & parameters.keys()
        if names:
            self._ask("SET " + ", ".join(f"{name} = {_literal(parameters[name])}" for name in names))
        try:
            yield
        finally:
            if names:
                self._ask("SET " + ", ".join(f"{name} = DEFAULT" for name in names))

    @contextmanager
    def _given(self, tables: Mapping[str, bytes], parameters: Mapping[str, str]) -> Iterator[None]:
        try:
            for name, rows in tables.items():
                _ROWS.write_bytes(rows)
                self._ask(f"CREATE TEMPORARY TABLE {name} ({parameters[f'{name}_structure']})")
                self._ask(_from_file(f"INSERT INTO {name}", parameters[f"{name}_format"]))
            yield
        finally:
            for name in tables:
                self._ask(f"DROP TEMPORARY TABLE IF EXISTS {name}")


def _literal(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _from_file(insert: str, format: str) -> str:
    path = _literal(str(_ROWS))
    if " input(" in insert:
        return insert.replace(" input(", f" file({path}, {format}, ", 1)
    return f"{insert} FROM INFILE {path} FORMAT {format}"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    engine: Engine

    def do_POST(self) -> None:
        address = urlsplit(self.path)
        parameters = dict(parse_qsl(address.query))
        text, body, tables = parameters.get("query", "").encode(), self._body(), {}
        if self.headers.get_content_type() == "multipart/form-data":
            for name, value in self._form(body):
                if name == "query":
                    text += value
                else:
                    tables[name] = value
        else:
            text = b"\n".join(filter(None, [text, body]))
        try:
            self._reply(200, self.engine.answer(text, parameters, tables) if text else b"Ok.\n")
        except RuntimeError as error:
            code = _CODE.search(str(error))
            self._reply(500, str(error).encode(), code[1] if code else "0")

    do_GET = do_POST

    def _body(self) -> bytes:
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(chunks)

    def _form(self, body: bytes) -> Iterator[tuple[str, bytes]]:
        """The email package would mend line ends in binary parts, so it reads only their headers."""
        for part in body.split(f"--{self.headers.get_boundary()}".encode())[1:-1]:
            head, _, value = part.partition(b"\r\n\r\n")
            headers: Message = BytesParser().parsebytes(head.lstrip())
            yield str(headers.get_param("name", header="content-disposition")), value.removesuffix(b"\r\n")

    def _reply(self, status: int, answer: bytes, code: str = "") -> None:
        self.send_response(status)
        if code:
            self.send_header("X-ClickHouse-Exception-Code", code)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, format: str, *details: object) -> None:
        pass


if __name__ == "__main__":
    Handler.engine = Engine()
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
