import click

from xferbench import backends, interrupts
from xferbench.cli.help import epilog
from xferbench.cli.options import SettingsCommand, token_file_option
from xferbench.control.secret import find_token, require_secret
from xferbench.errors import unknown_choice
from xferbench.present.console import Console
from xferbench.sweep.options import TargetOptions
from xferbench.system import address

_EXAMPLES = {
    "Serve other hosts that know the secret": "--listen 0.0.0.0:5555 --token-file secret.txt",
    "Serve one run from this machine": "--once",
}


@click.command(cls=SettingsCommand, settings_class=TargetOptions, epilog=epilog("target", _EXAMPLES))
@click.option(
    "--listen", default=address.DEFAULT_ADDRESS, metavar="HOST:PORT", show_default=True, help="Port 0 takes a free one."
)
@token_file_option
@click.option("--no-auth", is_flag=True, help="Without a secret, serve anyone who can reach the address.")
def target(listen: str, token_file: str | None, no_auth: bool, options: TargetOptions) -> int:
    """Serve initiators, one after another."""
    from xferbench.measure.target import Target

    wanted, token = address.parse_address(listen), find_token(token_file)
    require_secret(wanted, token, no_auth)
    if unknown := [name for name in options.allow_backend if name not in (backends.ALL, *backends.names())]:
        raise unknown_choice("backend", unknown[0], backends.names())
    listener = address.listen(wanted)
    bound = address.Address(*listener.getsockname()[:2])
    log = Console().note
    server = Target(listener, token, options, log)
    log(f"listening on {bound}, {'with' if token else 'without'} a secret")
    server.serve()
    return interrupts.EXIT_STATUS if interrupts.take() else int(server.failure is not None)
