"""Compiles CUDA C at run time with NVRTC, so that one wheel serves every GPU."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

from xferbench.errors import RunError, Unavailable


def _library_paths() -> Iterator[str]:
    """torch's CUDA build brings NVRTC as a Python package; a toolkit has it in a library folder."""
    patterns = [(entry, "nvidia/*/lib/libnvrtc.so.*") for entry in sys.path]
    patterns.append((os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64/libnvrtc.so.*"))
    yield from ("libnvrtc.so.13", "libnvrtc.so.12")
    for folder, pattern in patterns:
        yield from map(str, sorted(Path(folder).glob(pattern), reverse=True))


@functools.cache
def _library() -> ctypes.CDLL | None:
    for path in _library_paths():
        with contextlib.suppress(OSError):
            if os.path.isabs(path):  # NVRTC opens this one by its bare name
                for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
                    ctypes.CDLL(str(builtins))
            return ctypes.CDLL(path)
    return None


def is_available() -> bool:
    return _library() is not None


@functools.cache
def compile_cubin(source: str, architecture: int) -> bytes:
    """Machine code rather than PTX, which a driver older than the compiler would refuse."""
    nvrtc = _library()
    if nvrtc is None:
        raise Unavailable("NVRTC is not installed", "pip install nvidia-cuda-nvrtc, or torch's CUDA build")
    program = c_void_p()
    if nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None):
        raise RunError("NVRTC could not start a compilation")

    def fetch(part: str) -> bytes:
        size_bytes = c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, byref(size_bytes))
        buffer = ctypes.create_string_buffer(size_bytes.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.raw

    try:
        options = (c_char_p * 1)(f"--gpu-architecture=sm_{architecture}".encode())
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            log = fetch("ProgramLog").decode(errors="replace").strip("\0\n ")
            raise Unavailable(f"NVRTC cannot compile for sm_{architecture}: {log}", "install one that knows this GPU")
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
