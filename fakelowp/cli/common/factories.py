"""A MODEL that the command line names as module:factory."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fakelowp._batches import is_module
from fakelowp._messages import one_line
from fakelowp.cli.common.plugins import note_sources
from fakelowp.errors import FakelowpError, ModelError

_FACTORY = re.compile(r"(?P<where>[\w.]+|.+\.py):(?P<function>[^\W\d][\w.]*)")


def is_factory(model: Path | None) -> bool:
    """A file of that name goes first."""
    return model is not None and bool(_FACTORY.fullmatch(str(model))) and not model.exists()


def call_factory(model: Path) -> tuple[Any, list[Any]]:
    """The module, and its batches of inputs."""
    where, _, function = str(model).rpartition(":")
    sys.path.append(os.getcwd())
    if where.endswith(".py"):
        sys.path.insert(0, str(Path(where).resolve(strict=True).parent))
        where = Path(where).stem
    with blaming_factory(model):
        made = resolve_name(f"{where}:{function}")()
    note_sources()
    if not (isinstance(made, tuple | list) and len(made) == 2 and is_module(made[0])):
        parts = made if isinstance(made, tuple | list) else [made]
        raise ModelError(
            f"{model} must return a torch.nn.Module and its inputs,"
            f" not {', '.join(type(part).__name__ for part in parts) or 'nothing'}"
        )
    from fakelowp.torch.observers import listed_batches

    return made[0], listed_batches(made[1])


@contextmanager
def blaming_factory(model: Path) -> Iterator[None]:
    """Neither an exit status nor a `print` in the user's code may pass for the command's own."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except FakelowpError:
        raise
    except (Exception, SystemExit) as error:
        raise ModelError(f"{model}: {type(error).__name__}: {one_line(error)}") from error
