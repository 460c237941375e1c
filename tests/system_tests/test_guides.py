"""The guides' commands work as they are printed. CONTRIBUTING.md gives the convention."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import click
import pytest

from tests.fixtures.harness import ROOT
from xferbench.cli.main import commands
from xferbench.errors import UsageError

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
PROGRAMS = Path(sys.executable).parent


@dataclass
class Step:
    command: str
    shown: str

    @property
    def needs_hardware(self):
        return self.command.endswith(("# needs a GPU", "# needs a cluster"))

    @property
    def headings(self):
        """Of the tables shown: lines with several columns and no figure."""
        rows = [re.split(" {2,}", line.strip()) for line in self.shown.splitlines()]
        return [row for row in rows if len(row) > 3 and not re.search(r"(?<![p\d])\d", " ".join(row))]


def steps_of(guide):
    blocks = re.findall(r"```console\n(.*?)```", guide.read_text(), re.DOTALL)
    entries = [entry for block in blocks for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)]
    return [Step(*entry.split("\n", 1)) for entry in entries if entry]


def parse(command):
    words = shlex.split(command.replace("examples/cluster.sbatch", "xferbench cluster"), comments=True)
    name, *arguments = words[words.index("xferbench") + 1 :]
    context = click.Context(commands, **commands.context_settings)
    chosen = commands.get_command(context, name)
    given = chosen.make_context(name, arguments, parent=context).params
    if "options" in given:  # these check the values, where click checks the names
        chosen.settings_class(**given["options"])


@pytest.fixture(params=GUIDES, ids=lambda guide: guide.stem)
def guide(request, tmp_path):
    """A page, with the files that it gives or takes for granted in `tmp_path`."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for environment in ("old", "new"):
        (tmp_path / environment).symlink_to(PROGRAMS.parent)
    for name, text in re.findall(r"```toml\n# (\S+)\n(.*?)```", request.param.read_text(), re.DOTALL):
        (tmp_path / name).write_text(text)
    return request.param


@pytest.mark.timeout(300)
def test_the_commands_run_or_at_least_parse(guide, cli):
    steps, assignments = steps_of(guide), []
    assert steps
    for step in steps:
        if step.needs_hardware:
            parse(step.command)
        elif re.fullmatch(r'\w+="[^"]*"', step.command):
            assignments.append(step.command)
        else:
            shell = ["bash", "-ec", "\n".join([*assignments, step.command])]
            outcome = cli.start(program=shell, env={"PATH": f"{PROGRAMS}:{os.environ['PATH']}"}).finish(280)
            printed = outcome.stdout + outcome.stderr
            if step.shown.startswith("error:"):
                assert (outcome.status, outcome.error) == (1, step.shown.strip())
            elif step.command.startswith("xferbench compare"):  # which way it goes depends on the machine's speed
                assert (outcome.status, outcome.stdout.split()[-1]) in [(0, "PASSED"), (1, "FAILED")], printed
                assert not re.search("unmeasured|missing", printed, re.IGNORECASE), printed
            else:
                assert outcome.status == 0, f"{step.command}\n{printed}"
            if "--plan" in step.command:
                assert outcome.stdout == step.shown
            # A run without a GPU has no share of a limit to show.
            columns = {column for heading in step.headings for column in heading} - {"of limit"}
            assert [column for column in columns if column not in printed] == [], printed


@pytest.mark.parametrize(
    "command", ["xferbench cluster --host-list a", "xferbench kv --page-size many", "xferbench kw"]
)
def test_a_wrong_command_does_not_parse(command):
    with pytest.raises((click.UsageError, UsageError)):
        parse(command)
