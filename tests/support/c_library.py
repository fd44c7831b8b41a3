"""The C library through ctypes, and C programs that link it."""

import ctypes
import io
import json
import os
import re
import shlex
import subprocess
from contextlib import contextmanager, redirect_stdout
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.arithmetic.unit_text import value_to_text
from fakelowp.cli import main

OK, ARGUMENT, NAME, VALUE, MEMORY = range(5)


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@cache
def config(*options):
    with redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit, match=r"^0$"):
        main(["config", *options])
    return printed.getvalue().strip()


@cache
def library():
    loaded = ctypes.CDLL(config("--library"))
    loaded.fl_last_error.restype = loaded.fl_version.restype = c_char_p
    return loaded


def call(function, *arguments):
    """Arrays are passed as pointers to their data."""
    given = [c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else x for x in arguments]
    if status := getattr(library(), function)(*given):
        raise Refused(status, library().fl_last_error().decode(errors="replace"))


def constants(text):
    """The integers that the header or the package names FL_*."""
    found = re.findall(r"\b(FL_\w+) = (\d\w*|'h\w+)", text)
    return {name: int(value.replace("'h", "0x"), 0) for name, value in found}


def format_id(format):
    found = c_uint32()
    call("fl_format_by_name", value_to_text(format).encode(), byref(found))
    return found


def codes(x):
    return None if x is None else np.ascontiguousarray(x, np.uint32)


def convert(source, target, x, rounding=0, seed=0):
    x = codes(x)
    out, how = np.empty_like(x), (c_int(rounding), c_uint64(seed), c_size_t(x.size))
    call("fl_convert", format_id(source), format_id(target), *how, x, out)
    return out


def from_doubles(target, x, rounding=0, seed=0):
    x = np.ascontiguousarray(x, np.float64)
    out, how = np.empty(x.shape, np.uint32), (c_int(rounding), c_uint64(seed), c_size_t(x.size))
    call("fl_from_doubles", format_id(target), *how, x, out)
    return out


def to_doubles(source, x):
    x = codes(x)
    out = np.empty(x.shape)
    call("fl_to_doubles", format_id(source), c_size_t(x.size), x, out)
    return out


@contextmanager
def opened(text):
    unit = c_void_p()
    call("fl_unit_open", text.encode(), byref(unit))
    try:
        yield unit
    finally:
        library().fl_unit_close(unit)


def info(text):
    fields = np.zeros(6, np.uint32)
    with opened(text) as unit:
        call("fl_unit_get_info", unit, fields)
    return fields.tolist()


def mma(text, a, b, c=None, scales=()):
    (m, k), n = np.shape(a), np.shape(b)[1]
    d, sizes = np.empty((m, n), np.uint32), map(c_size_t, (m, n, k))
    with opened(text) as unit:
        arrays = map(codes, (a, b, *scales, c))
        call("fl_mma_scaled" if scales else "fl_mma", unit, *sizes, *arrays, d)
    return d


def name_of(arch, input, **options):
    """From the arguments of `fl.matrix_unit`."""
    return " ".join([f"{arch}-{input}", *(f"{key}={x}" for key, x in options.items() if x)])


def read_recording(path):
    """The unit's name; the codes of a, b, any scales, and c; and those of the results."""
    data = dict(np.load(path))
    meta = json.loads(str(data["meta"]))
    meta = {key: x for key, x in meta.items() if key not in ("gpu", "instruction", "source")}
    unit = fl.matrix_unit(**meta)
    # A tensor core ignores the low bits of a register that holds tf32.
    operands = [
        fl.to_bits(data[side], format, rounding="toward_zero")
        for side, format in zip("ab", unit.inputs, strict=True)
    ]
    if "scale_a" in data:
        operands += [fl.to_bits(np.abs(data[f"scale_{side}"]), unit.scale) for side in "ab"]
    c, d = (fl.to_bits(data[name], unit.output) for name in "cd")
    return name_of(**meta), [*operands, c[:, None]], d


def compile_c(source, program):
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    flags = shlex.split(config("--cflags", "--libs"))
    command = [
        os.environ.get("CC", "cc"),
        *strict,
        source,
        *flags,
        "-pthread",
        "-lm",
        "-o",
        program,
    ]
    subprocess.run(command, check=True)
    return program
