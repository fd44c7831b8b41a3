"""Intel's NNP-I, as Caffe2's emulator defined it."""

from fakelowp.arithmetic.devices.evidence import Evidence
from fakelowp.arithmetic.formats import FP16
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.units import Chain

_UNITS = {
    "nnpi": Chain(FP16),
    "nnpi-acc16": Chain(FP16, product=FP16, accumulator=FP16, flush_products=True, flush_sums=True),
}

PROFILES = {
    name: Profile(
        name,
        FP16,
        unit,
        saturate=True,
        operators="nnpi",
        fusions=("tanh-quantize", "dequantize-swish-quantize"),
        evidence="Matches recordings of Caffe2's NNPI emulator for the operators that it defined;"
        " the others follow the general rule. Not compared with a card.",
    )
    for name, unit in _UNITS.items()
}

EVIDENCE = (
    Evidence(("Gemm", "MatMul"), "emulator", "Gemm only with alpha and beta of 1."),
    Evidence(("Add", "Sub", "Mul", "Div", "Sum", "Relu", "Logit"), "emulator"),
    Evidence(("Sigmoid", "Tanh", "Swish"), "emulator", "From its tables; Swish with alpha of 1."),
    Evidence(("LayerNorm", "LayerNormalization"), "emulator"),
    Evidence(("BatchNormalization",), "emulator", "Inference only."),
    Evidence(
        ("Int8Quantize", "QuantizeLinear", "DequantizeLinear"),
        "emulator",
        "Recorded for uint8 codes with one scale, also fused with Tanh and Swish.",
    ),
    Evidence(("EmbeddingBag",), "emulator"),
    Evidence(("Int8Gemm",), "definition", "The emulator's operator was never released."),
    Evidence(
        ("Conv", "AveragePool", "MaxPool", "Softmax"),
        "definition",
        "Like every other operator that the emulator lacks, in clamped fp16.",
    ),
)
