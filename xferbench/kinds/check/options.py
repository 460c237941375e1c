"""The options of `xferbench check`."""

from dataclasses import dataclass

from xferbench.settings import Settings, flag, integer, seconds, setting, text
from xferbench.sweep.bounds import MAX_TIMEOUT_S, MIN_TIMEOUT_S


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Settings):
    """The options of `xferbench check`. None of them is required."""

    quick: bool = setting(
        False, flag, "", "Run only the tests that suit a job's prolog or a health check.", changes="nothing"
    )
    expect_gpus: int | None = setting(None, integer(0, 256), "N", "Fail with fewer GPUs.", changes="nothing")
    expect_nics: int | None = setting(
        None, integer(0, 256), "N", "Fail with fewer rails: the like RDMA NICs that serve the GPUs.", changes="nothing"
    )
    like: str | None = setting(
        None, text, "FILE", "Hold parts, speeds, firmware and drivers to a good server's check.", changes="nothing"
    )
    timeout: float = setting(
        20.0,
        seconds(MIN_TIMEOUT_S, MAX_TIMEOUT_S),
        "SECONDS",
        "A test of one part that takes longer has hung. Default: 20.",
        changes="nothing",
    )
