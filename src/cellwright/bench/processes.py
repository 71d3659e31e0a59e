"""Runs a function of the benchmark in a fresh Python process."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Value = TypeVar("Value")


def in_fresh_process(function: Callable[[Any], Value], argument: Any, **environment: str) -> Value:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "call")
        file.write_bytes(pickle.dumps((function, argument)))
        command = [sys.executable, "-m", __name__, str(file)]
        subprocess.run(command, env=os.environ | environment, stdout=subprocess.DEVNULL, check=True)
        return pickle.loads(file.read_bytes())


if __name__ == "__main__":
    _function, _argument = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[1]).write_bytes(pickle.dumps(_function(_argument)))
