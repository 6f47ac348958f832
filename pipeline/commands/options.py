"""Flags that several commands share."""

from pathlib import Path

import click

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
