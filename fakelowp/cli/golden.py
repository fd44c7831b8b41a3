"""fakelowp golden record, check, show and export"""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from fakelowp._files import claim_folder, claim_output
from fakelowp._messages import counted, lines_of, one_line, printable, printable_lines
from fakelowp.cli.common import hex_export, options
from fakelowp.errors import InputError

if TYPE_CHECKING:
    from fakelowp.arithmetic.profiles import Profile
    from fakelowp.graph.backends import Backend
    from fakelowp.testing.capture.recording import Recording
    from fakelowp.testing.golden import Golden

app = Typer(help="Record a run in a file, and replay it on any backend.", rich_markup_mode=None)

File = Annotated[Path, Argument(help="A golden file.")]

_EXIT_CODES = {"passed": 0, "failed": 1, "inconclusive": 1, "bad": 2}


@app.command()
def record(
    model: options.Model,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")],
    inputs: options.Inputs = None,
    profile: options.Profile = None,
    backend: options.Backend = "native",
    dim: options.Dims = None,
    seed: options.Seed = 0,
    keep_fp32: options.KeepFp32 = None,
) -> None:
    """Run a model, and store it with its profile, inputs and outputs."""
    from fakelowp.cli.common import models, plugins
    from fakelowp.testing.golden.record import record_case

    claim_output(output, ".golden", makes_folder=True)
    source, feeds = models.open_with_feeds(model, inputs, dim, seed, profile)
    chosen = plugins.find_backend(backend or "native")
    case, doubt = record_case(
        source, feeds, profile=profile, backend=chosen, keep_fp32=keep_fp32 or ()
    )
    case.save(output)
    print(printable(f"recorded {output}"))
    if doubt:
        print(printable(f"a check of it will be inconclusive: {doubt}"))


@app.command()
def check(
    paths: Annotated[list[Path], Argument(help="Golden files, or folders with some.")],
    backend: options.Backend = "native",
    profile: Annotated[
        str | None,
        Option(metavar="P", help="A built-in profile or a TOML file. [default: the file's own]"),
    ] = None,
) -> None:
    """Replay files, and recordings of devices. Exits 0 if all match; 1 if one differs or proves
    nothing; 2 on a bad file, or a backend that raises."""
    from fakelowp.arithmetic.catalog import get_profile
    from fakelowp.cli.common import plugins
    from fakelowp.graph.backends import get_backend
    from fakelowp.testing.capture.recording import Recording, is_recording
    from fakelowp.testing.golden import Golden, GoldenFileError

    chosen = get_backend(plugins.find_backend(backend or "native"))
    instead = None if profile is None else get_profile(profile)
    files = [file for path in paths for file in (_files_in(path) if path.is_dir() else [path])]
    statuses: Counter[str] = Counter()
    for file in files:
        content = None
        try:
            content = Recording.load(file) if is_recording(file) else Golden.load(file)
            status, report = _replay(content, instead, chosen)
        except Exception as error:
            # Whatever a backend raises, the other files still get their turn.
            message = one_line(error) or type(error).__name__
            is_named = content is None and isinstance(error, GoldenFileError | OSError)
            where = "" if is_named else f"{file}: "
            print(printable(f"error: {where}{message}"), file=sys.stderr)
            statuses["bad"] += 1
            continue
        statuses[status] += 1
        if report:
            print(f"{printable(file)}: {printable_lines(lines_of(report))}")
    counts = f"{statuses['passed']} match, {statuses['failed']} differ, {statuses['bad']} bad"
    if statuses["inconclusive"]:
        counts += f", {statuses['inconclusive']} inconclusive"
    print(f"{counted(len(files), 'file')}: {counts}")
    raise Exit(max(_EXIT_CODES[status] for status in statuses))


def _replay(
    content: "Golden | Recording", profile: "Profile | None", backend: "Backend"
) -> tuple[str, str]:
    """Its status, and what there is to say."""
    from fakelowp.testing.capture.recording import Recording
    from fakelowp.testing.capture.replay import replay

    if isinstance(content, Recording):
        report = replay(content, profile, backend)
        return report.status, str(report)
    if content.kind == "caffe2":
        from fakelowp.caffe2._engine.goldens import replay_operator

        if profile:
            raise InputError("it holds a Caffe2 operator, which takes no --profile")
        result = replay_operator(content, backend.name)
    else:
        result = replace(content, profile=profile or content.profile).check(backend)
    return result.status, "" if result.ok and not result.notes else str(result)


def _files_in(folder: Path) -> list[Path]:
    from fakelowp.testing.golden.container import looks_golden

    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not path.name.startswith(".") and looks_golden(path)
    ]
    if not files:
        raise InputError(f"there is no golden file in {folder}")
    return files


@app.command()
def show(file: File) -> None:
    """Print what a file holds."""
    from fakelowp.caffe2._engine.goldens import stored_operator
    from fakelowp.testing.capture.recording import Recording, is_recording
    from fakelowp.testing.generate.drawing.case import describe_tensors
    from fakelowp.testing.golden import Golden

    if is_recording(file):
        print(Recording.load(file))
        return
    case = Golden.load(file)
    if case.kind == "caffe2":
        program = one_line(stored_operator(case))
    else:
        counts = Counter(node.op_type for node in case.model.graph.node)
        program = ", ".join(f"{count} {op_type}" for op_type, count in counts.items())
    lines = [f"{case.kind}: {program}"]
    if case.profile:
        lines.append(f"profile: {case.profile}")
    lines += [f"{name}: {value}" for name, value in case.settings.items()]
    lines += lines_of("inputs:", describe_tensors(case.inputs))
    lines += lines_of("outputs:", describe_tensors(case.outputs))
    print(printable_lines(lines))


@app.command()
def export(
    file: File,
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.")],
    as_hex: hex_export.Hex = False,
    formats: hex_export.Formats = None,
) -> None:
    """Write a case in the layout of ONNX's tests: model.onnx and test_data_set_0."""
    from fakelowp.testing.golden import Golden

    claim_folder(output)
    if as_hex:
        hex_export.write_hex(file, output, formats or [])
    elif formats:
        raise InputError("--format is for --hex; add that, or leave it out")
    else:
        Golden.load(file).export(output)
