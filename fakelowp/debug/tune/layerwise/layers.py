"""A model's layers, the precisions that each can have, and the profile for a choice among them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.quantization.recipes import NO_RECIPE, Recipe, RecipeLike
from fakelowp.debug.tune.layerwise.patterns import (
    ModulePatterns,
    NodePatterns,
    Pattern,
    as_text,
    families,
)
from fakelowp.graph.dataflow import Call

FLOAT32 = "float32"
# Layers that differ from the profile, each with the position of its precision in `Layers.ladder`.
Choice: TypeAlias = frozenset[tuple[str, int]]
NOTHING = Choice()
EVERYTHING = Choice([("*", -1)])  # The baseline's arithmetic, also in layers that did not run.


class Change(NamedTuple):
    """One line of an answer."""

    pattern: Pattern
    text: str
    precision: RecipeLike


class Layers:
    """Attributes:
    ladder: The precisions above the profile's own, from the cheapest to float32.
    work, largest: Each layer's multiply-adds, and its largest magnitude.
    """

    def __init__(
        self,
        profile: Profile,
        calls: Sequence[Call],
        deployed: Sequence[Call],
        own_float32: Callable[[Collection[str]], list[Call]],
        recipes: Sequence[Recipe],
        by_module: bool,
    ) -> None:
        self._profile, self._own_float32, self._by_module = profile, own_float32, by_module
        computing = [call for call in (*calls, *deployed) if not call.moves]
        self._all = list(dict.fromkeys(call.layer for call in computing))
        self._operators = {call.op for call in computing}
        self.work, self.largest = Counter[str](), defaultdict[str, float](float)
        for call in calls:
            if not call.moves:
                self.work[call.layer] += call.work
                self.largest[call.layer] = max(self.largest[call.layer], call.largest)

        self.quantized = list(dict.fromkeys(call.layer for call in calls if call.recipe))
        in_use = {call.recipe for call in calls}
        finer = [recipe for recipe in recipes if recipe not in in_use]
        self.ladder: list[RecipeLike] = (
            [*finer, NO_RECIPE, FLOAT32] if self.quantized else [FLOAT32]
        )

        # Without any 16-bit tensor, a float32 operator may still be the device's tf32 product.
        are_all_float32 = all(call.is_float32 for call in deployed)
        self.candidates = list(
            dict.fromkeys(
                call.layer
                for call in deployed or calls
                if not (call.moves or call.is_kept)
                and (are_all_float32 or not call.is_float32 or (call.work and profile.tf32))
            )
        )
        self._float32_operators = defaultdict[str, set[str]](set)
        for call in deployed:
            if call.is_float32 and not call.moves:
                self._float32_operators[call.layer].add(call.op)
        self._all_families = self.families(self._all)
        patterns = ModulePatterns if by_module else NodePatterns
        self._of_layers = patterns(self._all)
        self._of_products = patterns(dict.fromkeys(c.layer for c in calls if _may_have_recipe(c)))
        self._of_own_operators = patterns(self._all, with_children=False)

    def families(self, layers: Collection[str]) -> list[list[str]]:
        return families(layers, self._all) if self._by_module else [[layer] for layer in layers]

    def share(self, layers: Collection[str]) -> float:
        """These layers' share of the multiply-adds."""
        return sum(self.work[layer] for layer in layers) / (self.work.total() or 1)

    def at(self, choice: Choice, precision: RecipeLike) -> set[str]:
        if choice == EVERYTHING:
            return set(self._all if precision == FLOAT32 else ())
        return {layer for layer, rung in choice if self.ladder[rung] == precision}

    def cost(self, choice: Choice) -> float:
        """Each rung counts as much as the one below it. Layers without products count a little."""
        if choice == EVERYTHING:
            return math.inf
        return sum((rung + 1) * (self.work[layer] + 1) for layer, rung in choice)

    def has_recipe(self, choice: Choice) -> bool:
        plain = self.at(choice, FLOAT32) | self.at(choice, NO_RECIPE)
        return not plain.issuperset(self.quantized)

    def changes(self, choice: Choice) -> list[Change]:
        if choice == EVERYTHING:
            return [Change(Pattern("module", "*"), "*", FLOAT32)]
        return [
            Change(pattern, as_text(pattern, self._operators), precision)
            for precision in self.ladder
            for patterns in [self._of_layers if precision == FLOAT32 else self._of_products]
            for pattern in patterns.cover(self.at(choice, precision))
        ]

    def own_float32(self, choice: Choice) -> list[Select]:
        """What the model's own code has in float32, where rules have to say so."""
        operators, kept = defaultdict(set), self.at(choice, FLOAT32)
        for call in self._own_float32(kept):
            operators[call.layer].add(call.op)
        for family in self._all_families if self._by_module else ():  # For shorter selectors.
            shared = set[str]().union(*(operators.get(layer, ()) for layer in family))
            for layer in family:
                if names := shared & self._float32_operators[layer]:
                    operators[layer] = names
        alike = defaultdict(list)
        for layer, names in operators.items():
            if layer not in kept:
                alike[tuple(sorted(names))].append(layer)
        return [
            pattern.select(op=names)
            for names, layers in alike.items()
            for pattern in self._of_own_operators.cover(layers)
        ]

    def profile(self, choice: Choice) -> Profile:
        rules = [
            *map(_rule_for, self.changes(choice)),
            # A graph may lack some of these, having computed them ahead.
            *(replace(Rule.keep_fp32(where), optional=True) for where in self.own_float32(choice)),
        ]
        return tuned(self._profile, rules)


def _may_have_recipe(call: Call) -> bool:
    """Attention's products have no weight, so a pattern for a recipe may as well cover them."""
    return bool(call.recipe or (call.work and "attention" not in call.op.lower()))


def tuned(profile: Profile, rules: Sequence[Rule]) -> Profile:
    name = f"{profile.name.removesuffix('-tuned')}-tuned"
    return replace(profile, name=name).with_rules(*rules) if rules else profile


def _rule_for(change: Change) -> Rule:
    pattern, _, precision = change
    if precision == FLOAT32:
        return Rule.keep_fp32(pattern.select())
    if not isinstance(precision, Recipe):
        return Rule(pattern.select(), recipe=NO_RECIPE)
    phase = None if precision.trains else "forward"
    return Rule(pattern.select(weight=True, phase=phase), recipe=precision)
