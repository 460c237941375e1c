"""One process of a run, from meeting the others to its verdict."""

import contextlib

from xferbench import interrupts
from xferbench.control.secret import find_token
from xferbench.errors import RunError, XferbenchError
from xferbench.nixlbench import support, table
from xferbench.nixlbench.console import Console
from xferbench.nixlbench.initiator import Initiator, PairRun, run_alone
from xferbench.nixlbench.meeting import INTERRUPTED, meet
from xferbench.nixlbench.plan import Plan
from xferbench.nixlbench.target import Targets
from xferbench.results import store

_READY = "All processes are ready to proceed"
_UNWIND_S = 3.0


def run(plan: Plan, console: Console) -> None:
    """Raises XferbenchError if the run failed in any of its processes."""
    support.require_installed(plan.flags)
    if plan.flags.use_hugepages:
        support.require_huge_pages(plan.touched_bytes() * plan.device_pairs // max(plan.initiators, 1))
    first: PairRun | None
    if plan.is_storage:
        console.print(_READY, *table.banner(plan), *table.header(plan))
        first = run_alone(plan, console)
        failure = first.failure
    else:
        first, failure = _run_with_others(plan, console)
    if first is not None and first.result is not None and plan.flags.output:
        result = first.result
        if failure not in (result.error, INTERRUPTED):  # in another pair, which this one's sweep cannot know
            result.status, result.error = "failed", failure
            store.save(result, plan.flags.output)
        console.note(f"result: {plan.flags.output}")
    if failure is not None:
        raise RunError(failure)


def _run_with_others(plan: Plan, console: Console) -> tuple[PairRun | None, str | None]:
    """The first pair's sweep if it ran here, and why the run failed."""
    token = find_token(plan.flags.token_file or None)
    console.print(
        f"Waiting for all processes to start... (expecting {plan.processes} total: "
        f"{plan.initiators} initiators and {plan.targets} targets)"
    )
    membership, seat = meet(plan, token, console.warn)
    with interrupts.held(), contextlib.closing(membership):
        is_initiator = seat.rank < plan.initiators
        console.print(f"Rank {seat.rank} of {plan.processes}: {'initiator' if is_initiator else 'target'}", _READY)
        if seat.rank == 0:
            console.print(*table.banner(plan), *table.header(plan))
        role = (
            Initiator(plan, membership, seat, token, console)
            if is_initiator
            else Targets(plan, membership, seat.rank, token)
        )
        failure = None
        try:
            role.run()
        except XferbenchError as error:
            failure = str(error)
        if (failure := membership.conclude(failure)) not in (None, INTERRUPTED):
            failure = interrupts.explain(str(failure))
    role.wait(_UNWIND_S)
    return role.runs[0] if isinstance(role, Initiator) and seat.rank == 0 else None, failure
