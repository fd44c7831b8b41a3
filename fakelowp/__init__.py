"""An accelerator's low-precision arithmetic, bit for bit, on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from fakelowp import orders
from fakelowp.arithmetic.attention import Attention
from fakelowp.arithmetic.catalog import get_profile
from fakelowp.arithmetic.devices.matrix_units import matrix_unit
from fakelowp.arithmetic.formats import Format, get_format
from fakelowp.arithmetic.functions import Steps, Table
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.quantization.recipes import Recipe, get_recipe
from fakelowp.arithmetic.quantization.scalings import Scaling
from fakelowp.arithmetic.units import (
    AlignedSum,
    Chain,
    ExactSum,
    FusedPairSum,
    IntegerSum,
    LaneSum,
    OddPairSum,
    PairwiseSum,
    PhasedSum,
    WidenedSum,
)
from fakelowp.errors import (
    CastProfileWarning,
    DequantizedRecipeWarning,
    HostFallbackWarning,
    UndescribedKernelWarning,
    UnmatchedRuleWarning,
)
from fakelowp.kernels import get_num_threads, set_num_threads
from fakelowp.ops import from_bits, matmul, mma, round, to_bits
from fakelowp.ops.core.training import TrainingState

if TYPE_CHECKING:
    from fakelowp.debug.calibration import calibrate
    from fakelowp.debug.diff.diffing import diff
    from fakelowp.debug.diff.findings import Diff, Finding
    from fakelowp.debug.diff.roll_up import ModuleFinding
    from fakelowp.debug.explain import Explanation, explain
    from fakelowp.debug.probe.counterexamples import Counterexample
    from fakelowp.debug.probe.device.identification import probe_device
    from fakelowp.debug.probe.device.result import DeviceIdentification
    from fakelowp.debug.probe.identification import Identification, probe
    from fakelowp.debug.sweep import Sweep, sweep
    from fakelowp.debug.tune.tuning import Tuning, tune
    from fakelowp.debug.verification import verify
    from fakelowp.graph.backends import Backend, get_backend
    from fakelowp.graph.coverage import Coverage
    from fakelowp.graph.offload import offload
    from fakelowp.graph.passes.sources import Source
    from fakelowp.graph.session import Session
    from fakelowp.testing.compare.comparison import Comparison, compare
    from fakelowp.testing.lone_kernels.backend import verify_function
    from fakelowp.testing.mismatch.explaining import explain_mismatch
    from fakelowp.testing.mismatch.search import MismatchExplanation
    from fakelowp.testing.verify.verdicts import Verification

__version__ = "0.2.0"

__all__ = [
    "AlignedSum",
    "Attention",
    "Backend",
    "CastProfileWarning",
    "Chain",
    "Comparison",
    "Counterexample",
    "Coverage",
    "DequantizedRecipeWarning",
    "DeviceIdentification",
    "Diff",
    "ExactSum",
    "Explanation",
    "Finding",
    "Format",
    "FusedPairSum",
    "HostFallbackWarning",
    "Identification",
    "IntegerSum",
    "LaneSum",
    "MismatchExplanation",
    "ModuleFinding",
    "OddPairSum",
    "PairwiseSum",
    "PhasedSum",
    "Profile",
    "Recipe",
    "Rule",
    "Scaling",
    "Select",
    "Session",
    "Source",
    "Steps",
    "Sweep",
    "Table",
    "TrainingState",
    "Tuning",
    "UndescribedKernelWarning",
    "UnmatchedRuleWarning",
    "Verification",
    "WidenedSum",
    "calibrate",
    "compare",
    "diff",
    "explain",
    "explain_mismatch",
    "from_bits",
    "get_backend",
    "get_format",
    "get_num_threads",
    "get_profile",
    "get_recipe",
    "matmul",
    "matrix_unit",
    "mma",
    "offload",
    "orders",
    "probe",
    "probe_device",
    "round",
    "set_num_threads",
    "sweep",
    "to_bits",
    "tune",
    "verify",
    "verify_function",
]

# Imported on first use: onnx and hypothesis take longer to load than everything above.
_LAZY = {
    "Backend": "graph.backends",
    "Comparison": "testing.compare.comparison",
    "Counterexample": "debug.probe.counterexamples",
    "Coverage": "graph.coverage",
    "DeviceIdentification": "debug.probe.device.result",
    "Diff": "debug.diff.findings",
    "Explanation": "debug.explain",
    "Finding": "debug.diff.findings",
    "Identification": "debug.probe.identification",
    "MismatchExplanation": "testing.mismatch.search",
    "ModuleFinding": "debug.diff.roll_up",
    "Session": "graph.session",
    "Source": "graph.passes.sources",
    "Sweep": "debug.sweep",
    "Tuning": "debug.tune.tuning",
    "Verification": "testing.verify.verdicts",
    "calibrate": "debug.calibration",
    "compare": "testing.compare.comparison",
    "diff": "debug.diff.diffing",
    "explain": "debug.explain",
    "explain_mismatch": "testing.mismatch.explaining",
    "get_backend": "graph.backends",
    "offload": "graph.offload",
    "probe": "debug.probe.identification",
    "probe_device": "debug.probe.device.identification",
    "sweep": "debug.sweep",
    "tune": "debug.tune.tuning",
    "verify": "debug.verification",
    "verify_function": "testing.lone_kernels.backend",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'fakelowp' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"fakelowp.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
