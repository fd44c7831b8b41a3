"""`probe_device`: builds a profile from the bottom up, and then checks it operator by operator.

Each step uses the plainest operators that show one part of the arithmetic, and takes the earlier
parts as known: conversions, then products, functions, division, sums, variance and attention. No
step is trusted. The verdict comes from fresh cases at the end, on which a Session under the
finished profile must give the device's bits.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fakelowp._batches import Progress
from fakelowp._messages import one_line
from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.fields import whole_number
from fakelowp.arithmetic.formats import (
    BF16,
    FP16,
    HALF_DTYPE_OF,
    TF32,
    Format,
    FormatLike,
    get_format,
)
from fakelowp.arithmetic.functions import CODES, Table
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.units import Chain
from fakelowp.debug.probe.device import fields, products
from fakelowp.debug.probe.device.cases import FUNCTIONS, NORMS, PRODUCTS, SUMS, ProbeDrawer
from fakelowp.debug.probe.device.fields import Answer, Choices, misses
from fakelowp.debug.probe.device.result import DeviceIdentification
from fakelowp.debug.probe.device.sums import with_sums
from fakelowp.debug.probe.identification import Identification, sizes_of
from fakelowp.debug.probe.orders.schedules import NoOrderError
from fakelowp.debug.probe.targets import Device
from fakelowp.errors import BackendError, Unsupported
from fakelowp.graph.backends import BackendLike, get_backend
from fakelowp.kernels import native
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.testing.generate.drawing.case import Case

# These decimal digits tell a format's values apart, and keep a profile's file short.
_DIGITS = {FP16: 5, BF16: 4}
_MANY_ROWS = 2048  # One bf16 quotient in about 100,000 shows a reciprocal.


@ieee_defaults
def probe_device(
    backend: BackendLike, storage: FormatLike, *, seed: int = 0, progress: Progress | None = None
) -> DeviceIdentification:
    """Works out a backend's profile from whichever operators it supports.

    Args:
        backend: A backend, or its name. It gets float32 models of one node, under the plainest
            profile for `storage`, which it is free to ignore.
        storage: The format that the device keeps its tensors in.
        seed: Decides the inputs.
        progress: `progress(name, done, total)` is called before each step.

    Returns:
        A `DeviceIdentification`: the profile, the operators on which it was checked, and what
        stayed unknown.

    Example: `fl.probe_device(my_backend, storage="bf16").save("chip.toml")`.
    """
    format = get_format(storage)
    rng = np.random.default_rng(whole_number("seed", seed, 0, 2**64 - 1))
    prober = _Prober(Device(get_backend(backend), format, format), ProbeDrawer(rng, format))
    steps = {
        "loads and stores": prober.find_conversions,
        "products": prober.find_product,
        "functions": prober.find_functions,
        "division": prober.find_division,
        "sums": prober.find_sums,
        "softmax": prober.find_division_in_softmax,
        "variance": prober.find_variance,
        "attention": prober.find_attention,
        "exceptions": prober.find_exceptions,
    }
    for done, (name, step) in enumerate(steps.items()):
        if progress:
            progress(name, done, len(steps))
        step()
    return prober.checked()


class _Prober:
    """Each step refines `_profile`, or notes in `_unknown` why it cannot."""

    def __init__(self, device: Device, draw: ProbeDrawer) -> None:
        self._device, self._draw, self._storage = device, draw, draw.storage
        self._profile = Profile("probed", draw.storage, Chain(draw.storage))
        self._unknown: dict[str, str] = {}
        self._product: Identification | None = None
        self._knows_conversions = False
        cases = draw.checks()
        self._errors: dict[str, BackendError] = {}
        self._answers = {name: x for name in cases if (x := self._ask(cases[name]))}
        if self._errors and not self._answers:
            raise next(iter(self._errors.values()))
        if not self._answers:
            raise Unsupported(
                f"the backend {device.backend.name!r} supports none of the operators that"
                f" probe_device knows, under {device.plain}: {', '.join(cases)}"
            )

    def _ask(self, cases: Iterable[Case]) -> list[Answer]:
        """A young backend may fail on one form of an operator. That is reported at the end."""
        answers = []
        for case in filter(self._device.supports, cases):
            try:
                answers.append(Answer(case, self._device.run(case)))
            except BackendError as error:
                self._errors.setdefault(case.nodes[0].op_type, error)
        return answers

    def _supported(self, op_types: Iterable[str]) -> list[str]:
        return [name for name in op_types if name in self._answers]

    def _answers_of(self, op_types: Iterable[str]) -> list[Answer]:
        return [answer for name in self._supported(op_types) for answer in self._answers[name]]

    def _settle(self, groups: Sequence[Choices], answers: Sequence[Answer], source: str) -> bool:
        """Gives these fields the values that explain the answers, which come from `source`."""
        names = [name for group in groups for name in group]
        if not answers:
            self._unknown |= dict.fromkeys(names, f"the backend does not support {source}")
            return False
        best, wrong = fields.improved(self._profile, groups, lambda x: misses(x, answers))
        # If only overflows and zeros are left, the final check says so.
        if wrong and misses(best, answers, "in_range"):
            self._unknown |= dict.fromkeys(names, f"no value explains {source}")
            return False
        self._profile = best
        for name in fields.undecided(best, groups, answers):
            self._unknown[name] = f"more than one value explains {source}"
        return True

    def find_conversions(self) -> None:
        results = [answer.result for answer in self._answers_of(self._answers)]
        in_range = np.concatenate([x[np.abs(x) <= self._storage.max] for x in results])
        if (native.round(in_range, Conversion(self._storage)) != in_range).any():
            self._unknown["storage"] = f"some results are not values of {self._storage}"
        if answers := self._answers_of(["Mul", "Add", "Sub"]):
            groups = fields.conversion_choices(self._storage)
            self._knows_conversions = self._settle(groups, answers, "Mul, Add or Sub")

    def find_product(self) -> None:
        op_types = self._supported(PRODUCTS)
        if not op_types:
            reason = "the backend does not support Gemm, MatMul or Conv"
            self._unknown |= dict.fromkeys(["unit", "products", "bias"], reason)
        else:
            self._find_product_through(op_types[0])
        if not self._supported(["Mul", "Add", "Sub"]):
            # A product of single terms, or a sum of two, shows the conversions too.
            if self._product and self._product.profile:
                cases, source = self._draw.single_products(op_types[0]), op_types[0]
            else:
                cases, source = self._draw.pairs("ReduceSum"), "Mul, Add, Sub or ReduceSum"
            self._settle(fields.conversion_choices(self._storage), self._ask(cases), source)

    def _find_product_through(self, op_type: str) -> None:
        device, rng = self._device, self._draw.rng
        found = self._product = products.identify_product(device, op_type, self._profile, rng)
        if found.profile is None:
            self._unknown |= dict.fromkeys(
                ["unit", "products", "bias"], f"{op_type}: {found.reason}"
            )
            return
        self._profile = products.with_product(self._profile, found.profile, self._knows_conversions)
        if op_type != "Gemm":
            self._unknown["bias"] = "the backend does not support Gemm"
        if found.exceptions:
            self._unknown["shapes"] = f"products differ for {sizes_of(found.exceptions)}"
        if x := found.caveat:
            self._unknown["extreme products"] = (
                f"one gives {x.found}, and the profile {x.predicted}"
            )
        if self._profile.unit.input == TF32:
            singles = self._ask(self._draw._replace(storage=TF32).single_products(op_type)[:1])
            self._settle([fields.TF32_ROUNDING], singles, op_type)
        fed, constant = (self._ask(self._draw.products(op_type, x)) for x in ([], [1]))
        if misses(self._profile, constant) and not misses(self._profile, fed):
            again = products.identify_product(device, op_type, self._profile, rng, constants=[1])
            if again.profile:
                self._profile = products.with_product_of_weights(self._profile, again.profile)

    def find_functions(self) -> None:
        """A function that is not the accurate one becomes a table of all its results."""
        is_within_bf16 = self._storage.mantissa_bits <= BF16.mantissa_bits
        key = FP16 if self._storage == FP16 else BF16 if is_within_bf16 else None
        x = _every_value(key) if key else self._draw.of_every_kind()
        for name, make in FUNCTIONS.items():
            case = make(x)
            if not (answers := self._ask([case])):
                self._unknown[name] = "the backend has no operator for it"
            elif not misses(self._profile, answers):
                continue
            elif key is None:
                self._unknown[name] = (
                    f"it is not the accurate one, and {self._storage} has no table"
                )
            else:
                values = [float(f"{y:.{_DIGITS[key]}g}") for y in answers[0].result.tolist()]
                table = Table(key=key, format=key, values=tuple(values))
                functions: Any = dict(self._profile.functions) | {name: table}
                self._profile = replace(self._profile, functions=functions)

    def find_division(self) -> None:
        answers = self._answers_of(["Div"]) + self._ask(self._draw.quotients())
        self._settle([fields.DIVIDE], answers, "Div")

    def find_division_in_softmax(self) -> None:
        """Two narrow operands may never show how they are divided, where a wide sum does."""
        if "divide" not in self._unknown or not self._supported(["Softmax"]):
            return
        answers = self._answers_of(["Div"]) + self._ask(self._draw.rows("Softmax", _MANY_ROWS))
        best, wrong = fields.improved(self._profile, [fields.DIVIDE], lambda x: misses(x, answers))
        if not wrong and not fields.undecided(best, [fields.DIVIDE], answers):
            self._profile = best
            del self._unknown["divide"]

    def find_sums(self) -> None:
        if not (op_types := self._supported(SUMS)):
            self._unknown["sums"] = f"the backend supports none of {', '.join(SUMS)}"
            return

        def reduce(x: Array) -> Array:
            return self._device.run(SUMS[op_types[0]](x)).ravel()

        try:
            self._profile = with_sums(self._profile, reduce, op_types[0] != "ReduceSum", self._draw)
        except NoOrderError as error:
            self._unknown["sums"] = f"{op_types[0]}: {error}"

    def find_variance(self) -> None:
        self._settle([fields.VARIANCE], self._answers_of(NORMS), " or ".join(NORMS))

    def find_attention(self) -> None:
        if not (answers := self._answers_of(["Attention"])):
            self._unknown["attention"] = "the backend does not support Attention"
            return
        best, wrong = fields.improved(
            self._profile.attention,
            fields.attention_choices(self._storage),
            lambda x: misses(replace(self._profile, attention=x), answers),
        )
        if wrong:
            self._unknown["attention"] = "no setting of fl.Attention explains it"
        else:
            self._profile = replace(self._profile, attention=best)

    def find_exceptions(self) -> None:
        """An operator that the profile misses gets a rule, if one explains it entirely. A softmax
        may have an accurate exp beside an Exp that is coarse, for one."""
        for op_type, answers in self._answers.items():
            if not misses(self._profile, answers):
                continue
            if rule := fields.exception(self._profile, op_type, answers):
                self._profile = self._profile.with_rules(rule)

    def checked(self) -> DeviceIdentification:
        cases, agreed, faults = self._draw.checks(), {}, {}
        for op_type in self._answers:
            answers = self._ask(cases[op_type])
            size = sum(answer.result.size for answer in answers)
            if not (wrong := misses(self._profile, answers)):
                agreed[op_type] = size
                continue
            faults[op_type] = f"{wrong} of {size} fresh results differ"
            if not misses(self._profile, answers, "values"):
                faults[op_type] += ", all in the sign of a zero"
            elif not misses(self._profile, answers, "in_range"):
                faults[op_type] += ", all of which overflow or are zero"
        faults |= {op_type: one_line(error) for op_type, error in self._errors.items()}
        agreed = {op_type: size for op_type, size in agreed.items() if op_type not in faults}
        self._unknown |= faults
        operators = ", ".join(agreed) or "no operator"
        evidence = [f"Probed: gave the device's bits on fresh cases of {operators}."]
        evidence += [f"Unknown: {', '.join(self._unknown)}."] if self._unknown else []
        profile = replace(self._profile, evidence=" ".join(evidence))
        return DeviceIdentification(profile, self._unknown, agreed, tuple(faults), self._product)


def _every_value(format: Format) -> Array:
    return np.arange(CODES, dtype=np.uint16).view(HALF_DTYPE_OF[format]).astype(np.float32)
