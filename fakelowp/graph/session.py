"""Runs a model: its regions on their backends, the rest on the host."""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from fakelowp._messages import unknown
from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import ProfileLike
from fakelowp.arithmetic.per_node.selectors import Selectors
from fakelowp.graph.backends import BackendLike
from fakelowp.graph.coverage import Coverage, coverage_of
from fakelowp.graph.io.loading import data_files_of, load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import name_of, with_nested
from fakelowp.graph.passes.placement import Placement, announce, place
from fakelowp.graph.runtime.feeds import checked_feeds, describe_input
from fakelowp.graph.runtime.regions import build_program, observable_values
from fakelowp.ops.core.training import TrainingState, running, session_run
from fakelowp.ops.core.undescribed import collecting_undescribed


class Session:
    """A compiled model. A plain model is offloaded first. Threads may share a Session.

    Args:
        model: An ONNX model, or its path.
        profile: The arithmetic. None means what an Onnxifi node stores, else "fp16-acc32".
        backend: A name or a backend object. None means what is stored, else "native".
        keep_fp32: Selectors of nodes to compute in float32; any replace those that are stored.
        strict: Whether a node on the host is an error.
        intermediates: True adds the results of all nodes to the outputs, and a list of value names
            adds those.

    Attributes:
        output_names: The model's outputs, and then the intermediates, as `run` returns them.
        host_nodes: What is not emulated.
        fp32_nodes: What is kept in float32 inside a region.
        unmatched_rules: The profile's rules that select no node.
        offloaded: Whether any node runs on a backend.
        undescribed: Where, in the runs so far, the real device would have run a kernel that the
            profile lacks.

    Examples:
        >>> fl.Session(square, profile="fp16-acc32").run(None, {"x": np.float32([3, 300])})
        [array([ 9., inf], dtype=float32)]
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        profile: ProfileLike | None = None,
        backend: BackendLike | None = None,
        keep_fp32: Selectors = (),
        strict: bool = False,
        intermediates: bool | Iterable[str] = False,
    ) -> None:
        loaded = load_model(model)
        placement = place(loaded, profile, backend, keep_fp32=keep_fp32, as_stored=True)
        announce(placement, strict)
        self._inputs = [describe_input(value) for value in loaded.graph.inputs]
        self.undescribed: list[str] = []
        observed = _observed(placement, intermediates) if intermediates else []
        with collecting_undescribed(self.undescribed):
            self._program = build_program(loaded, placement, backend, observed)
        # Without host nodes there is nothing to count, and the unpacked weights can be freed.
        self._counted = (loaded, placement) if placement.host_reasons else None
        self._data_files = data_files_of(loaded)
        self.input_names = tuple(map(name_of, loaded.graph.inputs))
        self.output_names = tuple(map(name_of, [*loaded.graph.outputs, *observed]))
        self._positions = {name: index for index, name in enumerate(self.output_names)}
        self.offloaded = any(placement.all_targets.values())
        self.host_nodes = placement.host_nodes
        self.unmatched_rules = tuple(map(str, placement.unmatched_rules))
        self.fp32_nodes = tuple(
            node.name or "" for node in with_nested(loaded.graph) if node in placement.keep_fp32
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, ArrayLike],
        *,
        state: TrainingState | None = None,
    ) -> list[Array]:
        """Runs the model.

        Args:
            output_names: The outputs that are wanted, or None for all.
            feeds: Arrays or tensors by input name, in the model's dtypes.
            state: For stochastic rounding, random operators and delayed scales; by default each
                run has a new one.

        Returns:
            Those outputs, as NumPy arrays.
        """
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list or None; write [{output_names!r}]")
        for name in output_names or ():
            if name not in self._positions:
                raise unknown("output", name, self.output_names)
        self._check_data_files()  # Reading a truncated mapping would kill the process.
        with collecting_undescribed(self.undescribed), running(session_run(state)):
            results = self._program(checked_feeds(self._inputs, feeds))
        self._check_data_files()
        if not output_names:
            return results
        return [results[self._positions[name]] for name in output_names]

    def coverage(self, feeds: Mapping[str, ArrayLike]) -> Coverage:
        """How much of a run is emulated. If any node is on the host, this runs the model.

        Args:
            feeds: The inputs, whose shapes decide the work.

        Returns:
            The emulated `share` of the multiply-adds, and the operators on the `host`.

        Example: `print(session.coverage(feeds))`
        """
        self._check_data_files()
        checked = checked_feeds(self._inputs, feeds)
        return coverage_of(*self._counted, checked) if self._counted else Coverage(1.0, {})

    def _check_data_files(self) -> None:
        for file in self._data_files:
            file.check_unchanged()


def _observed(placement: Placement, names: bool | Iterable[str]) -> list[ir.Value]:
    values = {name_of(value): value for value in observable_values(placement)}
    if isinstance(names, str):
        raise TypeError(f"intermediates must be True or a list; write [{names!r}]")
    chosen = list(values) if isinstance(names, bool) else list(dict.fromkeys(names))
    for name in chosen:
        if name not in values:
            raise unknown("value", name, values)
    return [values[name] for name in chosen if not values[name].is_graph_output()]
