"""The instructions of NVIDIA's special-function unit, on terms."""

from fakelowp.arithmetic.devices.mufu.files import current_table
from fakelowp.arithmetic.devices.mufu.table import MufuOp
from fakelowp.ops.core.formulas import Term


def mufu(op: MufuOp, x: Term) -> Term:
    """The bare machine instruction: subnormals are zeros, and "sin" and "cos" take turns.

    Raises `MufuTableError` if the unit's table is not at hand.
    """
    return Term(x.ctx, "mufu", current_table().function(op), x.shape, [x])
