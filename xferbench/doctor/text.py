"""Lays a checkup out as a list of blocks, and prints them for the terminal."""

from collections.abc import Iterator, Sequence

from xferbench.doctor.checkup import Checkup, Probe, hardware_interfaces
from xferbench.judge.assess import judge_hosts
from xferbench.present.blocks import Block, Facts, Heading, Lines, TableBlock, VerdictBlock
from xferbench.present.hardware import describe_machines
from xferbench.present.terminal import render_text
from xferbench.present.text import TextTable
from xferbench.present.verdict import VerdictText
from xferbench.results.rails import other_nics
from xferbench.system.facts import Port

_CELLS = {"ok": "ok", "unverified": "runs", "unavailable": "no", "failed": "FAILED"}
_PATH_TITLES = ("backend", "init/target", "path")
_LEGEND = "ok: wrote and read, verified. runs: moves no data, so nothing is verified. no: cannot run here."


def format_checkup(checkup: Checkup) -> str:
    return render_text(_blocks(checkup))


def _blocks(checkup: Checkup) -> Iterator[Block]:
    for number, (roles, facts) in enumerate(describe_machines(checkup.hosts).items()):
        if number == 0:
            facts["network"] = list(map(_interface, hardware_interfaces(checkup.hosts[0]))) or ["no hardware found"]
            if rails := [nic if gpu is None else f"{nic} (GPU {gpu})" for nic, gpu in checkup.rails.items()]:
                facts["rails"] = [", ".join(rails[start : start + 4]) for start in range(0, len(rails), 4)]
            if methods := {port.gpudirect.method or "none" for port in checkup.hosts[0].ports if port.gpudirect}:
                facts["GPUDirect"] = [", ".join(sorted(methods))]
            if others := other_nics(checkup.hosts[0]):
                facts["not rails"] = [", ".join(others)]
        yield from (Heading(roles), Facts(facts))
    numbers: dict[tuple[str | None, str | None], int] = {}
    for probe in checkup.probes:
        if probe.cause:
            numbers.setdefault((probe.cause, probe.remedy), len(numbers) + 1)
    if checkup.probes:
        yield TableBlock(_matrix(checkup.probes, numbers), [_LEGEND])
    footnotes = []
    for (cause, remedy), number in numbers.items():
        footnotes += [f"[{number}] {cause}", f"    remedy: {remedy}"]
    yield Lines(footnotes)
    if paths := list(_paths(checkup.probes)):
        yield TableBlock(TextTable(_PATH_TITLES, paths, left=_PATH_TITLES))
    coverage = "This judges the description alone; no speed was measured."
    yield VerdictBlock(VerdictText(judge_hosts(checkup.hosts), coverage=coverage), ())


def _interface(port: Port) -> str:
    rate = f"{port.gbit_s:g} Gbit/s" if port.gbit_s else "rate not known" if port.is_up else ""
    return ", ".join(filter(None, [port.name, port.state, rate]))


def _pair(probe: Probe) -> str:
    return f"{probe.initiator_seg}/{probe.target_seg}"


def _matrix(probes: Sequence[Probe], numbers: dict[tuple[str | None, str | None], int]) -> TextTable:
    cells: dict[str, dict[str, str]] = {}
    for probe in probes:
        mark = f" [{numbers[probe.cause, probe.remedy]}]" if probe.cause else ""
        cells.setdefault(probe.backend, {})[_pair(probe)] = _CELLS[probe.status] + mark
    memory_first = sorted(probes, key=lambda probe: (probe.target_seg not in ("dram", "vram"), _pair(probe)))
    pairs = list(dict.fromkeys(map(_pair, memory_first)))
    rows = [[backend, *(row.get(pair, "") for pair in pairs)] for backend, row in cells.items()]
    return TextTable(["backend", *pairs], rows, left={"backend", *pairs})


def _paths(probes: Sequence[Probe]) -> Iterator[list[str]]:
    for probe in probes:
        is_same = len(probe.paths) > 1 and len(set(probe.paths.values())) == 1
        texts = dict.fromkeys(path if is_same else f"{op}: {path}" for op, path in probe.paths.items())
        for index, text in enumerate([*texts, *(f"warning: {warning}" for warning in probe.warnings)]):
            yield ["", "", text] if index else [probe.backend, _pair(probe), text]
