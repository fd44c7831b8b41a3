"""The base class of Caffe2's fakelowp tests, and its golden-file checks."""

import argparse
import inspect
import sys
import unittest
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hypothesis
import numpy as np

from fakelowp._files import write_atomically
from fakelowp.caffe2._engine.blobs import Message
from fakelowp.caffe2._engine.goldens import record_operator, rerun, stored_operator
from fakelowp.caffe2._engine.operators.factory import OPERATOR_TYPES
from fakelowp.caffe2.python.hypothesis_test_util import HypothesisTestCase
from fakelowp.testing.golden.container import SUFFIX
from fakelowp.testing.golden.record import Golden

DATA_DIR = str(Path(__file__).with_name("data"))

# Flags, and the settings of argparse for each.
OPTIONS: dict[tuple[str, ...], dict[str, Any]] = {
    ("-G", "--generate-serialized"): {
        "dest": "generate",
        "action": "store_true",
        "help": "write golden files",
    },
    ("-O", "--output"): {
        "dest": "output",
        "default": None,
        "help": "the folder of the golden files",
    },
    ("-D", "--disable-serialized_check", "--disable-serialized-check"): {
        "dest": "disable",
        "action": "store_true",
        "help": "skip golden files",
    },
    ("-C", "--disable-gen-coverage"): {
        "dest": "no_coverage",
        "action": "store_true",
        "help": "write no coverage list",
    },
}
chosen = argparse.Namespace(generate=False, output=None, disable=False, no_coverage=False)


def given(*strategies: Any, **named: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Runs the test on one example twice: with `should_serialize`, and then without."""

    def decorate(test: Callable[..., None]) -> Callable[..., None]:
        earlier = getattr(test, "_hypothesis_internal_use_settings", None)

        def body(*args: Any, **kwargs: Any) -> None:
            test(*args, **kwargs)

        body.__signature__ = inspect.signature(test)  # type: ignore[attr-defined]
        body.__name__ = test.__name__
        checks = [hypothesis.HealthCheck.differing_executors, hypothesis.HealthCheck.too_slow]
        once = hypothesis.settings(earlier, max_examples=1, suppress_health_check=checks)
        drawn: Any = hypothesis.given(*strategies, **named)
        example = hypothesis.seed(0)(once(drawn(body)))

        def twice(self: "SerializedTestCase") -> None:
            for self.should_serialize in True, False:
                example(self)

        twice.__name__, twice.__doc__ = test.__name__, test.__doc__
        vars(twice).update({k: v for k, v in vars(test).items() if "hypothesis" not in k})  # Marks.
        return twice

    return decorate


class SerializedTestCase(HypothesisTestCase):
    should_serialize = False
    _golden_update = False

    def get_output_dir(self) -> str:
        if chosen.output or Path(DATA_DIR, "operator_test").is_dir():
            return str(Path(chosen.output or DATA_DIR, "operator_test"))
        return str(Path.cwd().joinpath(*__name__.split(".")[:-1], "data", "operator_test"))

    def get_output_filename(self) -> str:
        return f"{Path(inspect.getfile(type(self))).stem}.{self.id().rpartition('.')[2]}"

    @contextmanager
    def set_disable_serialized_check(self, val: bool) -> Iterator[None]:
        before, chosen.disable = chosen.disable, val
        try:
            yield
        finally:
            chosen.disable = before

    def _after_reference_check(
        self, op: Message, inputs: Sequence[Any], rtol: float, atol: float
    ) -> None:
        if not self.should_serialize or chosen.disable:
            return
        path = Path(self.get_output_dir(), self.get_output_filename() + SUFFIX)
        fresh = record_operator(op, inputs)
        if chosen.generate or self._golden_update:
            fresh.save(path)
            if not chosen.no_coverage:
                _write_coverage(path.parent)
            return
        if not path.exists():
            raise FileNotFoundError(
                f"there is no golden file {path}; to record it, pass -G,"
                " or --golden-update to pytest"
            )
        stored = Golden.load(path)
        same_inputs = list(stored.inputs) == list(fresh.inputs) and all(
            np.array_equal(x, fresh.inputs[name], equal_nan=True)
            for name, x in stored.inputs.items()
        )
        results = fresh.outputs.values() if same_inputs else rerun(stored)
        for found, (name, wanted) in zip(results, stored.outputs.items(), strict=True):
            np.testing.assert_allclose(
                found, wanted, rtol, atol, err_msg=f"{name!r} in {path}", strict=True
            )

    def run(self, result: Any = None) -> Any:
        # Under pytest, the result is the test's item.
        config = getattr(result, "config", None)
        self._golden_update = bool(config and config.getoption("golden_update", False))
        return super().run(result)


def _write_coverage(folder: Path) -> None:
    covered = {stored_operator(Golden.load(path)).type for path in folder.glob(f"*{SUFFIX}")}
    lines = ["# Serialized test coverage"]
    for title, names in ("With", covered), ("Without", OPERATOR_TYPES - covered):
        lines += [
            "",
            f"## {title} a golden file: {len(names)}",
            "",
            *(f"- {name}" for name in sorted(names)),
        ]
    content = "\n".join([*lines, ""]).encode()
    write_atomically(folder.with_name("SerializedTestCoverage.md"), content)


def testWithArgs() -> None:
    """`unittest.main()`, with the options for golden files."""
    parser = argparse.ArgumentParser()
    for flags, settings in OPTIONS.items():
        parser.add_argument(*flags, **settings)
    _, rest = parser.parse_known_args(namespace=chosen)
    unittest.main(argv=[sys.argv[0], *rest])
