"""The manual's links lead somewhere, and its example backend works."""

import re

from tests.fixtures.harness import ROOT, SMALL
from tests.fixtures.packages import examples, install


def test_every_link_leads_to_a_file():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())]
    assert len(links) > 20
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_example_backend_verifies(cli):
    env = install(cli.folder, "backends", examples("writing-a-backend.md")[0], memmove="Memmove")
    options = "run --backend memmove --block-size 4097 --traffic stream,ping-pong"
    points = cli(options, *SMALL, env=env).verified_points()
    assert {point["path"] for point in points} == {"memmove"}
