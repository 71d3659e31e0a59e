"""What the tests of ONNX files share."""

import functools
import logging

import pytest


@functools.cache
def _registry(make, **options):
    return make(**options)


@pytest.fixture(autouse=True)
def quick_exporter(monkeypatch):
    """torch.onnx builds its table of operators anew each time, and pytest's handlers start a trace log."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    monkeypatch.setattr(
        ONNXRegistry, "from_torchlib", functools.partial(_registry, ONNXRegistry.from_torchlib)
    )
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
