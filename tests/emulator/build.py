"""Compiles the machine and the kernels with g++, into a cache that processes can share."""

import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

import gemmtune_kernels

HERE = Path(__file__).parent
CUDA = Path(gemmtune_kernels.__file__).parent / "cuda"
CACHE = HERE / "__pycache__" / "builds"

COMMON_FLAGS = (
    *("-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-I."),
    *("-D__device__=", "-D__forceinline__=inline"),
)
# Fortified longjmp refuses to change stacks.
MACHINE_FLAGS = ("-O3", "-Wall", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition")
# Without the default libraries, the sanitisers' reports go to the machine.
KERNEL_FLAGS = ("-O1", "-g1", "-Wno-psabi", "-fsanitize=alignment,bounds", "-nodefaultlibs")


@functools.cache
def build_machine():
    files = read_tree(HERE / "machine") | {"types.cuh": (CUDA / "types.cuh").read_text()}
    main = "".join(f'#include "{name}"\n' for name in files if name.endswith(".cpp"))
    return build(files | {"main.cpp": main}, MACHINE_FLAGS)


@functools.cache
def build_kernel(source):
    """`source.file` may also be an absolute path, to a kernel written for a test."""
    name = source.file.lstrip("/")
    files = read_tree(CUDA) | read_tree(HERE / "device")
    files[name] = (CUDA / source.file).read_text()
    files["machine.h"] = (HERE / "machine" / "machine.h").read_text()
    files["main.cpp"] = f'#include "builtins.h"\n#include "{name}"\n#include "entry.h"\n'
    macros = (*source.defines, ("EMULATED_KERNEL", source.symbol), ("__CUDA_ARCH__", 900))
    defines = (f"-D{macro}={value}" for macro, value in macros)
    return build(files, (*KERNEL_FLAGS, *defines, str(build_machine())))


def read_tree(root):
    paths = sorted(path for path in root.rglob("*") if path.suffix in (".cu", ".cuh", ".h", ".cpp"))
    return {str(path.relative_to(root)): path.read_text() for path in paths}


def build(files, flags):
    command = ["g++", "main.cpp", "-o", "library.so", *COMMON_FLAGS, *flags]
    library = CACHE / f"{hashlib.sha256(repr((files, command)).encode()).hexdigest()[:24]}.so"
    if library.exists():
        return library
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        command += [f"-fdebug-prefix-map={folder}=", "-fmax-errors=5"]
        compiler = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if compiler.returncode:
            raise RuntimeError(f"g++ failed:\n{compiler.stderr}")
        Path(folder, "library.so").replace(library)
    return library
