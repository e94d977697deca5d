"""Helpers that several test modules use belong in tests/support."""

import re
from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parents[1]
IMPORT_STATEMENT = re.compile(r"^ *(?:lazy )?(?:import .*|from \S+ import (?:\([^)]*\)|.*))", re.M)


def test_no_module_imports_a_test_module():
    violations = [
        f"{path.relative_to(TESTS_DIRECTORY)}: {statement}"
        for path in TESTS_DIRECTORY.rglob("*.py")
        for statement in IMPORT_STATEMENT.findall(path.read_text())
        if re.search(r"\btest_\w", statement)
    ]
    assert violations == []
