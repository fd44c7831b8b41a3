"""fakelowp profiles"""

from itertools import groupby
from typing import Annotated

from typer import Argument


def profiles(
    name: Annotated[
        str | None, Argument(help="A profile to print as TOML, to edit and pass to --profile.")
    ] = None,
) -> None:
    """List the built-in profiles with their evidence, or print one."""
    from fakelowp.arithmetic.catalog import get_profile
    from fakelowp.arithmetic.profile_files import profile_to_toml

    if name:
        print(profile_to_toml(get_profile(name), explained=True), end="")
    else:
        _list_profiles()


def _list_profiles() -> None:
    from fakelowp.arithmetic.catalog import PROFILES
    from fakelowp.cli.common.display import print_table

    print("What does this model, with the dtypes that it declares, give on the device?\n")
    print_table(
        ["profile", "matrix units"],
        [
            (p.name, ", ".join(format.name for format, _ in p.units) or "none")
            for p in PROFILES.values()
            if p.dtypes == "declared"
        ],
    )
    print(
        "\nA unit has the evidence of <gpu>-<format> below; all else is a definition."
        "\nFloat32 products take the tf32 unit only under <gpu>+tf32, such as h100+tf32."
        "\n\nWhat if this float32 model were cast to a format?\n"
    )
    casting = (p for p in PROFILES.values() if p.dtypes != "declared")
    groups = [list(group) for _, group in groupby(casting, lambda p: p.evidence)]
    print_table(
        ["profile", "storage", "evidence"],
        [
            (
                "\n".join(p.name for p in group),
                "\n".join(p.storage.name for p in group),
                group[0].evidence,
            )
            for group in groups
        ],
    )
