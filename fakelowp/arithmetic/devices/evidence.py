"""What each built-in device's claims rest on, operator by operator."""

from typing import Literal, NamedTuple

Kind = Literal["measured", "interpreted", "emulator", "definition", "undescribed"]

MEANINGS: dict[Kind, str] = {
    "measured": "equal to the hardware's own outputs",
    "interpreted": "equal to the device's machine code, run without the hardware",
    "emulator": "equal to another emulator",
    "definition": "fakelowp's general rule, which claims no device",
    "undescribed": "the real stack runs a kernel that the profile lacks",
}


class Evidence(NamedTuple):
    operators: tuple[str, ...]
    kind: Kind
    note: str = ""


# By profile. Its `evidence` is the summary.
BY_OPERATOR: dict[str, tuple[Evidence, ...]] = {}
