import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from xferbench import files, settings
from xferbench.errors import UsageError
from xferbench.judge.compare import gate
from xferbench.judge.compare.floors import read_floors
from xferbench.judge.compare.pools import RunSet
from xferbench.present.compare.formats import FORMATS, SUFFIXES, Comparison
from xferbench.results.collect import Sources, collect

field_names = settings.many(settings.word)
failing_verdicts = settings.many(settings.choice("verdict", "missing", "unclear"))


def percentage(value: str | float) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(str(value).strip().removesuffix("%"))) < 100:
            return percent
    raise UsageError(f"expected a percentage from 0 to below 100, not {value!r}")


def compare(
    base: Sources | None,
    new: Sources,
    *,
    threshold_percent: float = 5.0,
    floors: str | os.PathLike[str] | None = None,
    ignore: Sequence[str] = (),
    fail_on: Sequence[str] = (),
    allow_missing: bool = False,
    output: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
) -> Comparison:
    """Call each point of `new` faster, slower, same or unclear. With a file of `floors`, `base` may be None.

    A regression raises nothing: see the comparison's `outcome`, which is "pass", "fail" or "inconclusive", and its
    `failures`. Each `output` ends in .md, .json, .txt or .xml.
    """
    if base is None and floors is None:
        raise UsageError("give base and new, or new and floors")
    threshold_percent = percentage(threshold_percent)
    ignore, fail_on = field_names(ignore) if ignore else (), failing_verdicts(fail_on) if fail_on else ()
    floor_list = [] if floors is None else read_floors(Path(floors))
    base_runs = [] if base is None else collect(base, name="base")
    new_runs = collect(new, name="new")
    inputs = [path for path, _ in base_runs + new_runs] + ([] if floors is None else [Path(floors)])
    paths = [Path(output)] if isinstance(output, str | os.PathLike) else [Path(name) for name in output]
    for path in paths:
        if path.suffix.lower() not in SUFFIXES:
            raise UsageError(f"cannot tell the format from {path}; end it in one of {', '.join(SUFFIXES)}")
        files.check_writable(path, inputs, "the comparison would overwrite its input")
    base_set = RunSet(base_runs, without=new_runs) if base_runs else None
    comparison = gate.compare(base_set, RunSet(new_runs), floor_list, threshold_percent, ignore, fail_on, allow_missing)
    for path in paths:
        files.write_atomically(path, FORMATS[SUFFIXES[path.suffix.lower()]](comparison).encode())
    return Comparison(**vars(comparison))
