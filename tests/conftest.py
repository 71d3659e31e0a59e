import gc
import importlib.util
import os
import random
from pathlib import Path

import pytest
import torch

from cellwright.cli import main

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports its use to Microsoft
if torch.cuda.is_available():
    torch.backends.cudnn.allow_tf32 = False  # results are held to a float64 loop
else:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is imported
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton_interpreter").speed_up()
        importlib.import_module("triton_interpreter").truncate_as_tensor_cores_do()
        importlib.import_module("triton_hazards").watch()


def pytest_collection_modifyitems(items):
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton":
            item.add_marker("gpu")
            item.fixturenames.append("unchecked_first_run")
            if not torch.cuda.is_available():
                item.add_marker("slow")  # they then run in Triton's interpreter


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own kernel cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CELLWRIGHT_CACHE", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture
def unchecked_first_run(monkeypatch):
    """Where Triton's kernels are held to a float64 loop, the library's own check only takes time."""
    monkeypatch.setattr("cellwright.scanning.running.mismatch", lambda *_: None)


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("CELLWRIGHT_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the public data sets: set CELLWRIGHT_DATA to the folder that holds ptb/")
    return Path(folder)


@pytest.fixture(scope="session")
def animals(tmp_path_factory):
    """600 lines such as "owl sees the red owl": 4 animals, 2 verbs and 2 colours, drawn uniformly.

    A line's five words and its end thus carry 4 bits, and only a model with memory can name the last word.
    """
    draw = random.Random(0).choice
    names = (draw(["owl", "fox", "hare", "newt"]) for _ in range(600))
    lines = (f"{name} {draw(['sees', 'hears'])} the {draw(['red', 'grey'])} {name}\n" for name in names)
    file = tmp_path_factory.mktemp("text") / "animals.txt"
    file.write_text("".join(lines))
    return file


@pytest.fixture
def cellwright(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty folder; give its exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def call(command, *more):
        with pytest.raises(SystemExit) as exit_:
            main([*command.split(), *map(str, more)])
        return exit_.value.code, *capsys.readouterr()

    return call
