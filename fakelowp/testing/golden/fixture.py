"""What the pytest fixture `golden` hands to a test."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import ProfileLike
from fakelowp.graph.backends import BackendLike
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.testing.golden.container import SUFFIX
from fakelowp.testing.golden.record import Golden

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
        keep_fp32: Iterable[str] = (),
    ) -> list[Array]:
        """Runs the model, checks its outputs against this test's file, and returns them.

        A test's later calls use numbered files.
        """
        __tracebackhide__ = True
        path = Path(f"{self.stem}{f'+{len(self.used) + 1}' * bool(self.used)}{SUFFIX}")
        self.used.append(str(path))
        fresh = Golden.record(model, feeds, profile=profile, backend=backend, keep_fp32=keep_fp32)
        if self.update:
            fresh.save(path)
        elif not path.exists():
            raise AssertionError(f"there is no golden file {path}; to record it, {_HOW_TO_RECORD}")
        stored = Golden.load(path)
        if changed := _changes(fresh, stored):
            raise AssertionError(
                f"{path} differs in its {changed}; if that is meant, {_HOW_TO_RECORD}"
            )
        if not (replay := stored.compare(list(fresh.outputs.values()))):
            raise AssertionError(f"the outputs differ from {path}\n{replay}")
        return list(fresh.outputs.values())


def _changes(fresh: Golden, stored: Golden) -> str:
    """A model's producer and IR version change with onnx's releases, and do not count."""
    bare = Golden(b"", None, {}, {})
    same = {
        "graph": fresh.model.graph == stored.model.graph,
        "profile": (fresh.profile, fresh.settings) == (stored.profile, stored.settings),
        "inputs": replace(bare, inputs=fresh.inputs).to_bytes()
        == replace(bare, inputs=stored.inputs).to_bytes(),
    }
    return " and ".join(part for part, equal in same.items() if not equal)
