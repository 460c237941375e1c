"""Rules of the source that no linter holds."""

import ast
import re
from collections import defaultdict

from tests.fixtures.harness import ROOT


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in {path.resolve() for folder in ("xferbench", "backends") for path in (ROOT / folder).rglob("*.py")}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path.name)
    assert len(homes) > 100
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_no_test_module_is_imported():
    importing = re.compile(r"^\s*(from|import) tests[\w.]*(\.| import )test_", re.MULTILINE)
    assert [path.name for path in (ROOT / "tests").rglob("*.py") if importing.search(path.read_text())] == []
