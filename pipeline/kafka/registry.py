"""A client for Confluent's schema registry API, and for what Apicurio has only in its own."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote
from uuid import UUID

import urllib3

from pipeline.common.apicurio import apicurio_url
from pipeline.common.http_client import http_client
from pipeline.config.settings import RegistrySettings
from pipeline.errors import Halt, Unavailable
from pipeline.events.avro_references import definitions, inlined
from pipeline.events.framing import SchemaId

_MOST_REFERENCES = 1000

Document = tuple[str, list[str]]  # a schema's text, and the paths of those that it refers to


class Registry:
    def __init__(self, settings: RegistrySettings) -> None:
        self.url = settings.url
        self._http = http_client(settings, timeout=10, retries=False)

    def schema(self, schema_id: SchemaId) -> str | None:
        """The writer's schema with all that it refers to, or None if the registry has none by that id."""
        if isinstance(schema_id, int):
            return _whole(self._confluent(f"/schemas/ids/{schema_id}"), self._confluent)
        if schema_id.kind == "guid":
            return _whole(self._confluent(f"/schemas/guids/{UUID(int=schema_id.value)}"), self._confluent)
        return _whole(self._apicurio(f"/ids/{schema_id.kind}s/{schema_id.value}"), self._apicurio)

    def whole(self, answer: dict[str, Any]) -> str:
        """The schema in one of the registry's answers, with all that it refers to."""
        return _whole(_document(answer), self._confluent) or ""

    def request(self, method: str, path: str, body: Any = None) -> Any:
        """The registry's answer, or None where it says that it has no such schema, subject or version."""
        return self._request(method, self.url, path, body)

    def _confluent(self, path: str) -> Document | None:
        answer = self.request("GET", path)
        return None if answer is None else _document(answer)

    def _apicurio(self, path: str) -> Document | None:
        url = apicurio_url(self.url)
        if url is None or (schema := self._request("GET", url, path)) is None:
            return None
        return json.dumps(schema), [
            f"/groups/{_quoted(each.get('groupId') or 'default')}/artifacts/{_quoted(each['artifactId'])}"
            f"/versions/{_quoted(each['version'])}"
            for each in self._request("GET", url, f"{path}/references") or ()
        ]

    def _request(self, method: str, url: str, path: str, body: Any = None) -> Any:
        if not self.url:
            raise Halt("registry", "Avro needs a schema registry.", "Set registry.url in the config.")
        try:
            response = self._http.request(method, url + path, json=body)
        except urllib3.exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                raise Unavailable(f"The TLS connection to the registry at {self.url} failed.") from None
            raise Halt(
                "registry",
                f"The certificate of {self.url} is not trusted.",
                "Set registry.ca_file to its CA.",
            ) from None
        except urllib3.exceptions.HTTPError:
            raise Unavailable(f"The registry at {self.url} does not answer.") from None
        if response.status in (401, 403):
            raise Halt(
                "registry",
                f"The registry at {self.url} refuses the login (HTTP {response.status}).",
                "Correct registry.user and registry.password.",
            )
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if response.status == 200 and answer is not None:
            return answer
        # A bare 404 comes from a proxy or a wrong path, and must not condemn an event.
        if response.status == 404 and isinstance(answer, dict) and _says_what_it_lacks(answer):
            return None
        raise Unavailable(
            f"The registry at {self.url} answers HTTP {response.status}, and not with a schema."
            + " With Apicurio, registry.url must end in /apis/ccompat/v6." * ("/apis/registry/" in self.url)
        )


def _says_what_it_lacks(error: dict[str, Any]) -> bool:
    return error.get("error_code", 404) != 404 or error.get("name") in (
        "ArtifactNotFoundException",
        "ContentNotFoundException",
        "VersionNotFoundException",
    )


def _document(answer: dict[str, Any]) -> Document:
    return str(answer["schema"]), [
        f"/subjects/{_quoted(each['subject'])}/versions/{_quoted(each['version'])}"
        for each in answer.get("references") or ()
    ]


def _whole(document: Document | None, fetch: Callable[[str], Document | None]) -> str | None:
    """A reference that leads nowhere stays a bare name, which the schema's parser refuses."""
    if document is None:
        return None
    text, paths = document[0], list(dict.fromkeys(document[1]))
    others: list[str] = []
    for path in paths:  # it grows on the way, so the nearest definition of a name comes first
        if len(others) < _MOST_REFERENCES and (other := fetch(path)):
            others.append(other[0])
            paths += [each for each in dict.fromkeys(other[1]) if each not in paths]
    with suppress(ValueError, RecursionError):  # the parser says that it is not Avro
        if others:
            return json.dumps(inlined(json.loads(text), definitions(map(json.loads, others)).get))
    return text


def _quoted(part: object) -> str:
    return quote(str(part), safe="")
