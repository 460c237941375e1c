"""`xferbench target`."""

import click

from xferbench import backends, interrupts, settings
from xferbench.backends.options import NetworkOptions
from xferbench.cli.main import INTERRUPTED, PollingCommand
from xferbench.cli.options import settings_options, token_file_option
from xferbench.control.secret import TOKEN_VARIABLE, find_token
from xferbench.errors import UsageError, unknown_choice
from xferbench.sweep.bounds import MAX_TIMEOUT_S, MIN_TIMEOUT_S
from xferbench.system import address


def _log(message: str) -> None:
    # An initiator chooses some of these words.
    click.echo("".join(each if each.isprintable() else "?" for each in message), err=True)


@click.command(cls=PollingCommand)
@click.option(
    "--listen", default=address.DEFAULT_ADDRESS, metavar="HOST:PORT", show_default=True, help="Port 0 takes a free one."
)
@click.option("--once", is_flag=True, help="Serve one run, and exit 0 if it went well.")
@token_file_option
@click.option("--no-auth", is_flag=True, help="Without a secret, serve anyone who can reach the address.")
@click.option(
    "--max-memory", type=settings.size, metavar="SIZE", help="Most that a run may allocate. Default: what is free."
)
@click.option(
    "--timeout",
    type=settings.seconds(MIN_TIMEOUT_S, MAX_TIMEOUT_S),
    metavar="SECONDS",
    help="Longest silence from an initiator. Default: that initiator's --timeout.",
)
@click.option(
    "--allow-backend", type=settings.many(settings.word), metavar="NAME,...", help="Serve these alone. Default: all."
)
@settings_options(NetworkOptions)
def target(
    listen: str,
    once: bool,
    token_file: str | None,
    no_auth: bool,
    max_memory: int | None,
    timeout: float | None,
    allow_backend: tuple[str, ...] | None,
    options: NetworkOptions,
) -> int:
    """Serve initiators, one after another."""
    from xferbench.measure.target import Target, TargetSettings

    wanted, token = address.parse_address(listen), find_token(token_file)
    if token is None and not no_auth and not all(address.is_loopback(each.host) for _, each in address.resolve(wanted)):
        raise UsageError(
            f"a target on {wanted} can be reached by others, so it needs a shared secret: set {TOKEN_VARIABLE} or "
            "give --token-file on both sides, or allow anyone with --no-auth"
        )
    allowed_backends = allow_backend or ()
    if unknown := [name for name in allowed_backends if name not in backends.names()]:
        raise unknown_choice("backend", unknown[0], backends.names())
    listener = address.listen(wanted)
    bound = address.Address(*listener.getsockname()[:2])
    server = Target(listener, TargetSettings(token, once, timeout, max_memory, allowed_backends, options), _log)
    _log(f"listening on {bound}, {'with' if token else 'without'} a secret")
    server.serve()
    return INTERRUPTED if interrupts.take() else int(server.failure is not None)
