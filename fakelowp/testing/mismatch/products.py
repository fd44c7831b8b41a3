"""A MatMul or a Gemm by itself, whose operands can be cut and rearranged."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.per_node.selectors import MATRIX_PRODUCTS
from fakelowp.errors import BackendError
from fakelowp.graph.backends import Backend
from fakelowp.graph.foreign import is_supported
from fakelowp.graph.nodes import attributes_of, constant_of, name_of
from fakelowp.kernels import get_kernels
from fakelowp.testing.mismatch.parts import Part, Values

_SAMPLE_ROWS, _SAMPLE_COLUMNS = 16, 64


@dataclass(frozen=True, eq=False)
class Product:
    """`a` is [..., m, k] and `b` is [..., k, n], however the node stores them."""

    source: Part
    a: Array
    b: Array
    c: Array | None

    @classmethod
    def of(cls, part: Part, values: Mapping[str, Any]) -> "Product | None":
        """The part as a product; None unless it is one MatMul or Gemm, on float matrices."""
        node = part.nodes[0]
        if len(part.nodes) > 1 or node.domain or node.op_type not in MATRIX_PRODUCTS:
            return None
        a, b, *bias = (_array(value, values) for value in node.inputs)
        if not part.region.target or min(a.ndim, b.ndim) < 2 or not is_float(a.dtype):
            return None
        return cls(part, *_transposed(node, a, b), bias[0] if bias else None)

    @property
    def depth(self) -> int:
        return int(self.a.shape[-1])

    def along_k(self, positions: slice) -> "Product":
        return replace(self, a=self.a[..., positions], b=self.b[..., positions, :])

    def sample(self, wrong: Array) -> tuple["Product", Callable[[Array], Array]]:
        """The rows and columns with the most `wrong` results, and what cuts those out of one."""
        counts = wrong.reshape(-1, *wrong.shape[-2:]).sum(0)
        rows = np.sort(np.argsort(-counts.sum(1), kind="stable")[:_SAMPLE_ROWS])
        columns = np.sort(np.argsort(-counts[rows].sum(0), kind="stable")[:_SAMPLE_COLUMNS])

        def cut(y: Array) -> Array:
            return y[..., rows, :][..., columns]

        c = None if self.c is None else cut(np.broadcast_to(self.c, wrong.shape))
        return Product(self.source, self.a[..., rows, :], self.b[..., columns], c), cut

    def as_part(self) -> tuple[Part, Values]:
        """A model of its own, and its feeds. What was a constant stays one."""
        source, old = self.source, self.source.nodes[0]
        arrays = [*_transposed(old, self.a, self.b), *([] if self.c is None else [self.c])]
        inputs, feeds = [], Values()
        for position, (x, was) in enumerate(zip(arrays, old.inputs, strict=False)):
            assert was is not None
            name, x = f"{was.name}/{position}", np.asarray(x, order="C")
            dtype = was.dtype or ir.DataType.from_numpy(x.dtype)
            constant = None if was.const_value is None else ir.tensor(x, name=name)
            inputs.append(ir.val(name, dtype, ir.Shape(x.shape), const_value=constant))
            feeds |= {name: x} if constant is None else {}
        batch = np.broadcast_shapes(self.a.shape[:-2], self.b.shape[:-2])
        shape = ir.Shape([*batch, self.a.shape[-2], self.b.shape[-1]])
        result = ir.val(name_of(old.outputs[0]), inputs[0].dtype, shape)
        node = ir.Node("", old.op_type, inputs, old.attributes.values(), outputs=[result])
        node.name = old.name
        node.metadata_props.update(old.metadata_props)
        graph = ir.Graph([], [result], nodes=[node], opset_imports=source.model.opset_imports)
        placement = replace(source.placement, targets={node: source.region.target})
        model = ir.Model(graph, ir_version=source.model.ir_version)
        return Part(model, placement, [node], [result], source.open_edges), feeds

    def run_on(self, backend: Backend) -> Array:
        """The product on the backend; BackendError if that does not take these shapes."""
        part, feeds = self.as_part()
        (node,) = part.nodes
        if not is_supported(backend, node, part.profile_of(node)):
            raise BackendError(f"the backend {backend.name!r} takes only some shapes")
        result: Array = part.on(backend).execute(feeds)[part.results[0]]
        return result

    def in_float64(self) -> Array:
        """The result of an accumulator so wide that only the store rounds."""
        node, kernels = self.source.nodes[0], get_kernels("native")
        numerics, attributes = self.source.numerics_of(node), attributes_of(node)
        a, b, c = (
            kernels.round(np.asarray(x, np.float64), to).astype(np.float64)
            for x, to in zip(
                (self.a, self.b, 0 if self.c is None else self.c),
                (*numerics.operands, numerics.load),
                strict=True,
            )
        )
        total = attributes.get("alpha", 1) * (a @ b) + attributes.get("beta", 1) * c
        return kernels.round(total, numerics.storage)


def _array(value: ir.Value | None, values: Mapping[str, Any]) -> Any:
    if value is None:
        return None
    return values[name_of(value)] if value.const_value is None else constant_of(value)


def _transposed(node: ir.Node, a: Array, b: Array) -> tuple[Array, Array]:
    attributes = attributes_of(node)
    return a.mT if attributes.get("transA") else a, b.mT if attributes.get("transB") else b
