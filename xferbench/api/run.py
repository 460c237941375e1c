import contextlib
import os
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from xferbench import files, interrupts
from xferbench.control.secret import find_token
from xferbench.errors import RunError, UsageError
from xferbench.results.kinds import KINDS, Invocation, Kind
from xferbench.results.model import Result, SweepPoint
from xferbench.results.observer import Observer
from xferbench.settings import Settings
from xferbench.sweep.options import Sweep

if TYPE_CHECKING:
    from xferbench.kinds.cluster.options import ClusterOptions
    from xferbench.kinds.kv.options import KvOptions
    from xferbench.kinds.matrix.options import MatrixOptions


class _RunKeywords(TypedDict, total=False):
    target: str | None
    token: str | None
    output: str | os.PathLike[str] | None
    label: str | None
    observer: Observer | None


@overload
def run(sweep: "ClusterOptions", **keywords: Unpack[_RunKeywords]) -> Result[Any] | None: ...  # type: ignore[overload-overlap, unused-ignore]
@overload
def run(sweep: Sweep | None = None, **keywords: Unpack[_RunKeywords]) -> Result[SweepPoint]: ...
@overload
def run(sweep: "KvOptions | MatrixOptions", **keywords: Unpack[_RunKeywords]) -> Result[Any]: ...
@overload
def run(sweep: Settings, **keywords: Unpack[_RunKeywords]) -> Result[Any] | None: ...
def run(
    sweep: Settings | None = None,
    *,
    target: str | None = None,
    token: str | None = None,
    output: str | os.PathLike[str] | None = None,
    label: str | None = None,
    observer: Observer | None = None,
) -> Result[Any] | None:
    """Run the kind whose options `sweep` holds: against the target at "HOST:PORT", or one started for the purpose.

    Raises UsageError for a run that cannot be right. A run that fails comes back with `status == "failed"` and
    `error`. Ctrl-C raises KeyboardInterrupt, after `output` is written. Under a launcher, rank 0 gets the result and
    the other ranks get None.
    """
    options = Sweep() if sweep is None else sweep
    name, kind = _kind_of(options)
    if target is not None and not kind.takes_target:
        raise UsageError(f"{name} starts its own processes, so it takes no target")
    if (path := None if output is None else Path(output)) is not None:
        files.check_writable(path, options.input_paths(), "the result would overwrite the input")
    label = None if label is None else str(label)  # a result file whose label is a number would not load
    invocation = Invocation(
        target=target, token=token or find_token(), output=path, label=label, observer=observer or Observer()
    )
    with interrupts.held():
        outcome: Result[Any] | int = resolve_name(kind.run)(options, invocation)
    if outcome == interrupts.EXIT_STATUS or (isinstance(outcome, Result) and outcome.status == "interrupted"):
        raise KeyboardInterrupt
    if isinstance(outcome, Result):
        if outcome.error is not None:  # a good run has an error too if `output` could not be written
            outcome.status = "failed"
        return outcome
    if outcome:
        raise RunError(f"the {name} run failed; rank 0 has the result, with the cause")
    return None


def _kind_of(options: Settings) -> tuple[str, Kind]:
    """Returns the kind that takes these options. The most derived class wins, as one kind's may extend another's."""
    for base in type(options).__mro__:
        for name in KINDS:  # one at a time, so that a sweep loads no other kind
            with contextlib.suppress(UsageError):  # a plug-in that fails to load is skipped
                if KINDS[name].options is base:
                    return name, KINDS[name]
    known = ", ".join(kind.options.__name__ for kind in KINDS.loadable().values())
    raise UsageError(f"expected an instance of one of {known}, not a {type(options).__name__}")
