"""Names the data types that a KV cache may have, and computes their sizes."""

from typing import Any

from xferbench.errors import UsageError, unknown_choice
from xferbench.settings import word

AUTO = "auto"
DTYPE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "fp8-per-tensor": 1, "int8": 1}
SCALED_DTYPES = ("nvfp4", "fp8-per-token-head", "int8-per-token-head")
DTYPES = (*DTYPE_BYTES, *SCALED_DTYPES)
_OTHER_NAMES = {
    "float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16", "fp4": "nvfp4",
}  # fmt: skip
_NVFP4_VALUES_PER_SCALE = 16


def dtype(value: Any) -> str:
    name = word(value).removeprefix("torch.")
    if name not in DTYPES:
        name = "fp8" if name.startswith(("float8", "fp8-")) else _OTHER_NAMES.get(name, name)
    if name not in DTYPES:
        raise unknown_choice("data type", name, DTYPES)
    return name


def dtype_or_auto(value: Any) -> str:
    return AUTO if word(value) == AUTO else dtype(value)


def value_bytes(name: str, what: str) -> int:
    if name not in DTYPE_BYTES:
        raise UsageError(f"--kv-dtype {name}: its layout for {what} is not known; use {', '.join(DTYPE_BYTES)}")
    return DTYPE_BYTES[name]


def vector_bytes(values: int, name: str) -> int:
    """Returns the bytes of one head's K or V vector for one token, including its quantisation scales."""
    if name == "nvfp4":
        if values % _NVFP4_VALUES_PER_SCALE:
            raise UsageError(f"nvfp4 needs a head size that {_NVFP4_VALUES_PER_SCALE} divides, not {values}")
        return values // 2 + values // _NVFP4_VALUES_PER_SCALE
    return values + DTYPE_BYTES["fp32"] if name in SCALED_DTYPES else values * DTYPE_BYTES[name]
