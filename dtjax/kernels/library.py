"""Compiles the kernels for this processor on first use, if there is a C++ compiler."""

import ctypes
import functools
import os
import pathlib
import shlex
import subprocess
import tempfile

import jax

from dtjax.base import progress, storage

SWITCH = "DTJAX_KERNELS"
_FOLDER = pathlib.Path(__file__).parent
_SOURCES = ("handlers.cc", "tile.h", "rounding.h", "product.h", "attention.h")
_HANDLERS = ("dtjax_product", "dtjax_attend", "dtjax_attend_backward")
_FLAGS = ("-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-w")


def has_kernels() -> bool:
    """Returns whether the kernels can be used. The first call may compile them."""
    return os.environ.get(SWITCH) != "0" and _can_load()


def panel_width() -> int:
    """Returns how many outputs the kernels compute side by side on this processor."""
    return int(_library().dtjax_panel_width())


def is_int16_faster() -> bool:
    """Returns whether this processor multiplies 16-bit integers faster than floats."""
    return bool(_library().dtjax_has_pairs())


@functools.cache
def _can_load() -> bool:
    try:
        _library()
    except (OSError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[0]
        progress.warn(
            f"cannot compile the CPU kernels ({cause}), so plain JAX runs, which is slower; install"
            f" g++ or clang++, or set {SWITCH}=0"
        )
        return False
    return True


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_compiled()))
    for name in _HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library


def _compiled() -> pathlib.Path:
    """Returns the library's file. Its name changes with the compiler, processor, JAX and source."""
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    features = _run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])
    sources = [(_FOLDER / name).read_text("utf-8") for name in _SOURCES]
    name = storage.digest(compiler, sorted(features.splitlines()), jax.__version__, sources)
    path = pathlib.Path(storage.cache_root()) / "kernels" / f"{name}.so"
    if not path.exists():
        progress.note("Compiling the CPU kernels, once for this machine")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            new = pathlib.Path(folder) / path.name
            include = f"-I{jax.ffi.include_dir()}"
            _run([*compiler, "-shared", "-fPIC", include, str(_FOLDER / _SOURCES[0]), f"-o{new}"])
            new.replace(path)
    return path


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
