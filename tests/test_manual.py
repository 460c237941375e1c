"""The manual's links lead somewhere, and its example backend works."""

import re

from tests.fixtures.harness import ROOT, SMALL


def test_every_link_leads_to_a_file():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())]
    assert len(links) > 20
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_example_backend_verifies(cli):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/writing-a-backend.md").read_text(), re.DOTALL)[1]
    (cli.folder / "example.py").write_text(source)
    (metadata := cli.folder / "example-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: example\n")
    (metadata / "entry_points.txt").write_text("[xferbench.backends]\nmemmove = example:Memmove\n")
    options = "run --backend memmove --block-size 4097 --traffic stream,ping-pong"
    points = cli(options, *SMALL, env={"PYTHONPATH": str(cli.folder)}).verified_points()
    assert {point["path"] for point in points} == {"memmove"}
