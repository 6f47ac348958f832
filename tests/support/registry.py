"""A stand-in for the reading half of the schema registry's REST API. It checks no compatibility."""

import base64
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from pipeline.demo.embedded.processes import free_port
from tests.support import recordings
from tests.support.tls import server_context

CCOMPAT = "/apis/ccompat/v6"  # where Apicurio speaks this API


class Registry:
    """`auth` is a (user, password) to demand. With `ca_file` it serves TLS, and writes its CA there.

    `requests` lists the paths asked for. Set `failure` to an HTTP status to answer everything with it.
    """

    def __init__(self, recording=None, *, auth=None, ca_file=None):
        self.schemas = {}  # id: text
        self.subjects = {}  # subject: ids, oldest first
        self.references = {}  # id: [(subject, version)]
        self.apicurio = {}  # {a path of Apicurio's own API: its answer as text}
        self.compatibility = {None: "BACKWARD"}  # by subject; None is the global level
        self.requests = []
        self.failure = None
        self.auth = auth
        self.ca_file = ca_file
        self.port = free_port()
        self.url = f"{'https' if ca_file else 'http'}://127.0.0.1:{self.port}"
        self._server = None
        self._tls = ca_file and server_context(ca_file)
        if recording:
            self.load(recording)

    def load(self, recording):
        """Replaces what it holds with a recording's schemas, since ids restart in each recording."""
        self.schemas, self.subjects = {}, {}
        for schema_id, entry in sorted(recordings.registered(recording).items()):
            self.register(entry["subject"], entry["schema"], schema_id)

    def register(self, subject, schema, schema_id=None, references=()):
        """Adds a schema (text or dict) as the subject's next version, and returns its id."""
        schema_id = schema_id or max(self.schemas, default=0) + 1
        self.schemas[schema_id] = schema if isinstance(schema, str) else json.dumps(schema)
        self.references[schema_id] = references
        self.subjects.setdefault(subject, []).append(schema_id)
        return schema_id

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.registry = self
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *details):
        self.stop()

    def answer(self, target, authorization):
        """(HTTP status, JSON body)"""
        url = urlsplit(target)
        self.requests.append(url.path)
        if self.failure:
            return _error(self.failure, "Failing as asked")
        if self.auth and authorization != "Basic " + base64.b64encode(":".join(self.auth).encode()).decode():
            return _error(401, "Unauthorized")
        match [unquote(part) for part in url.path.removeprefix(CCOMPAT).strip("/").split("/")]:
            case ["apis", "registry", "v2", *path]:
                if answer := self.apicurio.get("/" + "/".join(path)):
                    return 200, json.loads(answer)
                return 404, {"error_code": 404, "name": "ArtifactNotFoundException"}
            case ["schemas", "guids", wanted]:
                found = [number for number in self.schemas if str(guid(number)) == wanted]
                return (200, self._schema(found[0])) if found else _error(40403, "Schema not found")
            case ["schemas", "ids", number]:
                if number.isdigit() and int(number) in self.schemas:
                    return 200, self._schema(int(number))
                return _error(40403, "Schema not found")
            case ["subjects"]:
                return 200, list(self.subjects)
            case ["subjects", subject, *_] if subject not in self.subjects:
                return _error(40401, "Subject not found")
            case ["subjects", subject, "versions"]:
                return 200, list(range(1, len(self.subjects[subject]) + 1))
            case ["subjects", subject, "versions", version]:
                return self._version(subject, version)
            case ["config"]:
                return 200, {"compatibilityLevel": self.compatibility[None]}
            case ["config", subject]:
                inherits = parse_qs(url.query).get("defaultToGlobal") == ["true"]
                if level := self.compatibility.get(subject, inherits and self.compatibility[None]):
                    return 200, {"compatibilityLevel": level}
                return _error(40408, "Subject does not have subject-level compatibility configured")
        return _error(404, "HTTP 404 Not Found")

    def _version(self, subject, version):
        ids = self.subjects[subject]
        number = len(ids) if version in ("latest", "-1") else int(version)
        if not 1 <= number <= len(ids):
            return _error(40402, "Version not found")
        schema_id = ids[number - 1]
        return 200, {"subject": subject, "version": number, "id": schema_id} | self._schema(schema_id)

    def _schema(self, schema_id):
        references = [
            {"name": subject, "subject": subject, "version": version}
            for subject, version in self.references.get(schema_id, ())
        ]
        return {"schema": self.schemas[schema_id]} | ({"references": references} if references else {})


def guid(schema_id):
    return uuid.uuid5(uuid.NAMESPACE_OID, str(schema_id))


def _error(code, message):
    return int(str(code)[:3]), {"error_code": code, "message": message}


class _Handler(BaseHTTPRequestHandler):
    """Speaks HTTP/1.0, so that no kept-alive connection goes on answering after `stop`."""

    def do_GET(self):
        status, answer = self.server.registry.answer(self.path, self.headers["Authorization"])
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *details):
        pass
