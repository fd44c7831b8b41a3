"""fakelowp diff"""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fakelowp._files import claim_output
from fakelowp.cli.common import options


def diff(
    model: options.Model,
    profile: options.Profile = None,
    against: Annotated[
        str | None,
        Option(
            metavar="P|B",
            help="A profile, or a backend whose bits --backend must give. [default: fp32, or for a"
            " backend of your own the reference]",
        ),
    ] = None,
    backend: options.Backend = "native",
    inputs: options.Inputs = None,
    dim: options.Dims = None,
    seed: options.Seed = 0,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    keep_fp32: options.KeepFp32 = None,
    backward: Annotated[
        bool, Option("--backward", help="Compare a module's gradients too.")
    ] = False,
    dumps: Annotated[
        Path | None,
        Option(metavar="PATH", help="A device's saved tensors, in a folder or a file, to check."),
    ] = None,
    dump_names: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="JSON from the names of values to those of dumps. [default: PATH/names.json]",
        ),
    ] = None,
    dump_dtype: Annotated[
        str | None,
        Option(metavar="DTYPE", help="That of floats whose dumps hold only bits, such as bf16."),
    ] = None,
    json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a report.")] = None,
    save: Annotated[
        Path | None, Option(metavar="FILE", help="Save the first finding as a golden file.")
    ] = None,
) -> None:
    """Name the node that spoils the outputs, and the cause. Exits 1 if there are findings."""
    from fakelowp._files import write_atomically
    from fakelowp._messages import counted, printable, printable_lines
    from fakelowp.cli.common import display, models, plugins
    from fakelowp.debug.diff import diffing

    claim_output(html, ".html")
    claim_output(save, ".golden", makes_folder=True)
    source, batches = models.open_with_batches(model, inputs, dim, seed)
    if dumps and models.generates(model, inputs):
        batches, inputs = [{}], [str(dumps)]  # Only the device's own inputs can give its results.
    with models.running(model, inputs), display.progress_bar() as progress:
        result = diffing.diff(
            source,
            batches,
            profile=profile,
            against=plugins.find_baseline(against),
            rtol=rtol,
            atol=atol,
            backend=plugins.find_backend(backend or "native"),
            keep_fp32=keep_fp32 or (),
            backward=backward,
            dumps=dumps,
            dump_names=dump_names,
            dump_dtype=dump_dtype,
            progress=progress,
        )
    if html:
        write_atomically(html, result.to_html().encode())
    # The dump of an input may be wrong without any node's fault.
    of_nodes = [f for f in result.findings if (f.op_type, f.cause) != ("input", "mismatch")]
    if save and of_nodes:
        of_nodes[0].save(save)
    elif save and result.findings:
        warnings.warn(f"{save} is not written, as no node is at fault", stacklevel=1)
    if json:
        print(result.to_json())
    else:
        print(printable_lines([result.verdict, *result.remarks]))
        if models.generates(model, inputs):
            print(options.GENERATED)
        if result.findings:
            rows = [(f.node, f.op_type, f.cause, f.effect, f.values) for f in result.findings]
            display.print_table(["node", "type", "cause", "effect", "values"], rows)
            for group in result.by_module:
                if group.source or group.findings[1:]:
                    place = [f"  at {group.source}"] if group.source else []
                    print(printable_lines([group.heading, *place]))
            first = result.findings[0]
            tuning = "" if first.cause == "mismatch" else "; `fakelowp tune` looks for a repair"
            print(printable(f"for the first: {first.advice}{tuning}"))
        if worst := {loss.node for loss in result.worst_layers}:
            print("the noisiest layers; --json and --html have all:")
            losses = [(x.node, *x[2:6], x.snr) for x in result.losses if x.node in worst]
            headings = "node", "tensor", "values", "saturated", "flushed", "SNR in dB"
            display.print_table(headings, losses)
        if result.notes:
            print(
                f"{counted(len(result.notes), 'note')} on what did the outputs no harm:"
                " see --json or --html"
            )
    raise Exit(0 if result.ok else 1)
