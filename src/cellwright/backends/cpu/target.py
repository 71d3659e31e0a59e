"""The processor that kernels are built for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from cellwright import internals
from cellwright.backends.failures import BuildError, building
from cellwright.compiler.locks import TAKEN_BY_FORKS, cached_property

TAKEN_BY_FORKS.extend(internals.llvm_locks())

_AVX2_FEATURES = "+avx,+avx2,+fma,+bmi,+bmi2"


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @cached_property
    def lanes(self) -> int:
        """Floats in a vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @property
    def tile(self) -> tuple[int, int]:
        """Rows and vectors of a product's result that fit in registers beside one row of each factor."""
        return 6, self.registers // 8

    @cached_property
    def precisions(self) -> frozenset[str]:
        """The precisions that this processor has product instructions for."""
        int8 = self.has("avx512vnni" if self.lanes == 16 else "avxvnni")
        return frozenset(["float32"] + ["bfloat16"] * self.has("avx512bf16") + ["int8"] * int8)


NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon")


def host() -> Target:
    """This processor, or its AVX2 subset when CELLWRIGHT_ISA is `avx2`."""
    return _host(os.environ.get("CELLWRIGHT_ISA", ""))


@functools.cache
def _host(limit: str) -> Target:
    with building():
        target = Target(
            llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        )
    # LLVM would end the process at an instruction that the processor lacks.
    if target.triple.partition("-")[0] not in ("x86_64", "aarch64", "arm64"):
        raise BuildError(f"they need x86-64 or 64-bit Arm, and this is {target.triple}")
    if not limit:
        return target
    if limit != "avx2" or not (target.has("avx2") and target.has("fma")):
        raise ValueError(f"CELLWRIGHT_ISA is {limit!r}; it can only be 'avx2', on a processor that has AVX2")
    return Target(target.triple, "haswell", _AVX2_FEATURES)
