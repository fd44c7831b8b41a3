"""Every route rounds where PyTorch's kernels do. The oracles are float64 and float32 formulas."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F

import fakelowp as fl
from fakelowp.errors import CastProfileWarning

from support.pytorch import TORCH, assert_all_same_bits

# A profile, the dtype of the tensors, and the one that they are rounded to.
ARITHMETICS = {
    "fp16": ("h100", torch.float16, torch.float16),
    "bf16": ("h100", torch.bfloat16, torch.bfloat16),
    "cast": ("fp16-acc32", torch.float32, torch.float16),
}
arithmetics = pytest.mark.parametrize(
    ("profile", "dtype", "narrow"), ARITHMETICS.values(), ids=ARITHMETICS
)


def kernels(x, y, z):
    """Each would round several times if it were taken apart; in fp16, some would overflow."""
    large = x * 256
    return {
        "rms_norm": F.rms_norm(large, (16,), y[0]),
        "layer_norm": F.layer_norm(large, (16,), y[0], z[0]),
        "std": large.std(-1),
        "norm": large.norm(dim=-1),
        "silu": F.silu(x),
        "gelu": F.gelu(x, approximate="tanh"),
        "mish": F.mish(x),
        "log_softmax": x.log_softmax(-1),
        "lerp": torch.lerp(x, y, 0.3),
        "lerp by a tensor": torch.lerp(x, y, z),
        "addcmul": torch.addcmul(x, y, z, value=0.3),
        "addcdiv": torch.addcdiv(x, y, z.abs().clamp(min=0.125), value=0.3),
        "add": torch.add(x, y, alpha=0.3),
        "rsub": 1.003 - x,
    }


@arithmetics
def test_a_kernel_rounds_once(route, profile, dtype, narrow):
    inputs = [torch.randn(64, 16).to(narrow).to(dtype) for _ in range(3)]
    exact = kernels(*(x.double() for x in inputs))
    for (name, wanted), y in zip(exact.items(), route.run(profile, kernels, *inputs), strict=True):
        assert y.dtype == dtype, name
        assert y.equal(y.to(narrow).to(dtype)), name
        # Half a unit in the last place, and the error of a few steps in float32.
        unit = 2.0 ** wanted.abs().clamp(min=torch.finfo(narrow).tiny).log2().floor()
        bound = unit * torch.finfo(narrow).eps / 2 + 2.0**-20 * (wanted.abs() + 1)
        assert ((y - wanted).abs() <= bound).all(), name


@arithmetics
def test_numbers_and_tensors_without_axes_are_not_narrowed(route, profile, dtype, narrow):
    def program(x, near_one, huge):
        scaled = x / 160000, x * 1e-8, x * 1.003, x + 1.003, x - 70000
        return *scaled, x * near_one, near_one * x, x + near_one, x / huge

    x = (torch.rand(200) * 20000 + 10000).to(narrow).float()
    x[:100] = torch.arange(100.0, 200)
    scalars = torch.tensor(1.003), torch.tensor(65536.0)
    expected = [y.to(narrow).to(dtype) for y in program(x, *scalars)]
    assert_all_same_bits(route.run(profile, program, x.to(dtype), *scalars), expected)


def test_a_number_that_changes_is_not_narrowed_either(route):
    x = torch.arange(100.0, 108).bfloat16()
    with route.using("h100") as prepare:
        scale = prepare(lambda x, factor: x * factor)
        factors = 1.003, 1.007, -0.0, 0.0, 1e-3
        actual = [scale(x.to(route.device), factor).cpu() for factor in factors]
    assert_all_same_bits(actual, [(x.float() * factor).bfloat16() for factor in factors])


def guarded_norm(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True))).to(x.dtype)


@pytest.mark.parametrize("profile", ["h100", "ieee", "mi300x"])
def test_a_float32_island_stays_float32(route, profile):
    x = torch.tensor([[300.0, -300, 300, -300]]).half()
    assert route.run(profile, guarded_norm, x)[0].tolist() == [[1, -1, 1, -1]]


def test_a_cast_profile_follows_a_graph_and_warns_once_without_one(route):
    x = torch.tensor([[300.0, -300, 300, -300]]).half()
    with warnings.catch_warnings(record=True, action="always") as seen:
        (y,) = route.run("h100-fp16", lambda x: guarded_norm(x * 1) * 1, x)
    messages = [str(w.message) for w in seen if w.category is CastProfileWarning]
    if route.name == "compile":
        assert (y.tolist(), messages) == ([[1, -1, 1, -1]], [])
    else:
        assert (y.tolist(), len(messages)) == ([[0, 0, 0, 0]], 1)
        assert "use 'h100'" in messages[0]


def test_the_scales_after_an_integer_product_are_its_epilogue(route):
    def program(a, b, by_row, by_column):
        return torch._int_mm(a, b).float() * by_row * by_column

    a, b = (torch.randint(90, 128, shape, dtype=torch.int8) for shape in ((20, 16), (16, 8)))
    inputs = a, b, torch.rand(20, 1) / 2 + 0.5, torch.rand(8) / 4096
    assert program(a, b, 1, 1).min() > 65504
    expected = program(*inputs).half().float()
    assert_all_same_bits(route.run("fp16-acc32", program, *inputs), [expected])


@pytest.mark.parametrize(("dtype", "unit"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_products_take_the_unit_for_their_dtype(route, dtype, unit):
    def program(a, b):
        return a @ b, a.float() @ b.float()

    a, b = torch.randn(5, 80).to(dtype), torch.randn(80, 64).to(dtype)
    narrow = fl.matmul(a.float(), b.float(), profile=f"h100-{unit}").to(dtype)
    wide = fl.matmul(a.float(), b.float(), profile="fp32")
    assert_all_same_bits(route.run("h100", program, a, b), [narrow, wide])


def attentions(q, k, v, allowed, bias):
    attend = F.scaled_dot_product_attention
    return [
        attend(q, k, v),
        attend(q, k, v, is_causal=True, scale=0.01),
        attend(q, k, v, allowed),
        attend(q, k, v, bias),
        attend(q, k, v, bias[:, :1]),
        attend(q, k[:, :2], v[:, :2], enable_gqa=True),
        attend(q, k[:1, :1], v[:1, :1]),
        attend(q[0], k[0], v[0, ..., :3]),
        attend(q[0, 0], k[0, 0], v[0, 0], allowed),
        attend(q[None], k[None], v[None]),
    ]


@arithmetics
def test_attention_rounds_only_its_probabilities_and_its_result(route, profile, dtype, narrow):
    """All the scores are near 2^16, where 16 bits would overflow or lose their differences."""
    q, k, v = (torch.randint(-4, 5, (2, 4, n, 16)) / 2 for n in (5, 7, 7))
    q[..., 0] = k[..., 0] = 512
    allowed, bias = torch.rand(5, 7) < 0.7, torch.randint(-4, 5, (5, 7)) / 2
    allowed[0] = False
    exact = attentions(q.double(), k.double(), v.double(), allowed, bias.double())
    inputs = *(x.to(dtype) for x in (q, k, v)), allowed, bias.to(dtype)
    # Each of the two roundings is within half an epsilon of the largest value, which is 2.
    bound = 2 * torch.finfo(narrow).eps
    for form, y in enumerate(route.run(profile, attentions, *inputs)):
        assert (y.dtype, y.shape) == (dtype, exact[form].shape)
        assert (y - exact[form]).abs().max() <= bound, form


def test_attention_drops_what_pytorch_drops(route):
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)

    inputs = [torch.randn(2, 2, 5, 8, requires_grad=True) for _ in range(3)]
    torch.testing.assert_close(
        *(r.run("h100", program, *inputs, backward=True) for r in (route, TORCH))
    )


def test_a_mask_of_the_lowest_float32_saturates_when_it_is_cast(route):
    def program(scores, hidden):
        lowest = torch.finfo(scores.dtype).min
        return (scores + torch.zeros_like(scores).masked_fill(hidden, lowest)).softmax(-1)

    hidden = torch.tensor([[False, True], [True, True]])
    (y,) = route.run("fp16-acc32", program, torch.zeros(2, 2), hidden)
    assert y.tolist() == [[1, 0], [0.5, 0.5]]


def test_float64_is_not_narrowed(route):
    x = torch.tensor([1 + 2.0**-40, math.pi], dtype=torch.float64)
    assert_all_same_bits(route.run("h100", lambda x: x * 0.1 + x, x), [x * 0.1 + x])
