"""The base class of operator tests. Importing this loads a hypothesis profile, as Caffe2's did."""

import os
import unittest
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from hypothesis import HealthCheck, Verbosity, settings
from hypothesis import strategies as st

from fakelowp.caffe2._engine.blobs import Message
from fakelowp.caffe2._engine.goldens import run_alone
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.caffe2.python import workspace

for _name, (_examples, _seconds) in {
    "dev": (10, 10),
    "debug": (1000, 50),
    "sandcastle": (50, 10),
}.items():
    settings.register_profile(
        _name,
        max_examples=_examples,
        deadline=_seconds * 1000,
        derandomize=_name == "sandcastle",
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
        verbosity=Verbosity.verbose,
    )
settings.load_profile(os.environ.get("CAFFE2_HYPOTHESIS_PROFILE", "dev"))

cpu_do = caffe2_pb2.DeviceOption()
gcs_cpu_only = {"gc": st.just(cpu_do), "dc": st.just([cpu_do])}
gcs = gcs_cpu_only


class HypothesisTestCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        workspace.GlobalInit(
            [
                "caffe2",
                "--caffe2_log_level=0",
                "--caffe2_cpu_allocator_do_zero_fill=0",
                "--caffe2_cpu_allocator_do_junk_fill=1",
            ]
        )

    def setUp(self) -> None:
        workspace.ResetWorkspace()

    def tearDown(self) -> None:
        workspace.ResetWorkspace()

    def assertReferenceChecks(
        self,
        device_option: Message,
        op: Message,
        inputs: Sequence[Any],
        reference: Callable[..., Sequence[Any]],
        input_device_options: Any = None,
        threshold: float = 1e-4,
        output_to_grad: str | None = None,
        grad_reference: Callable[..., Any] | None = None,
        atol: float | None = None,
        outputs_to_check: Sequence[int] | None = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> list[Any]:
        """Compares the operator's outputs with `reference(*inputs)`, and returns them."""
        if grad_reference is not None:
            raise NotImplementedError(
                "fakelowp.caffe2 has no gradient operators; drop grad_reference"
            )
        outputs, expected = run_alone(op, inputs), reference(*inputs)
        if not isinstance(expected, tuple | list):
            raise RuntimeError("the reference must return a tuple or a list of outputs")
        atol = threshold if atol is None else atol
        checked = outputs_to_check or range(len(outputs))
        if len(expected) != len(checked):
            self.fail(f"the reference gave {len(expected)} outputs, not {len(checked)}")
        for index, wanted in zip(checked, expected, strict=True):
            np.testing.assert_allclose(
                outputs[index],
                wanted,
                threshold,
                atol,
                err_msg=f"output {op.output[index]!r} of {op.type}",
            )
        self._after_reference_check(op, inputs, threshold, atol)
        return [outputs[index] for index in checked]

    def _after_reference_check(
        self, op: Message, inputs: Sequence[Any], rtol: float, atol: float
    ) -> None:
        """Where SerializedTestCase writes or checks its file."""
