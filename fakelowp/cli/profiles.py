"""fakelowp profiles"""

from typing import Annotated

from typer import Argument, Option

from fakelowp._messages import printable

_FOOTNOTE = """
A device's own name runs a model in the dtypes that it declares. Add +tf32, as in
h100+tf32, for float32 products on the tf32 unit. `fakelowp profiles NAME` prints a
profile to edit, and with --evidence what each operator rests on."""


def profiles(
    name: Annotated[
        str | None, Argument(help="A profile to print as TOML, to edit and pass to --profile.")
    ] = None,
    evidence: Annotated[
        bool, Option("--evidence", help="Print what each of the profile's operators rests on.")
    ] = False,
) -> None:
    """List the built-in devices and their profiles, or print one profile."""
    from fakelowp.arithmetic.catalog import get_profile
    from fakelowp.arithmetic.profile_files import profile_to_toml

    if name and evidence:
        _print_evidence(name)
    elif name:
        print(profile_to_toml(get_profile(name), explained=True), end="")
    elif evidence:
        raise ValueError("--evidence needs a profile's name, as in: profiles h100 --evidence")
    else:
        _list_devices()


def _list_devices() -> None:
    """Plain lines: a table would fold the longest to fit the terminal."""
    from fakelowp.cli.common.devices import devices

    rows = [("device", "evidence", "for a float32 model, cast to a format")]
    rows += [(d.name, d.summary, " ".join(d.casting_profiles)) for d in devices()]
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    for device, summary, casting in rows:
        print(f"{device:{first}}  {summary:{second}}  {casting}".rstrip())
    print(_FOOTNOTE)


def _print_evidence(name: str) -> None:
    from fakelowp.arithmetic.catalog import get_profile
    from fakelowp.arithmetic.devices.evidence import MEANINGS
    from fakelowp.cli.common.devices import evidence_of
    from fakelowp.cli.common.display import print_table

    profile = get_profile(name)
    print(printable(f"{profile}: {profile.evidence or 'It states no evidence.'}"))
    if rows := evidence_of(profile):
        print()
        print_table(
            ["operators", "evidence", "note"],
            [(", ".join(r.operators).replace("*", "the others"), r.kind, r.note) for r in rows],
        )
        print()
    for kind in dict.fromkeys(row.kind for row in rows):
        print(f"{kind}: {MEANINGS[kind]}")
