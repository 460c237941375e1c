"""The options of `xferbench kv`."""

from dataclasses import dataclass
from typing import Any

from xferbench.errors import UsageError, unknown_choice
from xferbench.kinds.kv.document import MAX_COUNT
from xferbench.settings import choice, integer, many, option_name, setting, text, word
from xferbench.sweep.bounds import LAYOUTS
from xferbench.sweep.options import FlowOptions, PairOptions

DTYPE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1}
_LONG_DTYPES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}

_counts = many(integer(1, MAX_COUNT))
access_pattern = choice("access pattern", "block", "layer")


def dtype(value: Any) -> str:
    name = word(value).removeprefix("torch.")
    name = "fp8" if name.startswith(("float8", "fp8-")) else _LONG_DTYPES.get(name, name)
    if name not in DTYPE_BYTES:
        raise unknown_choice("data type", name, DTYPE_BYTES)
    return name


@dataclass(frozen=True, kw_only=True)
class KvOptions(FlowOptions, PairOptions):
    """An empty list takes its default, or the value in kvbench's --model-config."""

    model: str | None = setting(None, text, "PATH", "A Hugging Face config.json, its folder, or kvbench's model YAML.")
    tokens: tuple[int, ...] = setting((), _counts, "N,...", "Prompt tokens of one request. Default: 1000.")
    requests: tuple[int, ...] = setting((), _counts, "N,...", "Requests in one transfer. Default: 1.")
    page_size: tuple[int, ...] = setting((), _counts, "N,...", "Tokens in a page. Default: 16.")
    tp: tuple[int, ...] = setting((), _counts, "N,...", "Tensor-parallel ranks. Default: 1.")
    pp: tuple[int, ...] = setting((), _counts, "N,...", "Pipeline stages. Default: 1.")
    kv_dtype: tuple[str, ...] = setting((), many(dtype), "TYPE,...", f"{', '.join(DTYPE_BYTES)}. Default: the model's.")
    model_config: str | None = setting(
        None, text, "FILE", "kvbench's config YAML, which then gives the defaults.", changes="nothing"
    )
    access_pattern: tuple[str, ...] = setting((), many(access_pattern), "KIND,...", "kvbench models: block, layer.")
    isl: tuple[int, ...] = setting((), _counts, "N,...", "kvbench's name for --tokens.", held_in="tokens")
    num_requests: tuple[int, ...] = setting((), _counts, "N,...", "kvbench's name for --requests.", held_in="requests")
    layout: tuple[str, ...] = setting(
        ("scattered",), many(choice("layout", *LAYOUTS)), "LAYOUT,...", "scattered (default), strided, contiguous."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is None:
            raise UsageError("--model is needed: a Hugging Face config.json, or its folder")
        for name, other in (("tokens", "isl"), ("requests", "num_requests")):
            if getattr(self, name) and getattr(self, other):
                raise UsageError(f"{option_name(name)} and {option_name(other)} are the same option; give one")

    def input_paths(self) -> list[str]:
        return list(filter(None, [self.model, f"{self.model}/config.json", self.model_config]))
