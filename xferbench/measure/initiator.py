"""Runs a study as the initiator. A second thread measures, while the main one watches the target, stalls and Ctrl-C.

The run therefore ends with a valid result file even if a backend blocks for ever.
"""

import functools
import os
import threading
import time
from typing import Any

from xferbench import interrupts, tracebacks
from xferbench.backends.contract import Backend
from xferbench.backends.options import BackendOptions
from xferbench.control.member import Member
from xferbench.control.secret import find_token
from xferbench.errors import PeerLost, RunError, UsageError, XferbenchError, describe
from xferbench.measure import messages
from xferbench.measure.background_threads import BackgroundThreads
from xferbench.measure.case_loop import CaseLoop
from xferbench.measure.local_target import LocalTarget
from xferbench.measure.pair import Pair
from xferbench.measure.passes import DataError
from xferbench.measure.peer import ask
from xferbench.measure.plan import CaseGroup, check_fits, group_cases
from xferbench.measure.side import Side, measure_capacity
from xferbench.measure.watchdog import Stopped, Watchdog
from xferbench.results.host import describe_host
from xferbench.results.kinds import Invocation
from xferbench.results.model import Result
from xferbench.results.recorder import Recorder
from xferbench.settings import option_name
from xferbench.sweep.options import Sweep
from xferbench.sweep.routes import Hosts
from xferbench.sweep.study import Study, SweepStudy
from xferbench.system import cpus, descriptors
from xferbench.system.address import Address, parse_address

_WATCH_INTERVAL_S = 0.05
_EXIT_WAIT_S = 0.3
_START_ALLOWANCE_S = 60.0  # extra time to start, as a driver takes many seconds to initialise eight GPUs


def run_sweep(sweep: Sweep, invocation: Invocation) -> Result[Any]:
    return run_study(SweepStudy(sweep), invocation)


def run_study(study: Study, invocation: Invocation) -> Result[Any]:
    """Measures the study's cases and returns the result, whose status is "interrupted" after Ctrl-C."""
    options, target = study.options, invocation.target
    if target is not None and options.target_device_list:
        raise UsageError("--target-device-list is for a local target; give a remote one its own --device-list")
    descriptors.raise_limit()
    with interrupts.held():
        recorder = Recorder.start(study.kind, study.command(target), invocation, study.option_texts(), options.seed)
        local_target = LocalTarget(options, invocation.may_fork) if target is None and options.needs_target else None
        try:
            _Supervisor(study, recorder, invocation, local_target).run()
        finally:
            if local_target is not None:
                local_target.close(grace_s=5 if recorder.result.status == "ok" else _EXIT_WAIT_S)
        return recorder.result


