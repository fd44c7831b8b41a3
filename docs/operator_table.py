"""Rewrites the table at the end of operators.md from the registry: python docs/operator_table.py"""

from pathlib import Path

from fakelowp.ops.core.catalog import OPERATORS
from fakelowp.ops.core.registry import Operator

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- table -->\n"


def kind(operator: Operator) -> str:
    if operator.operands:
        return "Through the dot-product unit"
    return "Move or select data" if operator.moves else "Compute"


def page() -> str:
    groups: dict[str, list[str]] = {}
    for (domain, name), (operator, *_) in sorted(OPERATORS.items()):
        groups.setdefault(f"In the domain `{domain}`" if domain else kind(operator), []).append(
            name
        )
    rows = [f"| {group} | {', '.join(names)} |\n" for group, names in groups.items()]
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return "".join([introduction, MARKER, "| Kind | Operators |\n|---|---|\n", *rows])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
