"""Caffe2's golden-file options for pytest. Load this with `-p`, or in `pytest_plugins`.

They are not part of fakelowp's own plugin, because other plugins also claim `--output`.
"""

from typing import Any

from fakelowp.caffe2.python.serialized_test.serialized_test_util import OPTIONS, chosen


def pytest_addoption(parser: Any) -> None:
    for flags, settings in OPTIONS.items():
        parser.addoption(*flags, **settings)


def pytest_configure(config: Any) -> None:
    vars(chosen).update({name: config.getoption(name) for name in vars(chosen)})
