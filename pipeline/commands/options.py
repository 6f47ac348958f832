"""Flags that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from pipeline.errors import BadUsage

_Command = TypeVar("_Command", bound=Callable[..., Any])

config = click.option(
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default="brew-cdc.toml",
    envvar="BREW_CDC_CONFIG",
    show_default=True,
    help="The config file.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run = click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


def report(words: str) -> Callable[[_Command], _Command]:
    return click.option(
        "--report", "report_path", type=click.Path(dir_okay=False, path_type=Path), help=words
    )


def refuse_to_overwrite(report_path: Path | None, *inputs: Path | None) -> None:
    for each in inputs:
        if report_path and each and report_path.exists() and each.exists() and report_path.samefile(each):
            raise BadUsage(f"--report would overwrite {each}. Name another file, such as report.html.")
