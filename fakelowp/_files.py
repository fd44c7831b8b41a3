"""Files that users name: none is left half written, and no command writes over what it reads."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

_LFS_POINTER = b"version https://git-lfs."
# An output under one of these has to be of that kind. Any other name is the user's business.
_KNOWN_SUFFIXES = frozenset(
    {".bin", ".csv", ".golden", ".h5", ".htm", ".html", ".json", ".md", ".npy", ".npz", ".onnx"}
    | {".onnxtxt", ".pb", ".pbtxt", ".pdf", ".pkl", ".png", ".pt", ".pt2", ".pth", ".py", ".raw"}
    | {".safetensors", ".svg", ".textproto", ".toml", ".txt", ".yaml", ".yml"}
    | {".ckpt", ".gguf", ".gz", ".hdf5", ".hex", ".jpg", ".jsonl", ".mat", ".ort", ".parquet"}
    | {".pickle", ".prototxt", ".tar", ".tflite", ".tsv", ".xlsx", ".xml", ".zip"}
)
# Other names that are true of a kind.
_ALSO_NAMED = {".golden": [".bin"], ".onnx": [".bin", ".pb"], ".html": [".htm"]}


class _Command(NamedTuple):
    inputs: list[Path]
    outputs: list[Path]


_command: ContextVar[_Command | None] = ContextVar("command", default=None)


@contextmanager
def one_command() -> Iterator[None]:
    """Within the block, a file is either read or written."""
    token = _command.set(_Command([], []))
    try:
        yield
    finally:
        _command.reset(token)


def checked_suffix(path: Path, *suffixes: str) -> Path:
    """Refuses an output that is named as another kind of file. `suffixes` name its own kind."""
    others = [other for suffix in suffixes for other in _ALSO_NAMED.get(suffix, ())]
    if path.suffix.lower() in _KNOWN_SUFFIXES.difference(suffixes, others):
        kind = " or ".join(suffixes) or "a folder"
        raise ValueError(f"{path} would be misnamed: it is saved as {kind}")
    return path


def claim_output(path: Path | None, *suffixes: str, makes_folder: bool = False) -> None:
    """Refuses a bad output before the work whose result would be lost. `suffixes` name its kind."""
    if path is None:
        return
    checked_suffix(path, *suffixes)
    if path.is_dir():
        raise _os_error(errno.EISDIR, path)
    if path.is_file() or not path.exists():  # A device or a pipe needs nothing of its folder.
        _check_folder(_target_of(path).parent, path, makes_folder)
    if command := _command.get():
        if path.resolve() in map(Path.resolve, command.outputs) and not path.is_char_device():
            raise ValueError(f"{path} is given for two outputs")
        command.outputs.append(path)


def claim_folder(folder: Path) -> None:
    """The same for a folder of outputs, which is made if it is missing."""
    if not folder.is_dir():
        checked_suffix(folder)
    _check_folder(_target_of(folder), folder, may_be_missing=True)


def _check_folder(folder: Path, output: Path, may_be_missing: bool) -> None:
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not nearest.is_dir():
        raise _os_error(errno.ENOTDIR, output)
    if nearest != folder and not may_be_missing:
        raise _os_error(errno.ENOENT, output)
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise _os_error(errno.EACCES, output)


def _target_of(path: Path) -> Path:
    """Where its links lead."""
    if (target := Path(os.path.realpath(path))).is_symlink():
        raise _os_error(errno.ELOOP, path)
    return target


def _os_error(code: int, path: Path) -> OSError:
    return OSError(code, os.strerror(code), str(path))


def note_input(path: Path) -> None:
    """Keeps the command from writing over this file."""
    if command := _command.get():
        _refuse_same_file(path, command.outputs)
        command.inputs.append(path)


def checked_input(path: Path, error: type[Exception], limit: int | None = None) -> Path:
    """To be called before a file is read. `limit` is in bytes."""
    note_input(path)
    if not path.is_file():  # A pipe can be read only once.
        return path
    if limit is not None and (size := path.stat().st_size) > limit:
        raise error(f"{path} has {size:,} bytes, and the limit for such a file is {limit:,}")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise error(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return path


def _refuse_same_file(path: Path, others: Collection[Path]) -> None:
    if any(other.is_file() and path.is_file() and path.samefile(other) for other in others):
        raise ValueError(f"{path} is both read and written; give the output another name")


def write_folder(
    folder: Path, files: Mapping[str, bytes | Iterable[bytes]], replaces: re.Pattern[str]
) -> None:
    """Writes `files`, by their paths in the folder. Other files whose paths match `replaces` are
    left from an earlier time, and go. If one of either cannot be touched, none is."""
    paths = [folder / name for name in files]
    earlier = [
        path
        for parent in {path.parent for path in paths}
        for path in parent.glob("*")
        if replaces.fullmatch(path.relative_to(folder).as_posix()) and path not in paths
    ]
    for path in *paths, *earlier:
        if path.is_dir():
            raise _os_error(errno.EISDIR, path)
        _refuse_input(path)
    for path, content in zip(paths, files.values(), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    for path in earlier:
        path.unlink()


def _refuse_input(path: Path) -> None:
    if (command := _command.get()) and path.exists():
        _refuse_same_file(path, command.inputs)


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """A kill or a full disk leaves whatever was at `path` whole. A file keeps its mode."""
    _refuse_input(path)
    parts = [content] if isinstance(content, bytes) else content
    target = _target_of(path)
    draft = target.with_name(f".fakelowp-{secrets.token_hex(8)}.tmp")
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            with path.open("wb") as stream:
                stream.writelines(parts)
            return
        with draft.open("xb") as file:
            if target.exists():  # Before any content, which may be private.
                shutil.copymode(target, draft)
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        if draft.exists():
            draft.unlink()
