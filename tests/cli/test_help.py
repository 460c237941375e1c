"""--help, and completion in the shell."""

import re
import shlex

import click
import pytest
from click.shell_completion import ShellComplete

from tests.fixtures.harness import COMMAND
from xferbench import interrupts
from xferbench.cli.main import commands
from xferbench.nixlbench import arguments
from xferbench.nixlbench.plan import Plan
from xferbench.results.kinds import BUILT_IN

NAMES = commands.list_commands(click.Context(commands))


@pytest.fixture(autouse=True)
def _keep_pytests_signal_handlers(monkeypatch):
    monkeypatch.setattr(interrupts, "release", lambda: None)


@pytest.fixture
def help_of(capfd):
    def read(*name):
        commands.main([*name, "--help"], "xferbench", standalone_mode=False)
        return capfd.readouterr().out

    return read


def parse(name, words):
    """As far as the checks of the values and of their combination, without running anything."""
    if name == "nixlbench":
        return Plan(arguments.parse(words, pytest.fail))
    root = commands.make_context("xferbench", [name])
    command = commands.get_command(root, name)
    values = command.make_context(name, words, root).params
    if "options" in values:
        command.settings_class(**values["options"])


def examples_in(text):
    return [shlex.split(line)[1:] for line in re.findall(r"^ +(xferbench .*)", text.partition("Examples:")[2], re.M)]


@pytest.mark.parametrize("name", NAMES)
def test_a_command_has_two_or_three_examples_that_parse(name, help_of):
    examples = examples_in(help_of(name))
    assert [example[0] for example in examples] in ([name] * 2, [name] * 3)
    for example in examples:
        parse(name, example[1:])


def test_the_first_help_names_real_commands(help_of):
    assert {example[0] for example in examples_in(help_of())} == {"doctor", "check", "run", "kv"} <= set(NAMES)


@pytest.mark.parametrize("name", ["run", "initiator", *(name for name in BUILT_IN if name != "sweep")])
def test_every_option_stands_once_in_a_small_group_and_the_common_ones_first(name, help_of):
    sections = re.split(r"^(\w.*):\n", help_of(name), flags=re.M)[1:]
    groups = {
        title: re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.M)
        for title, text in zip(sections[::2], sections[1::2], strict=True)
    }
    assert next(iter(groups)) == "Common options" and "--output" in groups["Common options"]
    assert max(map(len, groups.values())) <= 12
    command = commands.get_command(click.Context(commands), name)
    listed = [flag for flags in groups.values() for flag in flags]
    assert len(listed) == len(set(listed))
    assert all({*each.opts} & {*listed} for each in command.params if not getattr(each, "hidden", True))
    common = ["--" + each.replace("_", "-") for each in command.settings_class.common_options]
    assert groups["Common options"][: len(common)] == common


@pytest.mark.parametrize(
    ("before", "begun", "offered"),
    [
        ("", "cl", ["cluster"]),
        ("kv", "--page", ["--page-size"]),
        ("cluster --format", "ex", ["exclude"]),
        ("kv --model", "", ["file"]),
        ("run --config missing.toml --plot", "", ["file"]),
        ("--version kv", "--page", ["--page-size"]),
        ("nonsense", "--page", []),
    ],
)
def test_completion_offers(before, begun, offered, capfd):
    items = ShellComplete(commands, {}, "xferbench", "_XFERBENCH_COMPLETE").get_completions(before.split(), begun)
    assert [item.value or item.type for item in items] == offered
    assert capfd.readouterr().out == ""


def test_bash_completes_with_the_line_from_the_help(cli, help_of):
    program = cli.folder / "xferbench"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, COMMAND))} "$@"\n')
    program.chmod(0o755)
    script = f"""PATH=$PWD:$PATH; {re.search("eval .*", help_of())[0]}
        COMP_WORDS=(xferbench kv --page); COMP_CWORD=2; _xferbench_completion xferbench; echo "${{COMPREPLY[@]}}" """
    outcome = cli(program=("bash", "-c", script))
    assert outcome.stdout == "--page-size\n", outcome.stderr
