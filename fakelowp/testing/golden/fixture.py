"""What the pytest fixture `golden` hands to a test."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import ProfileLike
from fakelowp.arithmetic.per_node.selectors import Selectors, get_selects
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.backends import BackendLike
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.testing.golden.container import SUFFIX
from fakelowp.testing.golden.record import Golden, record_case

_HOW_TO_RECORD = "run pytest with --golden-update"


@dataclass
class GoldenFixture:
    stem: Path
    update: bool
    used: list[str] = field(default_factory=list)

    def __call__(
        self,
        model: ModelLike,
        feeds: Mapping[str, ArrayLike],
        *,
        profile: ProfileLike | None = None,
        backend: BackendLike = "native",
        keep_fp32: Selectors = (),
    ) -> list[Array]:
        """Runs the model, checks its outputs against this test's file, and returns them.

        A test's later calls use numbered files.
        """
        __tracebackhide__ = True
        number = f"+{len(self.used) + 1}" if self.used else ""
        path = Path(f"{self.stem}{number}{SUFFIX}")
        self.used.append(str(path))
        kept = get_selects(keep_fp32)
        record = partial(record_case, model, feeds, backend=backend, keep_fp32=kept)
        fresh, doubt = record(profile=profile)
        if doubt:
            raise AssertionError(f"inconclusive: {doubt}; {path} is neither recorded nor checked")
        if self.update:
            fresh.save(path)
        elif not path.exists():
            raise AssertionError(f"there is no golden file {path}; to record it, {_HOW_TO_RECORD}")
        stored = Golden.load(path)
        if _is_older_form(stored.profile, fresh.profile):
            fresh, _ = record(profile=stored.profile)
        if changed := _changes(fresh, stored):
            raise AssertionError(
                f"{path} differs in its {changed}; if that is meant, {_HOW_TO_RECORD}"
            )
        if not (replay := stored.compare(list(fresh.outputs.values()))):
            raise AssertionError(f"the outputs differ from {path}\n{replay}")
        return list(fresh.outputs.values())


def _is_older_form(stored: Profile | None, wanted: Profile | None) -> bool:
    """Whether `stored` is how format version 1 wrote `wanted`. Such a file keeps its meaning."""
    if not stored or not wanted or not stored.legacy or wanted.tf32 or wanted.rules:
        return False
    return stored == replace(wanted, units=())


def _arithmetic(golden: Golden) -> tuple[object, ...]:
    return golden.profile, golden.profile and golden.profile.legacy, golden.settings


def _changes(fresh: Golden, stored: Golden) -> str:
    """A model's producer and IR version change with onnx's releases, and do not count."""
    bare = Golden(b"", None, {}, {})
    same = {
        "graph": fresh.model.graph == stored.model.graph,
        "profile": _arithmetic(fresh) == _arithmetic(stored),
        "inputs": replace(bare, inputs=fresh.inputs).to_bytes()
        == replace(bare, inputs=stored.inputs).to_bytes(),
    }
    return " and ".join(part for part, equal in same.items() if not equal)
