"""The options that every multi-rank workload has."""

from dataclasses import dataclass
from typing import ClassVar

from xferbench.control.launchers import MAX_RANKS
from xferbench.settings import choice, flag, integer, positive_number, seconds, setting, text
from xferbench.sweep.options import TIMING, RunOptions

MAX_LOCAL_RANKS = 64
MAX_ITERATIONS = 100_000  # one rank's samples must fit in one control message


@dataclass(frozen=True, kw_only=True)
class GroupOptions(RunOptions):
    """The options that start the ranks and bring them together."""

    help_title = "Ranks"
    kind: ClassVar[str] = ""  # names both the result's kind and the command

    ranks: int | None = setting(
        None,
        integer(1, MAX_RANKS),
        "N",
        "Processes to start. Default: one for each GPU and at least 2, or those of torchrun, srun or mpirun.",
    )
    device: str = setting(
        "auto", choice("device", "auto", "cpu", "cuda"), "DEVICE", "cpu or cuda. Default: cuda if every rank has it."
    )
    rendezvous: str | None = setting(
        None,
        text,
        "HOST:PORT",
        "Under a launcher, where rank 0 listens. Default: MASTER_ADDR and MASTER_PORT + 1.",
        changes="nothing",
    )
    no_auth: bool = setting(False, flag, "", "Across hosts and without a secret, let anyone join.", changes="nothing")

    def check(self, ranks: int) -> None:
        """Raises UsageError if the workload cannot be divided among this many ranks."""


@dataclass(frozen=True, kw_only=True)
class RankOptions(GroupOptions):
    """The options of a workload whose steps are timed from barrier to barrier, beside a torch method."""

    help_title = "Ranks"

    collectives: str = setting(
        "auto",
        choice("collectives", "auto", "nccl", "gloo", "heap"),
        "KIND",
        "What carries the torch method: nccl, gloo, or heap (copies into peers' memory). Default: the best that works.",
    )
    num_iter: int | None = setting(
        None, integer(1, MAX_ITERATIONS), "N", "Timed steps. Default: calibrated.", changes="nothing", group=TIMING
    )
    warmup_iter: int | None = setting(
        None,
        integer(0, MAX_ITERATIONS),
        "N",
        "Warm-up steps after the first. Default: a quarter of the timed ones.",
        changes="nothing",
        group=TIMING,
    )
    measure_time: float = setting(
        0.2,
        seconds(0.001, 3600),
        "SECONDS",
        "About how long to time a step, but 2,000 runs at most. Default: 0.2.",
        changes="nothing",
        group=TIMING,
    )
    link_gbit_s: float | None = setting(
        None, positive_number(100_000), "N", "Has no effect, since ranks get no network limit.", changes="nothing"
    )
