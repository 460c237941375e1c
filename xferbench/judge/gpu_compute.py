"""Compares a GEMM's speed with what a GPU's SMs and rated clocks allow."""

from collections.abc import Iterator

from xferbench.gpu.vendor_info import vendor_info_of
from xferbench.judge import thresholds as t
from xferbench.judge.parts import gpu_part
from xferbench.judge.verdict import Evidence, Status
from xferbench.results.link_limits import memory_bus_gb_s
from xferbench.system.facts import Gpu, Host
from xferbench.wording import format_number, format_share


def check_gemm(
    host: Host, gpu: Gpu, tflop_s: float, others: str | None = None, flop_per_byte: float = 0, is_own: bool = False
) -> Evidence:
    """Judges a large 16-bit GEMM, which is a library's unless `is_own`. `others` describes other programs' work.

    A memory-bound GEMM, with few `flop_per_byte`, is compared with what the memory's bandwidth allows.
    """
    part, rated = gpu_part(host, gpu), _rated_tflop_s(gpu, is_own)
    bound, fails, passes = "SMs and rated clock allow", t.GEMM_FAIL_SHARE, t.GEMM_PASS_SHARE
    if is_own:
        bound = "SMs and rated clock should give this kernel"
        fails, passes = t.OWN_GEMM_FAIL_SHARE, t.OWN_GEMM_PASS_SHARE
    elif flop_per_byte and (by_memory := memory_bus_gb_s(gpu) * flop_per_byte / 1e3) < rated:
        rated, bound, fails, passes = by_memory, "memory allows", t.MEMORY_GEMM_FAIL_SHARE, t.MEMORY_GEMM_PASS_SHARE
    if not rated:
        return Evidence(part, "untested", "GEMM speed (no rating of this GPU is known)")
    share = format_share(tflop_s, rated)
    seen = f"a GEMM gives {format_number(tflop_s)} TFLOPS, {share} of the {format_number(rated)} that its {bound}"
    if tflop_s >= passes.value * rated:
        return Evidence(part, "pass", seen)
    if others:
        seen = f"GEMM speed (another program used the GPU, which {others})"
        return Evidence(part, "untested", seen, blocks_pass=True)
    status: Status = "fail" if tflop_s < fails.value * rated else "warn"
    seen += f"; healthy is {passes.value:.0%} or more"
    remedy = f"{clocks_remedy(host)}; reset it, and replace it if it stays slow"
    if (gpu.power_limit_w or 0) < (gpu.default_power_limit_w or 0):
        status, remedy = "warn", "raise the power limit, unless it is meant to be low"
        seen += f"; its power limit is set to {gpu.power_limit_w:.0f} of {gpu.default_power_limit_w:.0f} W"
    return Evidence(part, status, seen, remedy, "slow-gemm", "a GPU computes slowly", blocks_pass=True)


def check_own_gemm(
    host: Host, gpu: Gpu, tflop_s: float, wrong_elements: int, others: str | None = None
) -> Iterator[Evidence]:
    """Judges the outcome of `gpu.tensor_gemm.measure_gemm`."""
    if wrong_elements:
        seen, remedy = f"a GEMM got {wrong_elements:,} of its results wrong", "have the GPU replaced"
        yield Evidence(gpu_part(host, gpu), "fail", seen, remedy, "wrong-gemm", "a GPU computes wrongly")
    yield check_gemm(host, gpu, tflop_s, others, is_own=True)


def clocks_remedy(host: Host) -> str:
    return f"see its clocks, power and cooling with {vendor_info_of(host).show_throttling}"


def _rated_tflop_s(gpu: Gpu, is_own: bool) -> float:
    """Returns the dense 16-bit rate of the GPU's tensor cores at its highest clock, or 0 if that is unknown."""
    flop = t.TENSOR_FLOP_PER_SM_CLOCK.get(gpu.architecture or "", 0)
    if gpu.architecture == "sm_90" and (gpu.sm_count or 0) <= t.CUT_DOWN_HOPPER_SMS.value:
        flop //= 4
    if is_own:
        flop = min(flop, t.OWN_GEMM_FLOP_PER_SM_CLOCK.value)
    return flop * (gpu.sm_count or 0) * (gpu.sm_clock_mhz or 0) / 1e6
