"""A third-party accelerator in NumPy, correct or with one planted fault."""

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import fakelowp as fl

FAULTS = "reverse", "truncate", "flush", "fp16-sum"


def half(x, fault):
    rounded = x.astype(np.float16)
    if fault == "truncate":
        rounded = np.where(abs(rounded) > abs(x), np.nextafter(rounded, np.float16(0)), rounded)
    if fault == "flush":
        rounded = np.where(abs(rounded) < 2**-14, rounded * 0, rounded)
    return rounded.astype(np.float32)


class Toy:
    def __init__(self, fault=None):
        self.fault, self.name, self.compiled = fault, f"toy-{fault}", []

    def supports(self, node, profile):
        return node.op_type in ("MatMul", "Transpose")

    def compile(self, model, profile):
        self.compiled.append((model, profile))
        fault = self.fault

        class MatMul(OpRun):
            @np.errstate(all="ignore")
            def _run(self, a, b):
                a, b, total = half(a, fault), half(b, fault), np.float32(0)
                for k in range(a.shape[-1])[:: -1 if fault == "reverse" else 1]:
                    total = total + a[..., :, k, None] * b[..., None, k, :]
                    total = half(total, None) if fault == "fp16-sum" else total
                return (half(total, fault),)

        for constant in model.graph.initializer:  # Finite constants saturate.
            x = np.frombuffer(constant.raw_data, np.float32)
            constant.raw_data = np.where(np.isinf(x), x, x.clip(-65504, 65504)).tobytes()
        evaluator = ReferenceEvaluator(model, new_ops=[MatMul])
        return lambda feeds: evaluator.run(None, feeds)


def reversing():
    return Toy("reverse")


class Faithful:
    """Right under every profile, for the one operator that it takes."""

    name = "faithful"

    def supports(self, node, profile):
        return node.op_type == "MatMul"

    def compile(self, model, profile):
        return fl.get_backend("native").compile(model, profile)


class Delegating:
    """Right under every profile, for the operators that it is given. It notes what it receives."""

    name = "delegating"

    def __init__(self, *op_types):
        self.op_types, self.models, self.profiles = op_types, [], []

    def supports(self, node, profile):
        return node.op_type in self.op_types

    def compile(self, model, profile):
        self.models.append(model)
        self.profiles.append(profile)
        return fl.get_backend("native").compile(model, profile)
