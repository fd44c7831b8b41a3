"""fakelowp sweep"""

from pathlib import Path
from typing import Annotated

from typer import Option

from fakelowp._files import claim_output
from fakelowp.cli.common import options


def sweep(
    model: options.Model,
    profile: Annotated[
        list[str], Option(metavar="P", help="A profile, such as b200+nvfp4; repeat it for more.")
    ],
    against: Annotated[str, Option(metavar="P", help="The baseline's profile.")] = "ieee",
    metric: Annotated[
        str | None,
        Option(
            metavar="MODULE:FUNCTION",
            help="From the outputs and the baseline's, by name, to a number. [default: their"
            " relative error]",
        ),
    ] = None,
    inputs: options.Inputs = None,
    dim: options.Dims = None,
    seed: options.Seed = 0,
    json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a chart.")] = None,
) -> None:
    """Compare a model's error, or a metric of your own, under several profiles."""
    from fakelowp._files import write_atomically
    from fakelowp.cli.common import display, models, plugins
    from fakelowp.debug import sweep as sweeping

    claim_output(html, ".html")
    function = plugins.imported(metric) if metric else sweeping.relative_error
    if not callable(function):
        raise ValueError(f"--metric {metric} is not a function")
    source, batches = models.open_with_batches(model, inputs, dim, seed)
    with models.running(model, inputs), display.progress_bar() as progress:
        result = sweeping.sweep(
            source, batches, profiles=profile, against=against, metric=function, progress=progress
        )
    if html:
        write_atomically(html, result.to_html().encode())
    print(result.to_json() if json else result)
    if models.generates(model, inputs) and not json:
        print(options.GENERATED)
