"""Where `torch-a100` and `torch-h100` say that a kernel is undescribed, and where they do not."""

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.errors import UndescribedKernelWarning
from fakelowp.orders import Lanes

from support.torch_cuda.routes import all_described, model_of

torch = pytest.importorskip("torch")
F = torch.nn.functional
emulate = pytest.importorskip("fakelowp.torch").emulate

pytestmark = pytest.mark.usefixtures("synthetic_mufu")


def square(dtype=torch.bfloat16):
    return torch.randn(16, 16, generator=torch.Generator().manual_seed(0)).to(dtype)


UNDESCRIBED = {
    "float32 product": (lambda x: x.float() @ x.float(), "float32 products"),
    "one row": (lambda x: F.linear(x[:1], x, x[0]), "matrix-vector"),
    "one column": (lambda x: x @ x[0], "matrix-vector"),
    "one row each": (lambda x: x[:, None] @ x.expand(16, 16, 16), "matrix-vector"),
    "beta": (lambda x: torch.addmm(x, x, x, beta=0.3), "alpha or beta"),
    "scaled batch": (lambda x: torch.baddbmm(x, x[None], x[None], alpha=0.3), "aten.baddbmm"),
    "convolution": (lambda x: F.conv1d(x[None], x[..., None]), "cuDNN"),
    "variance": (lambda x: x.var(1), "aten.var"),
    "product": (lambda x: x.prod(1), "aten.prod"),
    "group norm": (lambda x: F.group_norm(x, 2), "aten.native_group_norm"),
    "pool": (lambda x: F.avg_pool2d(x[None], 3), "aten.avg_pool2d"),
    "lerp": (lambda x: x.lerp(x.T, 0.3), "aten.lerp"),
    "selu": (F.selu, "aten.elu"),
    "floor division": (lambda x: x.div(x.T, rounding_mode="floor"), "aten.div"),
    "one scan": (lambda x: x[0].cumsum(0), "single row"),
    "wide weight": (lambda x: F.rms_norm(x, [16], x[0].float()), "another dtype"),
    "bias alone": (lambda x: F.layer_norm(x, [16], None, x[0]), "no weight"),
    "gradient": (lambda x: torch.ops.aten.gelu_backward(x, x), "aten.gelu_backward"),
}
DESCRIBED = {
    "linear": lambda x: F.linear(x, x, x[0]),
    "batched": lambda x: torch.baddbmm(x, x[None], x[None]),
    "outer product": lambda x: x[:, :1].float() @ x[:1].float(),
    "no rows": lambda x: x[:0].float() @ x.float(),
    "counting a mask": lambda x: (x[0] > 0).to(x.dtype).cumsum(0),
    "selections": lambda x: (x.abs().amax(1), x.clamp(0, 1), x.argmax(), x.topk(2), x.sign()),
    "masks": lambda x: torch.where(x > 0, x, 0).masked_fill(x.isnan(), 1).tril(),
    "casts": lambda x: x.half().float().round().long() + 1,
    "reversed": lambda x: (1 - x, 2 / x),
    "nearest": lambda x: F.interpolate(x[None, None], scale_factor=2),
    "max pool": lambda x: F.max_pool2d(x[None], 2),
    "look-up": lambda x: F.embedding(torch.tensor([1, 2]), x),
    "normalize": F.normalize,
}


@pytest.mark.parametrize("name", UNDESCRIBED)
def test_an_undescribed_kernel_is_named_once(name):
    (function, reason), x = UNDESCRIBED[name], square()
    with pytest.warns(UndescribedKernelWarning) as caught, emulate("torch-h100") as run:
        function(x), function(x), function(x)
    (listed,) = run.undescribed
    assert reason in listed
    assert sum(warning.category is UndescribedKernelWarning for warning in caught) == 1


@pytest.mark.parametrize("name", DESCRIBED)
def test_no_false_alarm(name):
    x = square()
    with all_described(), emulate("torch-a100", strict=True) as run:
        DESCRIBED[name](x)
    assert not run.undescribed


@pytest.mark.parametrize(
    "profile",
    [
        fl.get_profile("torch-h100+tf32"),
        fl.get_profile("torch-h100").keeping_fp32("MatMul"),
        fl.get_profile("torch-h100").with_rules(fl.Rule("length=16", products=Lanes(4))),
    ],
    ids=["tf32", "kept in float32", "an order is given"],
)
def test_a_product_whose_arithmetic_is_named_is_described(profile):
    x = square(torch.float32)
    with all_described(), emulate(profile) as run:
        x @ x
    assert not run.undescribed


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("Swish", {"alpha": 1.702}), ("HardSigmoid", {}), ("GlobalAveragePool", {})],
)
def test_a_session_lists_its_undescribed_nodes(op_type, attributes):
    x = np.ones((1, 2, 3), np.float16)
    session = fl.Session(model_of(op_type, [x], **attributes), profile="torch-a100")
    with pytest.warns(UndescribedKernelWarning, match=op_type):
        session.run(None, {"x0": x})
    assert len(session.undescribed) == 1
