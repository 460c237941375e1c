"""Compiles kernels at run time, with NVRTC or hiprtc, so that one wheel serves every GPU."""

import functools
import re
from ctypes import byref, c_char_p, c_size_t, c_void_p, create_string_buffer
from pathlib import Path
from typing import Any

from xferbench.errors import RunError, Unavailable
from xferbench.gpu import driver
from xferbench.gpu.vendor import Vendor


def load(device: driver.Device, file: str, name: str) -> int:
    """Compiles a .cu file of this folder for `device`, and returns the handle of its kernel `name`."""
    try:
        return device.find_kernel(_module(device, Path(__file__).with_name(file)), name)
    except driver.GpuError as error:
        version, compiler = driver.runtime_version(), driver.vendor_info().compiler
        raise Unavailable(
            f"the driver, which is for {version}, refuses what {compiler} compiled ({error})",
            f"update the driver, or install the {compiler} of {version} in place of a newer one",
        ) from None


@functools.cache
def _module(device: driver.Device, path: Path) -> int:
    return device.load_module(compile_file(driver.vendor(), path, device.architecture))


def _with_includes(path: Path) -> str:
    return re.sub(r'(?m)^#include "(.+)"$', lambda line: _with_includes(path.with_name(line[1])), path.read_text())


@functools.cache
def compile_file(vendor: Vendor, path: Path, architecture: str) -> bytes:
    """Compiles a .cu file to machine code. PTX is avoided because a driver older than the compiler refuses it."""
    source = Path(__file__).with_name("prelude.cuh").read_text() + "#line 1\n" + _with_includes(path)
    name = vendor.info.compiler
    try:
        library = vendor.load_compiler()
    except OSError:
        raise Unavailable(f"{name} is not installed", vendor.info.get_compiler) from None

    def call(function: str, *arguments: Any) -> int:
        return int(getattr(library, vendor.compiler_prefix + function)(*arguments))

    def fetch(part: str) -> bytes:
        size_bytes = c_size_t()
        call(f"Get{part}Size", program, byref(size_bytes))
        buffer = create_string_buffer(size_bytes.value)
        call(f"Get{part}", program, buffer)
        return buffer.raw

    program = c_void_p()
    if call("CreateProgram", byref(program), source.encode(), b"kernel.cu", 0, None, None):
        raise RunError(f"{name} could not start a compilation")
    try:
        options = (c_char_p * 1)(f"{vendor.compiler_target}={architecture}".encode())
        if call("CompileProgram", program, len(options), options):
            log = fetch("ProgramLog").decode(errors="replace").strip("\0\n ")
            raise Unavailable(f"{name} cannot compile for {architecture}: {log}", "install one that knows this GPU")
        return fetch(vendor.compiler_output)
    finally:
        call("DestroyProgram", byref(program))
