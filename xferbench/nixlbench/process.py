"""Runs one process of a nixlbench run, from the rendezvous to its exit status."""

import os
from pathlib import Path

from xferbench import files, interrupts
from xferbench.control.group_client import Finished, GroupClient, Stop
from xferbench.control.messages import MAX_CAUSE_CHARACTERS, Failure
from xferbench.control.secret import find_token
from xferbench.errors import RunError, XferbenchError
from xferbench.nixlbench import support, table
from xferbench.nixlbench.console import INTERRUPTED, NixlbenchConsole
from xferbench.nixlbench.initiator import Initiator, PairRun
from xferbench.nixlbench.plan import Plan
from xferbench.nixlbench.rendezvous import rendezvous
from xferbench.nixlbench.runtimes import open_runtime
from xferbench.nixlbench.target import Targets
from xferbench.results import store
from xferbench.results.recorder import Recorder
from xferbench.system.address import Address, listen

_READY = "All processes are ready to proceed"
_SHUTDOWN_WAIT_S = 3.0


def run(plan: Plan, console: NixlbenchConsole) -> None:
    """Raises XferbenchError if the run failed in any of its processes."""
    support.require_installed(plan.flags)
    if plan.flags.use_hugepages:
        support.require_huge_pages(plan.touched_bytes() * plan.device_pairs // max(plan.initiators, 1))
    output = Path(plan.flags.output or os.devnull)
    files.check_distinct(output, plan.sweep.input_paths())
    earlier_version = files.version_of(output)
    first: PairRun | None
    if plan.is_storage:
        console.print(_READY, *table.banner(plan), *table.header(plan))
        first = PairRun(plan, plan.pairs[0], plan.sweep, console)
        first.run()
        failure = first.failure
    else:
        first, failure = _run_with_others(plan, console)
    if first is not None and first.result is not None and plan.flags.output:
        if earlier_version is not None and files.version_of(output) == earlier_version:
            console.note(f"not saved: {plan.flags.output} is left as it was")
        elif output.exists():
            if failure not in (first.result.error, INTERRUPTED):  # another pair failed, so the result lacks it
                Recorder(first.result).conclude(failure)
                store.save(first.result, output)
            console.note(f"result: {plan.flags.output}")
    if failure is not None:
        raise RunError(failure)


def _run_with_others(plan: Plan, console: NixlbenchConsole) -> tuple[PairRun | None, str | None]:
    """Runs as an initiator or a target. Returns pair 0's run if this is rank 0, and the failure if there was one."""
    runtime = open_runtime(plan.flags, find_token(plan.flags.token_file or None))
    console.print(
        f"Waiting for all processes to start... (expecting {plan.processes} total: "
        f"{plan.initiators} initiators and {plan.targets} targets)"
    )
    with rendezvous(plan, runtime) as group_client, interrupts.held():
        token, rank = runtime.token, group_client.rank
        is_initiator = rank < plan.initiators
        pairs_served = 0 if is_initiator else len(plan.pairs) // plan.targets
        listeners = [listen(Address(group_client.local_address, 0)) for _ in range(pairs_served)]
        own_addresses = [str(Address(*listener.getsockname()[:2])) for listener in listeners]
        targets = [address for from_rank in group_client.gather(own_addresses, list[str]) for address in from_rank]
        console.print(f"Rank {rank} of {plan.processes}: {'initiator' if is_initiator else 'target'}", _READY)
        if rank == 0:
            console.print(*table.banner(plan), *table.header(plan))
        if is_initiator:
            role: Initiator | Targets = Initiator(plan, group_client, targets, token, console)
        else:
            role = Targets(plan, group_client, listeners, token)
        failure = None
        try:
            role.run()
        except XferbenchError as error:
            failure = str(error)
        explained = failure if interrupts.was_explained() else None  # a sweep's own error has the note already
        if (failure := _conclude(group_client, failure)) not in (None, INTERRUPTED, explained):
            failure = interrupts.explain(str(failure))
        if is_initiator and failure is not None and interrupts.pending():
            role.wait(_SHUTDOWN_WAIT_S)  # until every pair has seen the signal
            interrupts.take()
    role.wait(_SHUTDOWN_WAIT_S)
    return role.runs[0] if isinstance(role, Initiator) and rank == 0 else None, failure


def _conclude(group_client: GroupClient, failure: str | None) -> str | None:
    """Reports this process's outcome to the group, and returns the run's failure, so that all exit with one status."""

    def check() -> None:
        if failure is None and interrupts.pending():
            raise RunError(INTERRUPTED)

    reported = failure and failure[:MAX_CAUSE_CHARACTERS]
    group_client.send(Finished() if reported is None else Failure(reported))
    try:
        stop = group_client.await_stop(check)
    except RunError as error:
        stop = Stop(error.exit_status, str(error))
    # The group's first failure is the cause. A later failure in this process is usually a consequence of it.
    is_cause = failure == INTERRUPTED or stop.failed_rank == group_client.rank
    return failure if is_cause or not stop.error else stop.error
