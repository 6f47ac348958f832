"""Makes oracle/ anew from its redo.txt. It needs a JDK: `python -m tests.recordings.other.record_oracle`."""

import gzip
from pathlib import Path

from stack.java import jars, jvm
from stack.server import run_tool

FOLDER = Path(__file__).with_name("oracle")


def recorded(schemas):
    path = f"{jars('debezium-oracle')}/*:{jars('kafka')}/*"
    source = [FOLDER / "Record.java", FOLDER / "redo.txt"]
    printed = run_tool([*jvm(), "-Dfile.encoding=UTF-8", "-cp", path, *source, schemas], "Record.java")
    return "".join(line for line in printed.splitlines(keepends=True) if line.startswith('{"topic"')).encode()


if __name__ == "__main__":
    (FOLDER / "json.jsonl").write_bytes(recorded("false"))
    (FOLDER / "json-schema.jsonl.gz").write_bytes(gzip.compress(recorded("true"), mtime=0))
