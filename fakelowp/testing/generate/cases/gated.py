"""Cases for gated activations, and for the parts of state-space layers."""

from typing import Any

from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe


def _opset(options: dict[str, Any], newer: str, default: int, outputs: int = 2) -> int:
    """Opset 29 added an attribute and an output. A case that needs neither stays at 27."""
    if options[newer] != default or outputs > 2:
        return 29
    del options[newer]
    return 27


@recipe("GeGLU", "SwiGLU")
def gated_activation(draw: CaseDrawer) -> Case:
    shape = draw.shape()
    return draw.node(draw.floats(shape), draw.floats(shape), **draw.attributes())


@recipe("GroupedMatMul")
def grouped_product(draw: CaseDrawer) -> Case:
    m, k, n, groups = draw.size(9), draw.length(50), draw.size(9), draw.choice(2, 1, 3)
    x, weights = draw.operands((m, k), (groups, k, n))
    options, bias = draw.attributes(), draw.maybe(draw.floats((groups, n)))
    indices = draw.integers((m, draw.choice(2, 1)), 0, groups - 1)
    weights = weights.mT.copy() if options["transB"] else weights
    return draw.node(x, weights, indices, bias, may_feed=[2], **options)


@recipe("CausalConvWithState")
def causal_convolution(draw: CaseDrawer) -> Case:
    batch, channels, length = draw.choice(1, 2), draw.size(), draw.size(9)
    taps, dilation = draw.length(5), draw.choice(1, 1, 2, 3)
    x, w = draw.floats((batch, channels, length)), draw.floats((channels, 1, taps))
    bias = draw.maybe(draw.floats((channels,)))
    past = draw.floats((batch, channels, (taps - 1) * dilation)) if taps > 1 else None
    options: dict[str, Any] = draw.attributes("activation") | {"dilation": dilation}
    opset = _opset(options, "dilation", 1)
    inputs = x, w, bias, draw.choice(past, past, None)
    return draw.node(*inputs, outputs=2, opset=opset, **options)


@recipe("LinearAttention")
def linear_attention(draw: CaseDrawer) -> Case:
    tokens, width, columns = (draw.choice(1, 2), draw.choice(2, 1, 3)), draw.length(9), draw.size(4)
    q, kv, v = draw.choice((1, 1, 0), (2, 1, 0), (2, 2, 0), (1, 1, 2), (2, 2, 4))
    options, heads = draw.attributes("update_rule"), v or kv
    options |= {"q_num_heads": q, "kv_num_heads": kv, "v_num_heads": v}
    options |= {"scale": draw.choice(0.0, 0.3, 1.7), "chunk_size": draw.choice(64, 16, 1)}
    inputs = [draw.floats((*tokens, size)) for size in (q * width, kv * width, heads * columns)]
    past = draw.maybe(draw.floats((tokens[0], heads, width, columns)))
    decay = -abs(draw.floats((*tokens, heads * draw.choice(1, width))))
    beta = draw.floats((*tokens, draw.choice(heads, 1)))
    outputs = draw.choice(2, 3)
    opset = _opset(options, "v_num_heads", 0, outputs)
    return draw.node(
        *inputs,
        past,
        decay if "gated" in options["update_rule"] else None,
        beta if "delta" in options["update_rule"] else None,
        outputs=outputs,
        opset=opset,
        **options,
    )
