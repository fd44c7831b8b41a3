"""Writing files without ever leaving half of one."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """A kill or a full disk leaves whatever was at `path` whole."""
    parts = [content] if isinstance(content, bytes) else content
    target = path.resolve()
    draft = target.with_name(f".fakelowp-{secrets.token_hex(8)}.tmp")
    try:
        if target.exists() and not target.is_file():  # A device or a pipe must not be replaced.
            with target.open("wb") as stream:
                stream.writelines(parts)
            return
        with draft.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        if draft.exists():
            draft.unlink()
