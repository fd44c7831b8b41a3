"""What low-precision training carries from one operator to the next, in an object of the caller's.

Random bits come from a hash of the seed, the step, and the rounding's number within that step; the
kernels then mix in each element's index. A Session counts for each node by itself. PyTorch's calls
have no names, so all of theirs are counted in the order in which they run.
"""

import hashlib
import math
import secrets
import threading
from collections import Counter
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from fakelowp.arithmetic.fields import real_number, whole_number
from fakelowp.arithmetic.per_node.selectors import NodeLabels

_LARGEST = (1 << 64) - 1
_counting = threading.Lock()  # Threads may share a Session, and so a state.


class TrainingState:
    """The seed and the step of random bits, and the histories of delayed scaling.

    `emulate`, `Session.run` and torch.compile's options take one as `state`. Call `advance` after
    each step of the optimizer.

    Args:
        seed: Of the random bits.
        step: The number of steps so far.
        amax_history: For each operand that has a delayed scale, its largest magnitudes in the last
            steps, oldest first.

    Example: `fl.TrainingState(**state.state_dict())` resumes where `state` was.
    """

    def __init__(
        self, seed: int = 0, step: int = 0, amax_history: Mapping[str, Any] | None = None
    ) -> None:
        self._seed = whole_number("seed", seed, 0, _LARGEST)
        self._step = whole_number("step", step, 0, _LARGEST)
        self.amax_history = _checked_history({} if amax_history is None else amax_history)
        self._counts = Counter[str]()
        self._next_history: dict[str, list[float]] = {}

    @property
    def seed(self) -> int:
        """What all random bits derive from."""
        return self._seed

    @property
    def step(self) -> int:
        """The number of the current step."""
        return self._step

    def advance(self) -> None:
        """Begins the next step, whose delayed scales take in the magnitudes of this one."""
        self._step += 1
        self.amax_history.update(self._next_history)
        self._next_history.clear()
        self._counts.clear()

    def state_dict(self) -> dict[str, Any]:
        """The arguments that start this step again, as plain numbers and lists."""
        history = {name: list(values) for name, values in self.amax_history.items()}
        return {"seed": self._seed, "step": self._step, "amax_history": history}

    def __repr__(self) -> str:
        return f"TrainingState(seed={self._seed}, step={self._step})"

    def _count(self, name: str) -> int:
        with _counting:
            self._counts[name] += 1
            return self._counts[name] - 1

    def _numbered(self, name: str) -> str:
        return f"{name}#{self._count(name)}"


def _checked_history(given: object) -> dict[str, list[float]]:
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and isinstance(values, list | tuple) for name, values in given.items()
    ):
        raise TypeError("amax_history must map names to lists of numbers")
    history = {name: [real_number("an amax", x) for x in values] for name, values in given.items()}
    for name, values in history.items():
        if not all(0 <= x < math.inf for x in values):
            raise ValueError(f"amax_history[{name!r}] has a negative or non-finite entry")
    return history


def checked_state(state: object) -> TrainingState:
    """The state as it was given, or a new one for None."""
    if state is not None and not isinstance(state, TrainingState):
        raise TypeError(f"state must be an fl.TrainingState, not {state!r}")
    return state or TrainingState()


class Run(NamedTuple):
    """`module` is that of an eager operator, whose plan may have been made for another.
    `is_seeded` says that the caller has given the state."""

    state: TrainingState
    is_pytorch: bool = False
    module: str | None = None
    is_seeded: bool = False


_run: ContextVar[Run | None] = ContextVar("run", default=None)


class running:
    """Within the block, operators use this run's state. With None they have none, and each
    rounding is as the first of step 0."""

    def __init__(self, run: Run | None) -> None:
        self._run = run

    def __enter__(self) -> None:
        self._token = _run.set(self._run)

    def __exit__(self, *error: object) -> None:
        _run.reset(self._token)


def session_run(state: TrainingState | None) -> Run:
    """torch.compile's Sessions belong to the run around them."""
    around = _run.get()
    if state is None and around and around.is_pytorch:
        return around
    return Run(checked_state(state), is_seeded=state is not None)


def current_run() -> Run:
    """The run that is going on, or else a new one."""
    return _run.get() or Run(TrainingState())


def _hashed(key: str) -> int:
    digest = hashlib.blake2b(key.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def next_key(node: NodeLabels, seed: float | None) -> int:
    """The key for one draw of a random operator, which may have a `seed` of its own."""
    run = current_run()
    if seed is None and not run.is_seeded:
        return secrets.randbits(64)
    state, name = run.state, f"draws of {node.name}"
    stream, draw = name if seed is None else float(seed).hex(), state._count(name)
    return _hashed(f"{state.seed}/{state.step}/{stream}#{node.earlier_draws + draw}")


def next_seed(node: NodeLabels) -> int:
    """The seed for one stochastic rounding of an array."""
    state, is_pytorch, *_ = current_run()
    return _hashed(f"{state.seed}/{state.step}/{state._numbered('' if is_pytorch else node.name)}")


def delayed_amax(node: NodeLabels, operand: str, amax: float, steps: int) -> float | None:
    """The largest of the operand's last `steps` magnitudes, which `amax` joins for the next step.

    It is None if there is none to go by. It is None too if `amax` is not finite: the operand's own
    scale then passes that on, where a delayed one would saturate it.
    """
    state, is_pytorch, module, _ = current_run()
    owner = node.name if not is_pytorch else node.module if module is None else module
    name = state._numbered(f"{owner}/{node.phase}/{operand}")
    if not math.isfinite(amax):
        return None
    history = state.amax_history.get(name, [])[-steps:]
    state._next_history[name] = [*history, amax][-steps:]
    return max(history, default=0.0) or None
