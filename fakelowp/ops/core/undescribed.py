"""Where the real device would run a kernel that the profile does not describe."""

from contextvars import ContextVar

from fakelowp._messages import warn_at_caller
from fakelowp.errors import UndescribedKernelWarning

_reasons: ContextVar[list[str] | None] = ContextVar("undescribed", default=None)


class collecting_undescribed:
    """Within the block, each reason joins the list, and is warned of, once.

    It is entered for every eager operator, and a generator would take several times as long.
    """

    def __init__(self, reasons: list[str]) -> None:
        self._reasons = reasons

    def __enter__(self) -> None:
        self._token = _reasons.set(self._reasons)

    def __exit__(self, *error: object) -> None:
        _reasons.reset(self._token)


def note_undescribed(reason: str) -> None:
    reasons = _reasons.get()
    if reasons is not None:
        if reason in reasons:
            return
        reasons.append(reason)
    warn_at_caller(UndescribedKernelWarning(f"the result may differ from the device's: {reason}"))
