"""Gives every library the same threads and instructions, and records what they ran on."""

import contextlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from cellwright.errors import InputError

_AVX2 = {
    "CELLWRIGHT_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# XLA compiles a small loop as one function. Its own limit is far below where that stops paying.
_XLA_FLAGS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"
_PACKAGES = "cellwright", "torch", "llvmlite", "triton", "jax", "onnxruntime", "openvino"


def configure(device: str, threads: int | None, avx2: bool) -> None:
    """Libraries read these switches once, so this comes before their import. Child processes inherit them."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports its use to Microsoft
    if avx2:
        os.environ.update(_AVX2)
    if device == "cpu":
        os.environ.update(JAX_PLATFORMS="cpu")
        os.environ.setdefault("XLA_FLAGS", _XLA_FLAGS)
    else:
        os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: PyTorch finds no CUDA device; use --device cpu")
    if avx2 and torch.backends.cpu.get_cpu_capability() != "AVX2":
        raise InputError(
            "--isa avx2: needs an x86 processor with AVX2, and a process that has not used torch yet"
        )
    torch.set_num_threads(threads or torch.get_num_threads())
    os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "PJRT_NPROC"], str(torch.get_num_threads())))


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """On a GPU, cuDNN, JAX and our kernels multiply in TF32 by default, and are timed so."""
    import torch

    jax, before = sys.modules.get("jax"), torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        with jax.default_matmul_precision("highest") if jax else contextlib.nullcontext():
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def avx2_is_forced() -> bool:
    return os.environ.get("CELLWRIGHT_ISA") == "avx2"


def describe(device: str) -> dict[str, Any]:
    import torch

    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "processor": _processor(),
        "logical_cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def _processor() -> str:
    from llvmlite.binding import get_host_cpu_name

    name = platform.processor()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name} ({get_host_cpu_name()})".strip()
