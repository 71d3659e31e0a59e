"""Turns source into Triton functions, and keeps a compiler that aborts from taking the process with it.

Triton 3.9.0 aborts on some valid kernels, such as a float32 LSTM's backward pass for sm_90. From that release
on, a child process compiles each kernel first. If it survives, the result is in Triton's cache on disk.

The child runs this file as a script, so that it need not import PyTorch.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import linecache
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import triton

MAY_ABORT = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)


def define(text: str, helpers: ModuleType) -> Any:
    """The function named `kernel`, which may use the names of `helpers`."""
    name = f"<cellwright kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # Triton reads the source
    scope = dict(vars(helpers))
    exec(compile(text, name, "exec"), scope)
    kernel: Any = scope["kernel"]
    if MAY_ABORT and not triton.knobs.runtime.interpret:
        kernel.device_caches.default_factory = functools.partial(_guarded_binder, kernel, text)
    return kernel


def _guarded_binder(kernel: Any, text: str) -> Any:
    """Triton makes a binder for each device, and sets the function's `compile` as it does."""
    binder = kernel.create_binder()
    kernel.compile = functools.partial(_compile_after_the_child, kernel.compile, text)
    return binder


def _compile_after_the_child(compile_here: Callable[..., Any], text: str, source: Any, **options: Any) -> Any:
    if not _child.survives((text, (source.signature, source.constants, source.attrs), options)):
        raise RuntimeError(f"the compiler of Triton {triton.__version__} aborts on one of them")
    return compile_here(source, **options)


class _Child:
    """Starts when it is first needed, and ends when this process closes its pipe."""

    def __init__(self) -> None:
        self.process: Any = None
        self.lock = threading.Lock()

    def survives(self, request: tuple) -> bool:
        with self.lock:
            if self.process is None or self.process.poll() is not None:
                self.process = subprocess.Popen(
                    [sys.executable, __file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path, os.path.dirname(__file__)])},
                )
            answer = b""
            try:
                pickle.dump(request, self.process.stdin)
                self.process.stdin.flush()
                answer = self.process.stdout.read(1)
            finally:
                if not answer:  # after an interrupt, a late answer would be taken for the next one
                    self.process.kill()
                    self.process.communicate()
            return bool(answer)


_child = _Child()


def _serve() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort leaves no core file
    answers, helpers = os.dup(1), importlib.import_module("functions")
    os.dup2(2, 1)  # whatever the compiler prints is no answer
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        text, specialisation, options = pickle.load(sys.stdin.buffer)
        with contextlib.suppress(Exception):  # the parent will meet the same error, and report it
            triton.compile(triton.compiler.ASTSource(define(text, helpers), *specialisation), **options)
        os.write(answers, b".")


if __name__ == "__main__":
    _serve()
