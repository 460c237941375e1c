"""Runs a multi-rank command. Its first process starts ranks, serves their group and keeps the result, without torch."""

import time
from collections.abc import Callable
from typing import Any

import msgspec

from xferbench import interrupts, packages
from xferbench.control.children import Child, describe_exit
from xferbench.control.group_client import Stop
from xferbench.control.group_server import GroupServer, RankInterrupted
from xferbench.control.launchers import LOOPBACK, RankInfo, find_rank_info
from xferbench.control.secret import fresh_token, require_secret
from xferbench.errors import PeerLost, RunError, UsageError, XferbenchError
from xferbench.gpu import driver
from xferbench.ranks import messages, rank
from xferbench.ranks.options import MAX_LOCAL_RANKS, GroupOptions, RankOptions
from xferbench.results.kinds import KINDS, Invocation
from xferbench.results.model import Point, Result
from xferbench.results.recorder import Recorder
from xferbench.system import limits
from xferbench.system.address import Address, listen
from xferbench.system.facts import Host
from xferbench.units import MIB, format_size
from xferbench.wording import printable

_PROCESS_BYTES = 200 * MIB  # the DRAM that one rank takes just by loading torch
_EXIT_STATUSES = {"ok": 0, "interrupted": interrupts.EXIT_STATUS}


def run(options: GroupOptions, invocation: Invocation) -> Result[Any] | int:
    """Runs a multi-rank workload. Returns the result on rank 0, and the exit status on a launcher's other ranks."""
    rank_info = find_rank_info(options.rendezvous)
    # A launcher's only process, as in an interactive srun, may start the ranks itself.
    if rank_info is None or (rank_info.size == 1 and options.ranks):
        rank_infos = _local_rank_infos(options)
    else:
        rank_infos = [rank_info]
    if options.ranks not in (None, rank_infos[0].size):
        raise UsageError(f"--ranks is {options.ranks}, but the launcher started {rank_infos[0].size}; drop --ranks")
    options.check(rank_infos[0].size)
    packages.require("torch", options.kind)
    require_secret(rank_infos[0].listen_address, invocation.token, options.no_auth)
    if rank_infos[0].rank == 0:
        if options.link_gbit_s and isinstance(options, RankOptions):
            invocation.observer.warn(f"--link-gbit-s has no effect on {options.kind}, which has no network limit")
        return _run_job(options, rank_infos, invocation)
    stop = rank.run_rank(rank_infos[0], invocation.token, options)
    if stop.error:
        error = RunError(printable(f"rank {rank_infos[0].rank} stops: {interrupts.explain(stop.error)}"))
        error.exit_status = stop.exit_status
        raise error
    return stop.exit_status


def _local_rank_infos(options: GroupOptions) -> list[RankInfo]:
    """Returns the ranks that this command must start itself, when no launcher has started any."""
    if options.rendezvous is not None:
        raise UsageError("--rendezvous is for ranks started by torchrun, srun or mpirun, and no launcher is in sight")
    size = options.ranks or max(2, 0 if options.device == "cpu" else driver.device_count())
    if size > MAX_LOCAL_RANKS:
        raise UsageError(f"--ranks starts at most {MAX_LOCAL_RANKS} processes; use a launcher for more")
    if size * _PROCESS_BYTES > (free_bytes := limits.free_dram_bytes()):
        raise UsageError(
            f"{size} ranks need {format_size(size * _PROCESS_BYTES, exact=False)} of DRAM just to start, "
            f"but only {format_size(free_bytes, exact=False)} is free; lower --ranks"
        )
    return [RankInfo(number, size, number, Address(LOOPBACK, 0)) for number in range(size)]


def _run_job(options: GroupOptions, rank_infos: list[RankInfo], invocation: Invocation) -> Result[Any]:
    """Runs the workload with a child for each of `rank_infos`, from rank 0 on. A launcher starts any other ranks."""
    size = rank_infos[0].size
    token = fresh_token() if len(rank_infos) == size else invocation.token
    command = ["xferbench", options.kind, *options.arguments()]
    recorder = Recorder.start(options.kind, command, invocation, options.texts(), options.seed)
    result = recorder.result
    listener = listen(rank_infos[0].listen_address)
    group_server = GroupServer(listener, token, size, options.timeout, reports=messages.Report)
    children: list[Child] = []
    ending = Stop(1, "rank 0 failed")
    try:
        for rank_info in rank_infos:
            children.append(Child(rank.__name__))
            children[-1].pipe.send(rank.RankArguments(rank_info.with_port(group_server.address.port), token, options))
        error = _supervise(group_server, children, recorder, options.repeats)
        # The result is on disk before the ranks hear of the end, as a launcher kills the rest once one has left.
        cause = None if error is None else interrupts.explain(str(error))
        recorder.conclude(cause, interrupted=isinstance(error, RankInterrupted))
        ending = Stop(_EXIT_STATUSES.get(result.status, 1), result.error or "")
    except UsageError as refusal:
        ending = Stop(refusal.exit_status, str(refusal))
        recorder.discard()
        raise
    finally:
        group_server.close(ending.exit_status, ending.error)
        for child in children:
            child.kill()  # all at once, as each may take a while to release its GPU
        for child in children:
            child.end()
    return result


def _supervise(server: GroupServer, children: list[Child], recorder: Recorder, repeats: int) -> XferbenchError | None:
    """Serves the ranks until they finish, and returns the error that ended the job early, or None."""
    record_report = _report_handler(recorder, repeats)
    try:
        while not server.is_finished:
            server.serve(record_report)
            recorder.catch_up()
            if death := _find_dead_rank(server, children):
                return death
            if interrupts.take():
                server.check_alive()  # a launcher's signal may be its answer to a rank's death
                return RankInterrupted()
    except UsageError:
        raise
    except PeerLost as error:
        time.sleep(0.1)  # a connection closes a moment before its process can be reaped
        return _find_dead_rank(server, children) or error
    except XferbenchError as error:
        return error
    return None


def _find_dead_rank(group_server: GroupServer, children: list[Child]) -> PeerLost | None:
    for number, child in enumerate(children):
        if (status := child.poll()) is not None:
            return PeerLost(f"rank {number} {describe_exit(status)} while {group_server.doing(number)}")
    return None


def _report_handler(recorder: Recorder, repeats: int) -> Callable[[int, messages.Report], None]:
    result, hosts, planned = recorder.result, dict[int, Host](), list[Point]()
    decode = msgspec.msgpack.Decoder(list.__class_getitem__(KINDS[result.kind].point)).decode

    def record(rank_number: int, report: messages.Report) -> None:
        if isinstance(report, messages.Described):
            hosts[rank_number] = report.host
            result.hosts = [host for _, host in sorted(hosts.items())]
        elif isinstance(report, messages.Planning):
            planned.extend(decode(report.points))
        elif isinstance(report, messages.Planned):
            recorder.warn_of_build("core", result.build)
            for warning in report.warnings:
                recorder.warn(warning)
            recorder.plan(planned, repeats)
            recorder.write()
            if any(point.status != "skipped" for point in planned):
                recorder.show()
        elif isinstance(report, messages.Advanced):
            recorder.advance()
        else:
            for index, point in enumerate(decode(report.points), report.first_index):
                recorder.record(point, index, report.is_final)

    return record
