"""The chains of operators that NNPI runs as one."""

from itertools import pairwise
from typing import Literal, NamedTuple

from fakelowp.caffe2._engine.operators.fakes import STOCK_TYPES


class Fusion(NamedTuple):
    """The fake operator `fused` replaces `chain`, and `takes` something from its later members.

    With `when_offloaded`, the profile fuses the matching stock operators in an offloaded group.
    """

    chain: tuple[str, ...]
    fused: str
    takes: Literal["affine inputs", "quantization"]
    when_offloaded: bool = False


# In the order in which they are applied.
FUSIONS = [
    Fusion(
        chain=("LayerNormFakeFP16NNPI", "MulFakeFp16", "AddFakeFp16"),
        fused="LayerNormFakeFP16NNPI",
        takes="affine inputs",
    ),
    Fusion(
        chain=("Int8DequantizeNNPI", "SwishFakeFp16NNPI", "Int8QuantizeNNPI"),
        fused="SwishFakeInt8NNPI",
        takes="quantization",
        when_offloaded=True,
    ),
    Fusion(
        chain=("TanhFakeFp16NNPI", "Int8QuantizeNNPI"),
        fused="TanhQuantFakeFp16NNPI",
        takes="quantization",
        when_offloaded=True,
    ),
    Fusion(
        chain=("LayerNormFakeFP16NNPI", "Int8QuantizeNNPI"),
        fused="LayerNormInt8QuantizeFakeNNPI",
        takes="quantization",
    ),
]

# The types of a writer and its reader that an offloaded group fuses.
FUSED_STOCK_PAIRS = {
    (STOCK_TYPES[writer], STOCK_TYPES[reader])
    for fusion in FUSIONS
    if fusion.when_offloaded
    for writer, reader in pairwise(fusion.chain)
}
