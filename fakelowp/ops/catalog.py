"""Finding operators. Importing this module registers every family."""

from fakelowp.ops import standard  # noqa: F401
from fakelowp.ops.registry import REGISTERED, Operator

OPERATORS = REGISTERED


def find_operator(domain: str, name: str, opset: int | None = None) -> Operator | None:
    """The newest definition that `opset` has."""
    versions = OPERATORS.get((domain, name), [])
    usable = [entry for entry in versions if opset is None or entry.since <= opset]
    return max(usable, key=lambda entry: entry.since, default=None)
