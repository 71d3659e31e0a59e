"""Turns LLVM modules into machine code in this process, by way of the cache on disk."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from cellwright.backends import disk_cache
from cellwright.backends.cpu.target import Target
from cellwright.compiler.locks import COMPILING

_METH_FASTCALL = 0x80
_library_numbers = itertools.count()


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Intel's tuning would split 512-bit vectors in two. A model that LLVM does not know implies no features.
    features = [target.features, "-prefer-256-bit,+64bit,+sse2" if target.is_x86 else ""]
    # RuntimeDyld places sections and imported functions at any distance from each other.
    reloc, codemodel = ("static", "large") if target.is_windows else ("pic", "small")
    return llvm.Target.from_triple(_triple(target)).create_target_machine(
        cpu=target.cpu, features=",".join(filter(None, features)), opt=2, reloc=reloc, codemodel=codemodel
    )


def _triple(target: Target) -> str:
    """Windows gets its own calling convention in an ELF object: RuntimeDyld can fail on COFF relocations."""
    return target.triple + "-elf" if target.is_windows else target.triple


@functools.cache
def _linker(on_windows: bool) -> Any:
    """llvmlite refuses JITLink on Windows, which leaves the older RuntimeDyld."""
    llvm.initialize_native_target()
    return llvm.create_lljit_compiler(use_jit_link=not on_windows)


@functools.cache
def _emitter_version() -> str:
    """Changes with any edit to this back end, so that no stale kernel is ever loaded."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest() + llvmlite.__version__


def optimise(module: ir.Module, target: Target) -> Any:
    with COMPILING:
        machine = _machine(target)
        module.triple, module.data_layout = _triple(target), str(machine.target_data)
        parsed = llvm.parse_assembly(str(module))
        parsed.verify()
        # Emitters write their own vectors and unrolling; what is left is to tidy up after them.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return parsed


def machine_code(module: ir.Module, target: Target) -> bytes:
    with COMPILING:
        return _machine(target).emit_object(optimise(module, target))


def load(
    description: str,
    emit: Callable[[], ir.Module],
    target: Target,
    exports: Iterable[str],
    imports: Mapping[str, int],
) -> Any:
    """A library that maps exported names to addresses, and keeps the code alive while it is held.

    `description` must determine what `emit` returns, which is called only if the cache lacks it.
    """
    with COMPILING:
        key = f"{description}\n{target}\n{_emitter_version()}"
        code = disk_cache.fetch(key, lambda: machine_code(emit(), target))
        llvm.check_jit_execution()  # without executable memory, the linker would abort the process
        # The process supplies memcpy and memset, and on Windows the stack probe __chkstk, from ntdll.
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(_linker(target.is_windows), f"cellwright{next(_library_numbers)}")


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def python_function(library: Any, name: str) -> Callable[..., Any]:
    """A library's `PyObject *name(self, arguments, count)` as a built-in function: quicker than ctypes."""
    definition = _MethodDefinition(name.encode(), library[name], _METH_FASTCALL, None)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    make = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    return make(ctypes.addressof(definition), (definition, library), None)  # its `self` keeps both alive
