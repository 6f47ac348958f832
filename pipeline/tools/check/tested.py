"""The releases that the tests and `make matrix` run on. A test holds the manual's table to this one."""

import re

from pipeline.tools.check.findings import Findings, warning

TESTED = {  # oldest first
    "Python": ("3.11", "3.12", "3.13"),
    "Postgres": ("13", "14", "15", "16", "17", "18"),
    "ClickHouse": ("25.8", "26.3", "26.7", "26.11"),
}


def check_release(part: str, version: str) -> Findings:
    """One between two that were tested passes."""
    oldest, *_, newest = TESTED[part]
    if not _numbers(oldest) <= _numbers(version)[: len(_numbers(newest))] <= _numbers(newest):
        message = f"{part} {version} is untested: brew-cdc is tested with {oldest} to {newest}."
        yield warning("untested", message, "Use one of those, or run `brew-cdc verify` regularly.")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
