"""The pages that a serving engine keeps for a prompt, on its fullest rank."""

from dataclasses import dataclass
from typing import Literal

from xferbench.errors import UsageError
from xferbench.kinds.kv.plan import Deployment


@dataclass(frozen=True)
class Reach:
    """How far back one layer attends. An `unclear` layer may or may not slide."""

    kind: Literal["full", "sliding", "chunked", "unclear"] = "full"
    tokens: int = 0

    def pages(self, prompt_tokens: int, page_size: int) -> int:
        """The pages that hold the tokens which the prompt's last token attends to."""
        if self.kind == "unclear" and prompt_tokens > self.tokens:
            raise UsageError(
                f"the model has a sliding window of {self.tokens} tokens, but does not say which layers use it; "
                f"add layer_types to its config, or keep --tokens within {self.tokens}"
            )
        first_token = 0
        if self.kind == "sliding":
            first_token = max(0, prompt_tokens - self.tokens)
        elif self.kind == "chunked":
            first_token = (prompt_tokens - 1) // self.tokens * self.tokens
        return (prompt_tokens - 1) // page_size - first_token // page_size + 1


@dataclass(frozen=True, kw_only=True)
class PagedCache:
    name: str
    attention: str
    kv_heads: int  # 1 for MLA, whose latent every rank holds whole
    head_values: int  # per token and layer, K and V together
    reaches: tuple[Reach, ...]  # one for each layer
    defaults: Deployment
    warnings: tuple[str, ...] = ()

    @property
    def layers(self) -> int:
        return len(self.reaches)

    def shape(self, deployment: Deployment, value_bytes: int) -> tuple[int, int]:
        block_bytes = deployment.page_size * self._heads_per_rank(deployment.tp) * self.head_values * value_bytes
        pages = [reach.pages(deployment.tokens, deployment.page_size) for reach in self.reaches]
        return block_bytes, max(sum(pages[stage]) for stage in self._stages(deployment.pp)) * deployment.requests

    def _heads_per_rank(self, tp: int) -> int:
        """With more ranks than heads, each rank holds a copy of one."""
        if self.kv_heads % tp and tp % self.kv_heads:
            raise UsageError(
                f"--tp {tp} neither divides the model's {self.kv_heads} KV heads nor is a multiple of them"
            )
        return max(1, self.kv_heads // tp)

    def _stages(self, pp: int) -> list[slice]:
        if pp > self.layers:
            raise UsageError(f"--pp {pp} is more than the model's {self.layers} layers")
        size, longer = divmod(self.layers, pp)
        starts = [stage * size + min(stage, longer) for stage in range(pp + 1)]
        return list(map(slice, starts, starts[1:]))
