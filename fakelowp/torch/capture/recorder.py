"""Runs the cases on a device. Each is stored with an ONNX graph, so a replay needs no torch."""

import itertools
from collections.abc import Sequence

import torch
from onnx.utils import Extractor
from torch import Tensor

from fakelowp._messages import counted, one_line, unknown
from fakelowp.testing.capture.recording import RecordedCase, Recording
from fakelowp.torch.capture.cases import Case, all_cases
from fakelowp.torch.capture.devices import Device
from fakelowp.torch.export.conversion import to_onnx
from fakelowp.torch.tensors import as_array

_LONGEST_REASON = 200


def record(device: Device, operators: Sequence[str] = ()) -> Recording:
    """Records these operators, or all. What the device cannot do is among the omissions."""
    outputs: list[tuple[Case, Tensor]] = []
    refused: dict[str, list[Case]] = {}
    cases = _selected(operators)
    with device.settings(), torch.no_grad():
        facts = device.facts() | {"torch": torch.__version__}
        for case in cases:
            try:
                y = case.function(*(x.to(device.device) for x in case.inputs))
                outputs.append((case, y.cpu()))
            except (RuntimeError, TypeError) as error:
                refused.setdefault(_reason(error), []).append(case)
    if not outputs:
        raise ValueError(f"{device.device} ran none of the cases: {next(iter(refused))}")
    omissions = [
        f"{counted(len(its), 'case')} of {', '.join(dict.fromkeys(c.operator for c in its))}: {why}"
        for why, its in refused.items()
    ]
    try:
        table = device.mufu_table()
    except RuntimeError as error:  # The cases are worth keeping, most of all from an unknown unit.
        table = None
        omissions.append(f"the MUFU table: {_reason(error)}")
    texts = {name: str(value) for name, value in facts.items()}
    return Recording(texts, device.profile(), _with_graphs(outputs), table, omissions)


def _reason(error: Exception) -> str:
    """The message, or both ends of a long one: NVRTC's start with the whole program."""
    text = one_line(error)
    half = _LONGEST_REASON // 2
    return text if len(text) <= _LONGEST_REASON else f"{text[:half]} ... {text[-half:]}"


def _selected(operators: Sequence[str]) -> list[Case]:
    cases = all_cases()
    known = dict.fromkeys(case.operator for case in cases)
    for name in operators:
        if name not in known:
            raise unknown("operator", name, known)
    return [case for case in cases if not operators or case.operator in operators]


def _with_graphs(outputs: Sequence[tuple[Case, Tensor]]) -> list[RecordedCase]:
    """An export has a high fixed cost, so all the cases share one, which is then cut up."""
    cases = [case for case, _ in outputs]

    def run_all(*inputs: Tensor) -> list[Tensor]:
        rest = iter(inputs)
        return [case.function(*itertools.islice(rest, len(case.inputs))) for case in cases]

    model = to_onnx(run_all, [x for case in cases for x in case.inputs])
    extractor, names = Extractor(model), (value.name for value in model.graph.input)
    recorded = []
    for (case, y), output in zip(outputs, model.graph.output, strict=True):
        inputs = {next(names): as_array(x) for x in case.inputs}
        program = extractor.extract_model(list(inputs), [output.name]).SerializeToString()
        recorded.append(RecordedCase(case.operator, case.description, program, inputs, as_array(y)))
    return recorded
