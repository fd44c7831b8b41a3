"""fakelowp verify"""

import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fakelowp._files import claim_output
from fakelowp._messages import counted
from fakelowp.cli.common import options


def verify(
    model: Annotated[
        Path | None, Argument(help="An ONNX model, or module:factory. Without one, every operator.")
    ] = None,
    profile: options.Profile = None,
    backend: options.Backend = "native",
    reference: Annotated[
        str | None,
        Option(metavar="B", help="Your own model, as a backend, in place of fakelowp's reference."),
    ] = None,
    inputs: options.Inputs = None,
    dim: options.Dims = None,
    op: Annotated[
        list[str] | None, Option(metavar="TYPE", help="Sweep only this operator.")
    ] = None,
    examples: Annotated[
        int | None,
        Option(min=1, help="Cases per operator. [default: the whole plan; 3 for a model]"),
    ] = None,
    any_order: Annotated[
        bool, Option("--any-order", help="Hold sums and functions to bounds, not to bits.")
    ] = False,
    limits: Annotated[
        str | None,
        Option(metavar="NAME", help="A standard's bounds: tosa, wgsl, webnn, cuda or cuda-fast."),
    ] = None,
    seed: options.Seed = 0,
    save: Annotated[
        Path | None, Option(metavar="FILE", help="Save a failing case as a golden file.")
    ] = None,
    brief: Annotated[
        bool, Option("--brief", help="Count the rows of the table, in place of printing it.")
    ] = False,
) -> None:
    """Compare a backend with the reference, bit for bit. Exits 1 unless that passes."""
    from fakelowp.cli.common import display, models, plugins
    from fakelowp.debug import verification
    from fakelowp.testing.verify.replay import as_argument

    claim_output(save, ".golden", makes_folder=True)
    sizes = options.parse_dims(dim)
    if inputs and not model:
        raise ValueError("--inputs needs a MODEL")
    source, batches = None, None
    if model and not models.generates(model, inputs):
        source, batches = models.open_with_batches(model, inputs, dim, seed)
    elif model:
        source = models.open_model(model, None)
    with models.running(model, inputs), display.progress_bar() as progress:
        result = verification.verify(
            source,
            batches,
            profile=profile,
            backend=plugins.find_backend(backend or "native"),
            reference=plugins.find_backend(reference) if reference else None,
            examples=examples,
            operators=op or (),
            sizes=sizes,
            any_order=any_order,
            limits=limits,
            seed=seed,
            progress=progress,
        )
    if result.replay and model:  # The library was given what the files hold, and not their names.
        typed = replace(result.replay, model=model, inputs=inputs or ())
        result = replace(result, replay=typed)
    if save and result.failure:
        result.failure.save(save)
    headings = "input" if model else "operator", "result", "examples", "values"
    if brief:
        counts = Counter(row.status for row in result.rows)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        print(f"{counted(len(result.rows), headings[0])}: {tally}")
    else:  # A chip may have three operators of hundreds. The summary names the others.
        display.print_table(headings, [row for row in result.rows if row.status != "unsupported"])
    print(result)
    if save and result.failure:
        words = [as_argument(save), "--backend", str(backend)]
        print(f"saved: fakelowp golden check {shlex.join(words)}")
    if result.error:
        raise result.error
    raise Exit(0 if result.ok else 1)
