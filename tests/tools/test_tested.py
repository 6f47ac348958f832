"""One list says which releases are tested: `check`, the manual, the package and `make matrix` follow it."""

import re
import tomllib
from pathlib import Path

import pytest

from pipeline.clickhouse.server import OLDEST_VERSION
from pipeline.tools.check.tested import TESTED, check_release
from tests.matrix import releases

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("part", "inside", "outside"),
    [
        ("Postgres", ["13.0", "18.6", "18beta1"], ["9.6.24", "12.22", "19devel"]),
        ("ClickHouse", ["25.8.2.1", "25.12.1.1", "26.11.9.1"], ["25.7.1.1", "26.12.1.1", "27.1.1.1"]),
        ("Python", ["3.11.0", "3.13.9"], ["3.9.18", "3.14.0rc1"]),
    ],
)
def test_a_release_outside_the_range_gets_a_warning(part, inside, outside):
    warned = [version for version in inside + outside for _ in check_release(part, version)]
    assert warned == outside


def test_the_manual_and_the_package_name_what_the_matrix_runs():
    manual = dict(re.findall(r"(?m)^\| (\w+) \| ([^|]+) \|", (ROOT / "docs/tested.md").read_text()))
    assert {part: tuple(manual[part].split(", ")) for part in TESTED} == TESTED
    run = [*releases.CASES.values(), *releases.OTHERS.values()]
    assert [set(versions) for versions in zip(*run, strict=True)] == [set(each) for each in TESTED.values()]

    oldest, *_, newest = TESTED["Python"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f">={oldest},<3.{int(newest[2:]) + 1}"
    assert project["optional-dependencies"]["demo"][0].startswith(f"chdb-core=={TESTED['ClickHouse'][-1]}.")
    assert TESTED["ClickHouse"][0] == OLDEST_VERSION
