from pathlib import Path

import click

from xferbench import backends, settings
from xferbench.backends.options import BackendOptions
from xferbench.cli.help import epilog
from xferbench.cli.options import PATH, SettingsCommand, check_outputs, format_option, target_option, token_file_option
from xferbench.cli.output import print_text
from xferbench.control.secret import find_token
from xferbench.errors import UsageError
from xferbench.results import store
from xferbench.sweep.bounds import MAX_TIMEOUT_S, MIN_TIMEOUT_S
from xferbench.system.address import parse_address

_EXAMPLES = {
    "See what can run on this machine": "",
    "Try two backends on the way to another host": "--backend tcp,nixl --target node2:5555",
}


@click.command(cls=SettingsCommand, settings_class=BackendOptions, omit=("filenames", "overwrite_files", "num_files"),
               epilog=epilog("doctor", _EXAMPLES))  # fmt: skip
@click.option(
    "--backend", type=str, metavar="NAME,...", help="Probe only these. Default: all that are installed but mooncake."
)
@target_option("Probe the way to a running target instead of this machine alone.")
@token_file_option
@click.option("--timeout", type=settings.seconds(MIN_TIMEOUT_S, MAX_TIMEOUT_S), default="10",
              metavar="SECONDS", show_default=True,
              help="Longest stall of a probe. Each backend gets six times that in all.")  # fmt: skip
@click.option("--gpu-checks", type=PATH, metavar="FILE",
              help="Instead, run short checks of all that uses a GPU, and write them to this file.")  # fmt: skip
@click.option("--record", type=PATH, metavar="FOLDER",
              help="Instead, write this machine's description here, without names, serials or addresses.")  # fmt: skip
@click.option("--machine", type=PATH, metavar="FOLDER", help="Instead, judge a machine that --record described.")
@format_option(["table", "json"])
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
def doctor(
    backend: str | None,
    target: str | None,
    token_file: str | None,
    timeout: float,
    gpu_checks: Path | None,
    record: Path | None,
    machine: Path | None,
    data_format: str,
    as_json: bool,
    options: BackendOptions,
) -> int:
    """Try every backend on every memory pair, and say why the rest cannot run."""
    from xferbench.doctor.checkup import Doctor, checkup_of
    from xferbench.doctor.recording import read_recording, write_recording
    from xferbench.doctor.text import format_checkup
    from xferbench.results.host import describe_host

    modes = {"--gpu-checks": gpu_checks, "--record": record, "--machine": machine}
    chosen, as_json = [flag for flag, path in modes.items() if path], as_json or data_format == "json"
    if chosen and (chosen[1:] or backend or target or options.changed() or (as_json and not machine)):
        raise UsageError(f"{chosen[0]} takes no other option" + (" but --format" if chosen == ["--machine"] else ""))
    if gpu_checks is not None:
        from xferbench.doctor.gpu_checks import run_checks

        check_outputs(options, token_file, {"--gpu-checks": gpu_checks})
        return 0 if run_checks(gpu_checks, print_text) else 1
    if record is not None:
        write_recording(describe_host("initiator"), record)
        print_text(f"Recorded this machine in {record}. `xferbench doctor --machine` judges that folder anywhere.")
        return 0
    if machine is not None:
        checkup = checkup_of([read_recording(machine)], [])
    else:
        named = None if backend is None else settings.many(settings.choice("backend", *backends.names()))(backend)
        if (folder := options.changed().get("filepath")) and not Path(folder).is_dir():
            raise UsageError(f"--filepath {folder} is not a folder")
        if target is not None:
            parse_address(target)
        checkup = Doctor(options, timeout, target, find_token(token_file) if target else None).examine(named)
    if as_json:
        print_text(store.encode(checkup).decode(), "utf-8")
    else:
        print_text(format_checkup(checkup))
    return 0 if checkup.is_healthy else 1
