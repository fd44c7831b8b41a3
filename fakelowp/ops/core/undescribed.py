"""Where the real device would run a kernel that the profile does not describe."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fakelowp._messages import warn_at_caller
from fakelowp.errors import UndescribedKernelWarning

_reasons: ContextVar[list[str] | None] = ContextVar("undescribed", default=None)


@contextmanager
def collecting_undescribed(reasons: list[str]) -> Iterator[None]:
    """Each reason joins the list, and is warned of, once."""
    token = _reasons.set(reasons)
    try:
        yield
    finally:
        _reasons.reset(token)


def note_undescribed(reason: str) -> None:
    reasons = _reasons.get()
    if reasons is not None:
        if reason in reasons:
            return
        reasons.append(reason)
    warn_at_caller(UndescribedKernelWarning(f"the result may differ from the device's: {reason}"))
