"""`xferbench kv`."""

import functools
from collections.abc import Callable
from typing import Any

import click

from xferbench import files
from xferbench.cli.main import PollingCommand
from xferbench.cli.options import settings_options
from xferbench.cli.output import Output, output_options
from xferbench.cli.study import check_spared, measure, target_options
from xferbench.errors import UsageError
from xferbench.kinds.kv.options import NOT_FOR_KV, KvOptions
from xferbench.kinds.kv.plan import Plan
from xferbench.kinds.kv.plan_output import format_plans
from xferbench.kinds.kv.planner import input_paths, make_plans, read_model
from xferbench.present.text import printable


def _planned(command: Callable[..., int]) -> Callable[..., int]:
    """Hands the command its `plans`. With --plan it prints them instead, before a results folder is made."""

    @click.option("--plan", "only_plan", is_flag=True, help="Only compute the block size and the batch.")
    @functools.wraps(command)
    def plan_first(options: KvOptions, only_plan: bool, **others: Any) -> int:
        check_spared(others["output_path"], input_paths(options))
        model = read_model(options)
        plans = make_plans(model, options)
        for warning in model.warnings:
            click.echo(printable(f"warning: {warning}"), err=True)
        if not only_plan:
            return command(options=options, plans=plans, **others)
        if others["plot_path"] is not None:
            raise UsageError("--plan measures nothing, so there is nothing for --plot to draw")
        if (path := others["output_path"]) is not None:
            files.check_writable(path)
            files.write_atomically(path, format_plans(plans, "json").encode())
        click.echo(format_plans(plans, others["data_format"]).encode(), nl=False)
        return 0

    return plan_first


@click.command(cls=PollingCommand)
@settings_options(KvOptions, "options", omit=NOT_FOR_KV)
@_planned
@target_options
@output_options
def kv(options: KvOptions, plans: list[Plan], target: str | None, token_file: str | None, output: Output) -> int:
    """Time a model's KV cache on its way from prefill to decode.

    One rank's pages move, scattered on both sides, beside the same bytes in one piece. Lists sweep.
    """
    from xferbench.kinds.kv.study import KvStudy

    return measure(KvStudy(options, plans), target, token_file, output)
