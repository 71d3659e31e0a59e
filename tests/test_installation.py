"""The package as a user gets it."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_with_no_compiler(tmp_path):
    root, site = Path(__file__).parents[1], tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=root, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert (site / "cellwright/py.typed").exists()
    script = "import cellwright.cli as cli; print(cli.__file__); cli.main(['demo', '--seconds', '1'])"
    environment = {**os.environ, "PATH": str(tmp_path), "PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.startswith(str(site)) and output.count("times the speed") == 2
