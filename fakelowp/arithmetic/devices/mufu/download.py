"""Fetches the table that the ptx-math project published. Only `fakelowp mufu download` does so."""

import re
from http.client import HTTPException
from urllib.request import urlopen

from fakelowp.arithmetic.devices.mufu.table import MufuOp, MufuTable
from fakelowp.errors import MufuTableError

_COMMIT = "0d6d4413e89101366c5b49d62c466e0567bef735"
HOME = f"https://raw.githubusercontent.com/pyxis-roc/ptx-math/{_COMMIT}/src/sassm/tables"
# Of the numbers, not of the files, so that a table from any source can be held against it.
PUBLISHED_DIGEST = "ab01cb31ab4b204b37562bb1fcb4d17dfe76802ecc62c6942c09ae11891e605b"

_FILES: dict[MufuOp, str] = {
    "ex2": "ex2_table.c",
    "rcp": "rcp_table.c",
    "rsq": "rsqrt_table.c",
    "sqrt": "sqrt_table.c",
    "lg2": "lg2_table.c",
    "sin": "sin_table.c",
}
_NUMBER = rb"\s*(0x[0-9a-f]+)[ul]*\s*"
_ROW = re.compile(rb"\{%s,%s,%s(?:,\s*)?\}" % (_NUMBER, _NUMBER, _NUMBER), re.IGNORECASE)
_LARGEST_FILE = 1 << 20
_TIMEOUT_SECONDS = 30


def download_table(folder_url: str) -> MufuTable:
    """`folder_url` is `HOME`, or a copy of that folder."""
    rows = {op: _rows_at(f"{folder_url.rstrip('/')}/{name}") for op, name in _FILES.items()}
    try:
        table = MufuTable(rows)
    except ValueError as error:
        raise MufuTableError(f"{folder_url} does not hold the MUFU table: {error}") from None
    if table.digest != PUBLISHED_DIGEST:
        raise MufuTableError(
            f"the numbers at {folder_url} are not the published MUFU table: their digest is"
            f" {table.digest}, not {PUBLISHED_DIGEST}"
        )
    return table


def _rows_at(url: str) -> list[list[int]]:
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            source = response.read(_LARGEST_FILE)
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise MufuTableError(f"cannot download {url}: {reason}") from None
    return [[int(number, 16) for number in row] for row in _ROW.findall(source)]


def describe(table: MufuTable) -> str:
    same = "equal to" if table.digest == PUBLISHED_DIGEST else "not equal to"
    return f"digest {table.digest[:16]}, {same} the published table"
