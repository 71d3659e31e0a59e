"""Runs the CPU kernels' tests for 64-bit Arm under qemu, on Debian 12 for x86-64. It needs no root.

    python .ci/arm.py [PYTEST ARGUMENTS]

The first run unpacks qemu, and Python and PyTorch for Arm, into build/arm. qemu shows neither the speed nor
Arm's weaker memory ordering.
"""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
FOLDER = PROJECT / "build/arm"
ROOT, SITE, READY = FOLDER / "root", FOLDER / "site", FOLDER / "ready"

PYTHON = "3.11"  # Debian 12's
TORCH = "torch==2.10.0"  # PyPI's later wheels for Arm need CUDA's libraries
PACKAGES = "llvmlite numpy filelock fsspec jinja2 networkx sympy typing-extensions typer pytest hypothesis"
TESTS = "cpu_backend kinds_of_kernel builtin_cells operations cross_entropy frozen"


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def unpack_debian(architecture: str, *packages: str) -> None:
    """With their dependencies. apt gets its own state, in which nothing is installed."""
    state = FOLDER / f"apt-{architecture}"
    for folder in "lists", "archives":
        (state / folder / "partial").mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    options = {
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "Dir::State::Lists": state / "lists",
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "Debug::NoLocking": "true",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", *packages)
    for archive in state.glob("archives/*.deb"):
        run("dpkg", "--extract", archive, ROOT)


def set_up() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    unpack_debian("amd64", "qemu-user-static")
    unpack_debian("arm64", f"python{PYTHON}", "libstdc++6")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", SITE]
    pip += ["--only-binary=:all:", f"--python-version={PYTHON}"]
    pip += [f"--platform=manylinux{version}_aarch64" for version in ("_2_28", "_2_27", "2014")]
    run(*pip, "--no-deps", TORCH)
    run(*pip, "--constraint", PROJECT / "constraints.txt", *PACKAGES.split())
    for folder in SITE, ROOT / f"usr/lib/python{PYTHON}":  # far quicker here than under qemu
        compileall.compile_dir(folder, quiet=2)
    READY.touch()


def main(arguments: list[str]) -> int:
    if not READY.exists():
        set_up()
    files = [path for name in TESTS.split() for path in PROJECT.glob(f"tests/**/test_{name}.py")]
    qemu = [ROOT / "usr/bin/qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", ROOT]
    pytest = [ROOT / f"usr/bin/python{PYTHON}", "-m", "pytest", "-p", "no:cacheprovider"]
    # qemu cannot start a child Python, and Triton is not installed.
    selection = ["-m", "not subprocess and not gpu", "-o", f"testpaths={' '.join(map(str, files))}"]
    paths = {"PYTHONHOME": str(ROOT / "usr"), "PYTHONPATH": f"{PROJECT / 'src'}:{SITE}"}
    environment = os.environ | paths | {"OMP_WAIT_POLICY": "passive"}
    return subprocess.call([*qemu, *pytest, *selection, *arguments], cwd=PROJECT, env=environment)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
