"""What is wrong with a profile, or worth saying of it, before any node runs."""

from fakelowp._messages import warn_at_caller
from fakelowp.arithmetic.functions import ACCURATE
from fakelowp.arithmetic.per_node.numerics import GENERAL
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.quantization.recipes import Recipe
from fakelowp.errors import DequantizedRecipeWarning, ProfileError
from fakelowp.ops.core.implementations.functions import registered_function
from fakelowp.ops.core.implementations.fusions import registered_fusion
from fakelowp.ops.core.implementations.operators import device_named


def check_names(profile: Profile) -> None:
    """Looks up all that the profile names, so that a mistake shows at once in any model."""
    sources: list[Profile | Rule] = [profile, *profile.rules]
    for source in sources:
        parts = source.recipe.parts if isinstance(source.recipe, Recipe) else []
        if lacking := [part for part in parts if profile.method_of(part).lacks_unit]:
            warn_at_caller(
                DequantizedRecipeWarning(
                    f"{profile} has no unit for {lacking[0]}, so the operands are dequantised"
                    " first, and then multiplied as usual"
                )
            )
        if source.operators and source.operators.lower() != GENERAL:
            device_named(source.operators)
        for _, definition in source.functions or ():
            if isinstance(definition, str) and definition != ACCURATE:
                registered_function(definition)
    for name in profile.fusions:
        registered_fusion(name)
    if profile.operators != GENERAL:
        needed = device_named(profile.operators).storage
        if needed not in (None, profile.storage):
            raise ProfileError(
                f"operators = {profile.operators!r} needs storage {needed}, not {profile.storage}"
            )