class _Supervisor:
    """Runs `_measure` in a second thread, and watches it from the main thread in `run`."""

    def __init__(self, study: Study, recorder: Recorder, invocation: Invocation, local: LocalTarget | None) -> None:
        self._study, self._recorder, self._local_target = study, recorder, local
        self._contact: tuple[Address, str | None] | None = None  # the target's address and secret, if there is a target
        if local is not None:
            self._contact = local.address, local.token
        elif invocation.target is not None and study.options.needs_target:
            self._contact = parse_address(invocation.target), invocation.token or find_token()
        self._watchdog = Watchdog(study.options.timeout)
        self._background_threads = BackgroundThreads(watcher_id=threading.get_native_id())
        self._case_loop = CaseLoop(recorder, self._watchdog)
        self._backends_to_clean_up: list[Backend] = []
        self._member: Member[messages.Reply] | None = None

    def run(self) -> None:
        watchdog, result = self._watchdog, self._recorder.result
        thread = threading.Thread(target=self._measure, name="sweep", daemon=True)
        thread.start()
        try:
            while thread.is_alive() and watchdog.failure is None and not interrupts.pending():
                thread.join(_WATCH_INTERVAL_S)
                self._watch()
            self._look_for_lost_target()
            failure = watchdog.failure  # read first, as cleaning up makes the measuring thread fail too
            leftovers = self._clean_up_backends(thread)
            interrupted = interrupts.take()
            if failure is not None:
                if isinstance(failure[0], UsageError) and not result.points:
                    self._recorder.discard()
                    raise failure[0]
                failure = _explained(failure[0]), failure[1]
            if leftovers and failure is not None and not interrupted:
                failure = RunError(f"{failure[0]}; {leftovers}"), failure[1]
            elif leftovers:
                self._recorder.warn(leftovers)
            self._case_loop.conclude(failure, interrupted)
        finally:
            watchdog.stop()
            self._background_threads.release(for_good=True)
            if self._member is not None:
                self._member.close(None if result.status == "ok" else result.error or "it was interrupted")
            thread.join(_EXIT_WAIT_S)

    def _clean_up_backends(self, thread: threading.Thread) -> str:
        """Gives the backends time to remove what would outlast the process, and says what they could not."""
        if self._backends_to_clean_up:
            self._watchdog.stop()
            thread.join(max(backend.tidying_s for backend in self._backends_to_clean_up))
        return "; ".join(text for backend in self._backends_to_clean_up for text in backend.take_leftovers())

    def _watch(self) -> None:
        try:
            if self._member is not None:
                self._member.keep_alive()
            elif self._local_target is not None:
                self._local_target.check_started()
            self._watchdog.check()
            self._recorder.catch_up()
        except XferbenchError as error:
            self._watchdog.note_failure(error)

    def _look_for_lost_target(self) -> None:
        """After a failure, waits briefly for the control channel to report a lost target as its real cause."""
        deadline_s = time.monotonic() + _EXIT_WAIT_S
        while self._member is not None and self._watchdog.failure is not None and time.monotonic() < deadline_s:
            if isinstance(self._watchdog.failure[0], PeerLost | DataError | UsageError):
                return
            time.sleep(_WATCH_INTERVAL_S)
            self._watch()

    def _measure(self) -> None:
        options, watchdog = self._study.options, self._watchdog
        try:
            watchdog.enter("starting", _START_ALLOWANCE_S)
            allowed, pinned = os.sched_getaffinity(0), cpus.pin(options.initiator_cpus, "initiator")
            near = far = messages.Welcome(describe_host("initiator"), measure_capacity())
            self._recorder.result.hosts = [near.host]
            if self._contact is not None:
                os.sched_setaffinity(0, allowed)  # ZeroMQ's threads start now, and must not inherit the pinned CPUs
                far = self._connect_to_target(*self._contact)
                os.sched_setaffinity(0, pinned or allowed)
            if self._local_target is not None and far.host.worker_pid is not None:
                self._background_threads.local_target = far.host.pid, far.host.worker_pid
            # The side is made after the control connection, so that it does not count that connection's bytes as data.
            side = Side("initiator", near.host, options.part(BackendOptions), timeout_s=options.timeout, cpus=pinned)
            side.background_threads = self._background_threads
            if self._member is not None:
                side.local_address, side.peer_address = self._member.local_address, self._member.peer_address
            hosts = near.host, far.host
            groups = self._plan(hosts, (near.capacity, far.capacity))
            self._case_loop.run(groups, options.repeats, functools.partial(Pair, side, self._member, hosts, watchdog))
        except BaseException as error:
            watchdog.note_failure(error)

    def _connect_to_target(self, address: Address, token: str | None) -> messages.Welcome:
        options, advice, watchdog = self._study.options, self._study.unreachable_advice, self._watchdog
        member = Member[messages.Reply](
            address, token, options.timeout, messages.Reply, watchdog.check_stop, unreachable_advice=advice
        )
        self._member = member
        try:
            watchdog.enter("greeting the target", _START_ALLOWANCE_S)
        except Stopped:
            member.close("it was interrupted")  # `run` has ended, and an open member would hang garbage collection
            raise
        return ask(member, messages.Hello(options.timeout, options.target_cpus), messages.Welcome)

    def _plan(self, hosts: Hosts, capacities: tuple[messages.Capacity, messages.Capacity]) -> list[CaseGroup]:
        self._watchdog.enter("planning", allowance_s=60)
        study, recorder, (near, far) = self._study, self._recorder, hosts
        cases = study.cases(hosts)
        groups = group_cases(cases, hosts, study.options.part(BackendOptions))
        runnable = [group for group in groups if group.candidates]
        self._backends_to_clean_up = [group.candidates[0] for group in runnable if group.candidates[0].tidying_s]
        in_containers = near.limits.memory_bytes or far.limits.memory_bytes
        share_dram = bool(self._local_target) or (near.machine == far.machine and not in_containers)
        for group in runnable:
            check_fits(group, hosts, capacities, share_dram, study.size_advice)
        if runnable:
            for name, owner in study.options.idle({group.candidates[0].name for group in runnable}).items():
                recorder.warn(f"{option_name(name)} has no effect: it is for --backend {owner}")
            for name, purpose in study.unused_options(cases).items():
                recorder.warn(f"{option_name(name)} has no effect: it is for {purpose}")
        points = [group.blank_point(case) for group in groups for case in group.cases.values()]
        recorder.plan(points, study.options.repeats)
        recorder.result.hosts = [near] if far is near else [near, far]
        for host in recorder.result.hosts:
            recorder.warn_of_build(host.role, host.build)
        return groups


def _explained(error: BaseException) -> BaseException:
    """Prints the traceback if asked to, and returns the error with any hint about a suspension or open-file limit."""
    if isinstance(error, DataError):
        return error
    tracebacks.show(tracebacks.of(error))
    return RunError(interrupts.explain(descriptors.explain(describe(error))))
