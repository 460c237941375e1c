import json

import pytest

from tests.fixtures.harness import COMMAND, SMALL

POINT = 'block_size = "4K"\nop_type = "write"\ntarget_seg_type = "dram"\n'


def test_a_config_file_also_says_where_and_how_to_write(cli):
    (cli.folder / "run.toml").write_text(f'{POINT}Output = "a.json"\nlabel = 7\nplot = "a.svg"\nformat = "JSON"\n')
    outcome = cli("--config run.toml", *SMALL, program=(*COMMAND, "run"))
    assert json.loads(outcome.stdout)["label"] == json.loads((cli.folder / "a.json").read_text())["label"] == "7"
    assert (cli.folder / "a.svg").exists()


def test_the_command_line_wins(cli):
    (cli.folder / "run.toml").write_text(f'{POINT}output = "a.json"\nlabel = "file"\n')
    assert cli("run --label line --config run.toml", *SMALL).result["label"] == "line"
    assert not (cli.folder / "a.json").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [('format = "xml"', "'xml' is not one of"), ("label = {a = 1}", "label"), ('lable = "x"', "did you mean 'label'")],
)
def test_a_bad_value_is_named(cli, line, message):
    (cli.folder / "run.toml").write_text(line)
    outcome = cli("run --config run.toml")
    assert outcome.status == 2 and message in outcome.error
