"""The built wheel works by itself, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.servers
@pytest.mark.timeout(900)  # it may have to download every dependency
@pytest.mark.long
@pytest.mark.thorough
def test_the_demo_runs_from_the_wheel_once_its_extra_is_installed(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, exit_code=0):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == exit_code, done.stdout + done.stderr
        return done.stdout + done.stderr

    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, CHECKOUT)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = (
        sys.executable,
        "-m",
        "pip",
        "--disable-pip-version-check",
        "--python",
        tmp_path / "venv/bin/python",
    )
    install = (*pip, "install", "--no-compile", "-c", CHECKOUT / "constraints.txt")
    brew_cdc = tmp_path / "venv/bin/brew-cdc"

    run(*install, wheel)
    assert "brew-cdc[demo]" in run(brew_cdc, "demo", exit_code=2)

    run(*install, f"{wheel}[demo]")
    assert "Equal: " in run(brew_cdc, "demo", "--seconds", "2")
