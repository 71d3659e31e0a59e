"""No task mixes up its devices. See `second_device.py`."""

import subprocess
import sys
from pathlib import Path

import pytest

from cellwright.tasks import MODELS


@pytest.mark.slow
@pytest.mark.subprocess
def test_every_task_trains_resumes_and_predicts(tmp_path):
    script = Path(__file__).parents[1] / "second_device.py"
    finished = subprocess.run([sys.executable, script, "tasks", tmp_path], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert {line.split()[0] for line in finished.stdout.splitlines()} == set(MODELS)
