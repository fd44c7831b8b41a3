"""fakelowp profiles"""

from typing import Annotated

from typer import Argument


def profiles(
    name: Annotated[
        str | None, Argument(help="A profile to print as TOML, to edit and pass to --profile.")
    ] = None,
) -> None:
    """List the built-in profiles with their evidence, or print one."""
    from fakelowp.arithmetic.catalog import PROFILES, get_profile
    from fakelowp.arithmetic.profile_files import profile_to_toml
    from fakelowp.cli.common.display import print_table

    if name:
        print(profile_to_toml(get_profile(name), explained=True), end="")
    else:
        print_table(
            ["profile", "storage", "evidence"],
            [
                (p.name, "as declared" if p.dtypes == "declared" else p.storage, p.evidence)
                for p in PROFILES.values()
            ],
        )
