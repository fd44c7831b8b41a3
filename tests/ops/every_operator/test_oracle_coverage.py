"""No operator can be registered without an oracle in tests/spec."""

import ast
from pathlib import Path

import spec
from spec.cases import ORACLES

from fakelowp.ops.core.catalog import OPERATORS, find_operator


def test_some_case_reaches_each_definition_of_each_operator():
    registered = {(*key, entry.since) for key, entries in OPERATORS.items() for entry in entries}
    reached = {
        (oracle.domain, name, find_operator(oracle.domain, name, case.opset).since)
        for name, oracles in ORACLES.items()
        for oracle in oracles
        for case in oracle.cases
    }
    assert reached == registered


def test_the_oracles_use_only_sessions_profiles_and_matrix_units():
    """An oracle that borrowed the product's code would share its faults."""
    imported, used = set(), set()
    for path in Path(spec.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Import() | ast.ImportFrom() if "fakelowp" in ast.unparse(node):
                    imported.add(ast.unparse(node))
                case ast.Attribute(value=ast.Name(id="fl")):
                    used.add(node.attr)
    assert imported == {"import fakelowp as fl"}
    assert used <= {"Chain", "Profile", "Session", "get_profile", "matrix_unit", "mma", "orders"}
