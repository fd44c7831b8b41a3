"""Valid models in unusual forms load, and mean what ONNX says."""

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

import fakelowp as fl

from support.models import f32, normal, parse, run


def sparse(indices, dims=(2, 2)):
    return onnx.helper.make_sparse_tensor(
        from_array(f32(5, 7), "w"), from_array(np.array(indices), "i"), dims
    )


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
@pytest.mark.parametrize("as_node", [False, True])
def test_sparse_constants(indices, as_node):
    model = parse("(float[2, 2] x) => (y) { y = Add(x, w) }")
    if as_node:
        node = onnx.helper.make_node("Constant", [], ["w"], sparse_value=sparse(indices))
        model.graph.node.insert(0, node)
    else:
        model.graph.sparse_initializer.append(sparse(indices))
    before = model.SerializeToString()
    assert run(model, {"x": np.ones((2, 2), np.float32)}, strict=True).tolist() == [[1, 6], [8, 1]]
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("tensor", "message"), [(sparse([1, 4]), "out of range"), (sparse([1, 2], [1 << 40]), "bytes")]
)
def test_bad_sparse_constants(tensor, message):
    model = parse("(float[2, 2] x) => (y) { y = Add(x, w) }")
    model.graph.sparse_initializer.append(tensor)
    with pytest.raises(fl.errors.ModelError, match=f"sparse constant 'w'.*{message}"):
        fl.Session(model)


def calling(node, opset, function_opset):
    text = f"""(float[2] x) => (float[2] y) {{ y = local.F(x) }}
        <domain: "local", opset_import: ["" : {function_opset}]> F (v) => (u) {{ u = {node} }}"""
    return parse(text, opset=opset, domains=["local"])


@pytest.mark.parametrize(
    "model",
    [calling("Relu(v)", 17, 16), calling("Relu(v)", 9, 10), calling("Clip<min = 0.0>(v)", 10, 10)],
)
def test_functions_at_other_opsets(model):
    assert run(model, {"x": f32(1, -2)}, strict=True).tolist() == [1, 0]


def test_a_function_whose_operator_differs_between_the_opsets_is_refused():
    with pytest.raises(
        fl.errors.ModelError, match=r"'F' has opset 12 and the model has 13.*Softmax"
    ):
        fl.Session(calling("Softmax(v)", 13, 12))


@pytest.mark.parametrize(
    ("operator", "function"), [("Add", np.add), ("Div", np.divide), ("Sub", np.subtract)]
)
@pytest.mark.parametrize(
    ("axis", "shape", "aligned"),
    [(", axis = 1", [2], (2, 1, 1)), (", axis = 1", [2, 3], (2, 3, 1)), ("", [3, 4], (3, 4))],
)
def test_broadcasting_before_opset_7(operator, function, axis, shape, aligned):
    x, b = normal(1, 2, 3, 4), normal(*shape)
    text = f"""(float[1, 2, 3, 4] x, float{shape} b) => (y) {{
        y = {operator}<broadcast = 1{axis}>(x, b) }}"""
    found = run(parse(text, opset=6), {"x": x, "b": b}, profile="fp32")
    np.testing.assert_array_equal(found, function(x, b.reshape(aligned)), strict=True)


@pytest.mark.parametrize(("opset", "operator"), [(9, "Upsample"), (10, "Resize")])
@pytest.mark.parametrize(
    ("mode", "expected"), [("linear", [0, 2, 4, 6, 8, 8]), ("nearest", [0, 0, 4, 4, 8, 8])]
)
def test_old_resizes_keep_their_asymmetric_coordinates(opset, operator, mode, expected):
    text = f'(float[1, 1, 1, 3] x) => (y) {{ y = {operator}<mode = "{mode}">(x, scales) }}'
    model = parse(text, opset=opset, scales=f32(1, 1, 1, 2))
    assert run(model, {"x": f32(0, 4, 8).reshape(1, 1, 1, 3)}).ravel().tolist() == expected
