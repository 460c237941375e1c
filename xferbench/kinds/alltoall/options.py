"""The options of `xferbench alltoall`."""

from dataclasses import dataclass
from typing import ClassVar

from xferbench.errors import UsageError
from xferbench.ranks.options import RankOptions
from xferbench.settings import choice, integer, many, setting

MAX_EXPERTS = 4096
METHODS = ("torch", "eager", "graph", "step")


def experts_per_rank(experts: int, ranks: int) -> int:
    """Returns the experts on each rank, rounded up. If they do not divide evenly, the last ranks hold fewer."""
    return -(-experts // ranks)


@dataclass(frozen=True, kw_only=True)
class AllToAll(RankOptions):
    """The options of `xferbench alltoall`, which measures an MoE layer's dispatch and combine."""

    help_title = "Routing"
    common_options = ("ranks", "device", "tokens", "hidden", "experts", "top_k", "dtype", "method")
    kind: ClassVar[str] = "alltoall"

    tokens: tuple[int, ...] = setting(
        (), many(integer(1, 1 << 18)), "N,...", "Tokens on each rank. Default: 128,4096 on GPUs; 16,256 on CPUs."
    )
    hidden: int = setting(7168, integer(1, 1 << 17), "N", "Elements in a token. Default: 7168.")
    experts: int = setting(256, integer(1, MAX_EXPERTS), "N", "Experts on all ranks together. Default: 256.")
    top_k: int = setting(8, integer(1, 64), "N", "Experts that each token chooses. Default: 8.")
    dtype: tuple[str, ...] = setting(
        ("bf16",),
        many(choice("dtype", "bf16", "fp8")),
        "TYPE,...",
        "What is dispatched: bf16 (default), or fp8 with a scale for each 128 elements. Combine is in bf16.",
    )
    routing: tuple[str, ...] = setting(
        ("uniform",),
        many(choice("routing", "uniform", "skewed", "all-to-one", "group-limited")),
        "KIND,...",
        "uniform (default), skewed, all-to-one, group-limited (DeepSeek's).",
    )
    expert_groups: int = setting(
        8, integer(1, MAX_EXPERTS), "N", "With group-limited routing, groups of neighbouring experts. Default: 8."
    )
    top_groups: int = setting(
        4, integer(1, MAX_EXPERTS), "N", "With group-limited routing, groups that a token may use. Default: 4."
    )
    balance: tuple[str, ...] = setting(
        ("even",),
        many(choice("balance", "even", "uneven")),
        "KIND,...",
        "even (default), or uneven: from --tokens on rank 0 down to none on the last rank.",
    )
    method: tuple[str, ...] = setting(
        (),
        many(choice("method", *METHODS)),
        "NAME,...",
        "torch (the baseline), eager, graph, step (one graph with the experts). Default: all that the device has.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k > self.experts:
            raise UsageError(f"--top-k {self.top_k} needs as many distinct experts, but --experts is {self.experts}")
        if "group-limited" in self.routing:
            self._check_groups()

    def _check_groups(self) -> None:
        if self.experts % self.expert_groups:
            raise UsageError(f"--experts {self.experts} does not divide into --expert-groups {self.expert_groups}")
        if self.top_groups > self.expert_groups:
            raise UsageError(f"--top-groups {self.top_groups} is more than --expert-groups {self.expert_groups}")
        if self.top_k > (reach := self.top_groups * self.experts // self.expert_groups):
            raise UsageError(f"--top-k {self.top_k} needs as many experts, but --top-groups leaves a token {reach}")

    def check(self, ranks: int) -> None:
        local_experts = experts_per_rank(self.experts, ranks)
        if "all-to-one" in self.routing and self.top_k > local_experts:
            raise UsageError(
                f"--routing all-to-one needs --top-k {self.top_k} experts on rank 0, but {self.experts} experts on "
                f"{ranks} ranks give it {local_experts}; raise --experts or lower --top-k"
            )
