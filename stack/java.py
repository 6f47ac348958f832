"""Java command lines for Kafka and Debezium, whose jars Maven fetches once into the user's cache."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from stack.server import MissingTool, run_tool

_POM = Path(__file__).with_name("pom.xml")
_LOGGING = Path(__file__).with_name("log4j2.properties")
_COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"

_QUICK_START = (
    *("-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"),
    *("-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"),  # a fifth of the start
)
_FULL_SPEED = ("-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20")  # as Kafka's own scripts


def jars(profile: str) -> Path:
    """The directory that holds the jars of one profile of pom.xml."""
    pins = hashlib.sha256(_POM.read_bytes()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "brew-cdc" / f"jars-{pins}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel test runs share the cache
        if not (cache / profile).exists():
            partial = cache / f"{profile}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            maven = [_require("mvn", "Maven"), "--batch-mode", "--quiet", f"--file={_POM}", f"-P{profile}"]
            copy = [_COPY, "-DincludeScope=runtime", f"-DoutputDirectory={partial}"]
            run_tool([*maven, *copy], f"Fetching the {profile} jars with Maven")
            partial.rename(cache / profile)
    return cache / profile


def java(
    main_class: str, *arguments: str | Path, full_speed: bool = False, profile: str = "kafka"
) -> list[str | Path]:
    logging = f"-Dlog4j2.configurationFile={_LOGGING}"
    return [*jvm(full_speed=full_speed), logging, "-cp", jars(profile) / "*", main_class, *arguments]


def jvm(*, full_speed: bool = False) -> list[str]:
    return [
        _require("java", "Java 17 or newer"),
        *(_FULL_SPEED if full_speed else _QUICK_START),
        "-XX:-UsePerfData",  # its file would outlive a kill
        "-Djava.net.preferIPv4Stack=true",
        "-Duser.timezone=UTC",  # Debezium spells a tstzrange in it
    ]


def write_properties(path: Path, settings: Mapping[str, object]) -> Path:
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    return path


def _require(program: str, product: str) -> str:
    if found := shutil.which(program):
        return found
    raise MissingTool(f"The real stack needs {product}, and `{program}` is not on PATH. Install it.")


if __name__ == "__main__":  # fills the cache, so that no test waits for a download
    print(*map(jars, ("kafka", "debezium", "apicurio-converter", "apicurio")), sep="\n")
