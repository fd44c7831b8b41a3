"""One guess at a whole product: what it gives, and the profile that says the same."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from fakelowp._types import Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion, Flush
from fakelowp.arithmetic.orders import SEQUENTIAL, Blocks, Order
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.units import Unit
from fakelowp.debug.probe.orders.schedules import ONE_CHAIN, Schedule, order_at
from fakelowp.kernels import native

# c starts the sum; or joins it in float32, before the store; or joins the stored product, and is
# then stored again or not; or there is no c.
Joining = Literal["accumulator", "epilogue", "stored", "stored_float32", "absent"]
Axis = Literal["rows", "columns"]


class Shape(NamedTuple):
    """M, K and N of a product."""

    rows: int
    length: int
    columns: int

    def __str__(self) -> str:
        return f"{self.rows} x {self.length} x {self.columns}"


class SizeRange(NamedTuple):
    """Products whose size along `axis` is `bound` or more, or else `bound` or less."""

    axis: Axis
    bound: int
    or_more: bool
    schedule: Schedule

    def holds(self, shape: Shape) -> bool:
        size: int = getattr(shape, self.axis)
        return size >= self.bound if self.or_more else size <= self.bound

    def rules(self) -> Iterator[Rule]:
        sizes = f"{self.bound}.." if self.or_more else f"..{self.bound}"
        for shortest, order in self.schedule:
            where: dict[str, Any] = {
                self.axis: sizes,
                "length": f"{shortest}.." if shortest else None,
            }
            yield Rule(Select(**where), products=order)


class Candidate(NamedTuple):
    """Of the `regions` that hold a shape, the last replaces `schedule` there."""

    unit: Unit
    store: Conversion
    joining: Joining
    schedule: Schedule = ONE_CHAIN
    load_flush: Flush = "none"
    regions: tuple[SizeRange, ...] = ()

    def order_for(self, shape: Shape) -> Order:
        holding = (region.schedule for region in reversed(self.regions) if region.holds(shape))
        return order_at(next(holding, self.schedule), shape.length)

    def predict(self, a: Floats, b: Floats, c: Floats, shape: Shape) -> Floats:
        """Some outputs of a product of this shape."""
        unit, order = self.unit, self.order_for(shape)
        read = Conversion(unit.input, flush=self.load_flush)
        if self.load_flush != "none":
            c = native.round(c, Conversion(self.store.format, flush=self.load_flush))
        starts = self.joining == "accumulator"
        start = native.round(c, Conversion(unit.output)) if starts else None
        write = TO_FP32 if self.joining == "epilogue" else self.store
        walks = None if order == SEQUENTIAL else order
        d: Floats = native.dot(a, b, start, unit, (read, read), write, order=walks)
        if starts or self.joining == "absent":
            return d
        with np.errstate(all="ignore"):
            d = d + c
        return d if self.joining == "stored_float32" else native.round(d, self.store)

    def profile(self, evidence: str = "") -> Profile:
        (_, order), *later = self.schedule
        rules = [Rule(Select(length=f"{shortest}.."), products=x) for shortest, x in later]
        profile = Profile(
            "probed",
            self.store.format,
            self.unit,
            rules=(*rules, *(rule for region in self.regions for rule in region.rules())),
            saturate=self.store.saturate,
            load_flush=self.load_flush,
            store_rounding=self.store.rounding,
            store_flush=self.store.flush,
            products=order,
            bias="accumulator" if self.joining == "accumulator" else "epilogue",
            evidence=evidence,
        )
        is_restart = isinstance(order, Blocks) and not order.size % self.unit.block
        if isinstance(order, Blocks) and is_restart and order == self._restarting(order.size):
            return replace(profile, products=SEQUENTIAL, promotion_interval=order.size)
        return profile

    def _restarting(self, interval: int) -> Order:
        """What `promotion_interval` is short for. Its start counts only if c is one."""
        return Blocks(interval, start_joins="first" if self.joining == "accumulator" else "combine")
