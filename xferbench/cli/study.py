"""What the commands that run a sweep, or a workload as one, share."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xferbench import files
from xferbench.cli.options import target_option, token_file_option
from xferbench.cli.output import Output
from xferbench.control.secret import find_token
from xferbench.errors import UsageError

if TYPE_CHECKING:
    from xferbench.sweep.study import Study


def target_options(command: Callable[..., Any]) -> Callable[..., Any]:
    help_text = "Where an `xferbench target` listens. Default: start one on this machine."
    return target_option(help_text)(token_file_option(command))


def check_spared(output: Path | None, inputs: Iterable[str | None]) -> None:
    for name in filter(None, inputs):
        if output is not None and files.is_same(output, Path(name)):
            raise UsageError(f"-o would overwrite the input {name}; give it another name")


def measure(study: "Study", target: str | None, token_file: str | None, output: Output) -> int:
    from xferbench.measure.initiator import run_study
    from xferbench.measure.local_target import LocalTarget

    token = None if target is None else find_token(token_file)
    # Forked after those imports, which are most of the time to start.
    is_local = target is None and study.sweep.needs_target
    with contextlib.closing(LocalTarget(study.sweep, may_fork=True)) if is_local else contextlib.nullcontext() as local:
        result = run_study(
            study,
            target=target,
            token=token,
            output=output.path,
            label=output.label,
            observer=output,
            local_target=local,
        )
    return output.conclude(result)
