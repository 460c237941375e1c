"""The initiator. A second thread measures, while this one watches the target, the clock and Ctrl-C.

So the run ends in good order, with a valid result file, even if a backend blocks for ever.
"""

import os
import threading
import time
from pathlib import Path
from typing import Any

from xferbench import interrupts, tracebacks
from xferbench.backends.options import BackendOptions
from xferbench.control.member import Member
from xferbench.control.secret import find_token
from xferbench.errors import PeerLost, RunError, UsageError, XferbenchError, describe
from xferbench.measure import messages
from xferbench.measure.campaign import Campaign
from xferbench.measure.ledger import Ledger
from xferbench.measure.local_target import LocalTarget
from xferbench.measure.passes import DataError
from xferbench.measure.peer import ask
from xferbench.measure.session import Surroundings
from xferbench.measure.side import measure_capacity
from xferbench.measure.watchdog import Stopped, Watchdog
from xferbench.results import store
from xferbench.results.host import describe_build, describe_host
from xferbench.results.model import Result, SweepPoint
from xferbench.results.observer import Observer
from xferbench.sweep.options import Sweep
from xferbench.sweep.study import Study
from xferbench.system import cpus, descriptors
from xferbench.system.address import parse_address

_WATCH_INTERVAL_S = 0.05
_UNWIND_S = 0.3
_START_ALLOWANCE_S = 60.0  # a driver takes many seconds to wake eight GPUs
_LOOPBACK = "127.0.0.1"


def run(
    sweep: Sweep | None = None,
    *,
    target: str | None = None,
    token: str | None = None,
    output: str | os.PathLike[str] | None = None,
    label: str | None = None,
    observer: Observer | None = None,
) -> Result[SweepPoint]:
    """Run a sweep against the target at "HOST:PORT", or against one started for the purpose.

    Raises UsageError for a sweep that cannot be right. A run that fails comes back with `status == "failed"` and
    `error`. Ctrl-C raises KeyboardInterrupt, after `output` is written.
    """
    study = Study(sweep or Sweep())
    result = run_study(study, target=target, token=token, output=output, label=label, observer=observer)
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return result


def run_study(
    study: Study,
    *,
    target: str | None = None,
    token: str | None = None,
    output: str | os.PathLike[str] | None = None,
    label: str | None = None,
    observer: Observer | None = None,
    local_target: LocalTarget | None = None,
) -> Result[Any]:
    """As `run`, but Ctrl-C gives a result with `status == "interrupted"`. `local_target` is one started early."""
    descriptors.raise_limit()
    with interrupts.held():
        result = store.start_result(study.kind, study.command(target), describe_build(), label)
        result.seed = study.sweep.seed
        ledger = Ledger(result, None if output is None else Path(output), observer or Observer())
        if target is not None:
            _Run(study, ledger, target, token or find_token()).supervise()
        elif not study.sweep.needs_target:
            _Run(study, ledger, None, None).supervise()
        else:
            local_target = local_target or LocalTarget(study.sweep)
            try:
                _Run(study, ledger, local_target.address, local_target.token, local_target).supervise()
            finally:
                local_target.close(grace_s=5 if result.status == "ok" else _UNWIND_S)
        return result


class _Run:
    def __init__(
        self,
        study: Study,
        ledger: Ledger,
        target: str | None,
        token: str | None,
        local_target: LocalTarget | None = None,
    ) -> None:
        self._study, self._ledger, self._token, self._local_target = study, ledger, token, local_target
        self._address = parse_address(target) if target is not None and study.sweep.needs_target else None
        self._watchdog = Watchdog(study.sweep.timeout)
        self._client: Member[messages.Reply] | None = None

    def supervise(self) -> None:
        ledger, started_s = self._ledger, time.monotonic()
        thread = threading.Thread(target=self._measure, name="sweep", daemon=True)
        thread.start()
        try:
            while thread.is_alive() and ledger.failure is None and not interrupts.pending():
                thread.join(_WATCH_INTERVAL_S)
                self._watch()
            self._look_for_lost_target()
            failure = ledger.failure and ledger.failure[0]
            if isinstance(failure, UsageError) and not ledger.result.points:
                raise failure
            self._explain_failure()
            if interrupts.resumed_since(started_s):
                ledger.result.warnings.append(interrupts.SUSPENSION_WARNING)
            ledger.conclude(interrupted=interrupts.take())
        finally:
            self._watchdog.stop()
            if self._client is not None:
                result = ledger.result
                self._client.close(None if result.status == "ok" else result.error or "it was stopped")
            thread.join(_UNWIND_S)

    def _watch(self) -> None:
        try:
            if self._client is not None:
                self._client.tend()
            elif self._local_target is not None:
                self._local_target.check_started()
            self._watchdog.check()
            self._ledger.catch_up()
        except XferbenchError as error:
            self._ledger.note_failure(error, self._watchdog.where)

    def _explain_failure(self) -> None:
        """Adds what only this process knows: the traceback, a suspension, its limit on open files."""
        if self._ledger.failure is not None and not isinstance(self._ledger.failure[0], DataError):
            error, where = self._ledger.failure
            tracebacks.show(tracebacks.of(error))
            if (cause := interrupts.explain(descriptors.explain(describe(error)))) != describe(error):
                self._ledger.failure = (RunError(cause), where)

    def _look_for_lost_target(self) -> None:
        """A data connection often breaks a moment before the control channel can tell why."""
        deadline_s = time.monotonic() + _UNWIND_S
        while self._client is not None and self._ledger.failure is not None and time.monotonic() < deadline_s:
            if isinstance(self._ledger.failure[0], PeerLost | DataError | UsageError):
                return
            time.sleep(_WATCH_INTERVAL_S)
            self._watch()

    def _measure(self) -> None:
        try:
            self._plan().run()
        except BaseException as error:
            self._ledger.note_failure(error, self._watchdog.where)

    def _plan(self) -> Campaign:
        sweep, watchdog = self._study.sweep, self._watchdog
        watchdog.enter("starting", _START_ALLOWANCE_S)
        pinned = cpus.pin(sweep.initiator_cpus, "initiator")
        near, capacity = describe_host("initiator"), measure_capacity()
        self._ledger.result.hosts = [near]
        far, far_capacity, addresses = near, capacity, (_LOOPBACK, _LOOPBACK)
        if self._address is not None:
            self._client = client = Member(
                self._address, self._token, sweep.timeout, messages.Reply, watchdog.check_stop
            )
            try:
                watchdog.enter("greeting the target", _START_ALLOWANCE_S)
            except Stopped:
                client.close("it was stopped")  # too late for `supervise`; left open, it would hang the collector
                raise
            welcome = ask(client, messages.Hello(sweep.timeout, sweep.target_cpus), messages.Welcome)
            far, far_capacity, addresses = welcome.host, welcome.capacity, (client.local_address, client.peer_address)
        surroundings = Surroundings(
            "initiator", *addresses, sweep.timeout, sweep.part(BackendOptions), pinned, near, far
        )
        campaign = Campaign(self._study, (near, far), self._client, surroundings, watchdog, self._ledger)
        in_containers = near.limits.memory_bytes or far.limits.memory_bytes
        campaign.plan(
            (capacity, far_capacity), bool(self._local_target) or (near.machine == far.machine and not in_containers)
        )
        self._ledger.set_hosts([near] if far is near else [near, far])
        return campaign
