"""Wording shared by error messages."""

import difflib
import html
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence

from fakelowp.errors import UnknownNameError

_LONGEST_LIST = 16
_STATUS_COLOURS = {"passed": "#1f8a43", "failed": "#b3122b", "inconclusive": "#c98a00"}
_NOT_THE_CALLER = "fakelowp", "torch", "contextlib", "numpy"


def listing(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_LONGEST_LIST]) or "(none)"
    hidden = len(names) - _LONGEST_LIST
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def unknown(kind: str, found: object, known: Iterable[str]) -> UnknownNameError:
    """The error for a name that is not among `known`, with the likeliest meant."""
    names = list(known)
    closest = difflib.get_close_matches(str(found), names, n=1)
    guess = f" (did you mean {closest[0]!r}?)" if closest else ""
    return UnknownNameError(f"unknown {kind} {found!r}{guess}; use one of: {listing(names)}")


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def printable(text: object) -> str:
    """Escapes control characters, so that a name can neither drive a terminal nor start a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def printable_lines(lines: Iterable[object]) -> str:
    return "\n".join(map(printable, lines))


def lines_of(*texts: object) -> list[str]:
    """The lines of several texts, in which every name has been made printable."""
    return [line for text in texts for line in str(text).split("\n")]


class ShownAsText:
    """Makes a notebook show a result as `print` does, beside a bar in the colour of its verdict."""

    def _repr_html_(self) -> str:
        colour = _STATUS_COLOURS.get(getattr(self, "status", ""), "gray")
        style = f"white-space: pre-wrap; border-left: 4px solid {colour}; padding-left: 10px"
        return f'<pre style="{style}">{html.escape(str(self))}</pre>'


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def warn_at_caller(warning: Warning) -> None:
    """Warns at the user's line, which lies beyond any number of PyTorch's frames and ours."""
    frames = traceback.walk_stack(sys._getframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    levels = (n for n, name in enumerate(packages, 1) if name not in _NOT_THE_CALLER)
    warnings.warn(warning, stacklevel=next(levels, 1))
