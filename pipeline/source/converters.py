"""What a connector's converters and transforms do to its events. No I/O."""

from collections.abc import Iterator, Mapping

from pipeline.source.versions import Version

JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"
CONFLUENT_CONVERTER = "io.confluent.connect.avro.AvroConverter"
APICURIO_CONVERTER = "io.apicurio.registry.utils.converter.AvroConverter"
# Confluent's framing, with the id that Apicurio gives a schema in Confluent's API.
APICURIO_AS_CONFLUENT = {
    "apicurio.registry.headers.enabled": "false",
    "apicurio.registry.as-confluent": "true",
    "apicurio.registry.use-id": "contentId",
}
_PARTS = ("key.converter", "value.converter")
_ROUTER_KEEPS_NULLS = (3, 6)  # 3.1 does not
# Kafka's own, which build a record anew. An envelope's rows lie a level below what they touch.
_COPYING = ("Cast", "HeaderFrom", "InsertField", "MaskField", "ReplaceField", "TimestampConverter")


def transforms(settings: Mapping[str, str], *kinds: str) -> list[str]:
    """The prefixes of the settings of the transforms that have these short class names."""
    named = (f"transforms.{name.strip()}" for name in settings.get("transforms", "").split(","))
    return [
        name for name in named if _short(settings.get(f"{name}.type", "")).removesuffix("$Value") in kinds
    ]


def null_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """What each converter and transform needs, so that a NULL stays one."""
    converter, needed = settings.get("value.converter", "").strip(), {}
    if _short(converter) in ("JsonConverter", "Json"):  # Connect takes both short names
        needed["value.converter.replace.null.with.default"] = "false"
    if converter == CONFLUENT_CONVERTER or (
        converter in ("AvroConverter", "Avro") and not is_apicurio(settings)
    ):
        needed["value.converter.ignore.default.for.nullables"] = "true"
    if unwrapping := transforms(settings, "ExtractNewRecordState"):
        each = (*unwrapping, *transforms(settings, *_COPYING))
        needed |= {f"{name}.replace.null.with.default": "false" for name in each}
    return needed


def null_replacers(settings: Mapping[str, str], debezium: Version) -> Iterator[tuple[str, str]]:
    """The parts that send a column's default for a NULL whatever their settings, each with what to use instead."""
    if is_apicurio(settings):
        yield "Apicurio's converter", "Use Confluent's AvroConverter, which works with Apicurio too, or JSON"
    if transforms(settings, "ByLogicalTableRouter") and debezium < _ROUTER_KEEPS_NULLS:
        yield "ByLogicalTableRouter", "Upgrade Debezium to 3.6, or route with Kafka's RegexRouter"


def is_apicurio(settings: Mapping[str, str], part: str = "value.converter") -> bool:
    return settings.get(part, "").startswith("io.apicurio.") or f"{part}.apicurio.registry.url" in settings


def misread_framings(settings: Mapping[str, str]) -> Iterator[tuple[str, dict[str, str]]]:
    """What Apicurio's converter writes that would be read with another schema or not at all, and the cure."""
    for part in (part for part in _PARTS if is_apicurio(settings, part)):
        prefix = f"{part}.apicurio.registry."
        own = {
            name.removeprefix(prefix): value.strip()
            for name, value in settings.items()
            if name.startswith(prefix)
        }
        if own.get("avro.encoding", "").upper() == "JSON":
            yield "writes Avro as JSON", {f"{prefix}avro.encoding": "BINARY"}
        if not _is_plain(own):
            cure = {f"{part}.{name}": value for name, value in APICURIO_AS_CONFLUENT.items()}
            yield "names its schemas by ids that brew-cdc may take for others", cure


def _is_plain(own: Mapping[str, str]) -> bool:
    """Only a header says which kind of id it holds. Else four bytes are a content id, and eight a global one.

    The defaults differ between releases, so a length that is set needs its kind set too, and the reverse.
    """
    if any(name.startswith("headers.") and name != "headers.enabled" for name in own):
        return False
    if own.get("headers.enabled", "").lower() == "true":
        return True
    handler = own.get("id-handler", "")
    if own.get("as-confluent", "").lower() == "true" or "4Byte" in handler:
        return own.get("use-id") == "contentId"
    return own.get("use-id") == ("globalId" if handler else None)


def _short(class_name: str) -> str:
    return class_name.strip().rpartition(".")[2]
