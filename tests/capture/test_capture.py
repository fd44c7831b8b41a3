"""`fakelowp capture` on this CPU, on a simulated GPU, and on a real one if there is one."""

import re
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fakelowp.arithmetic.devices.mufu import files
from fakelowp.testing.capture.recording import Recording
from fakelowp.testing.capture.replay import replay

from support.mufu import simulated_unit, synthetic_table
from support.processes import run_python

torch = pytest.importorskip("torch")

from fakelowp.torch import emulate  # noqa: E402
from fakelowp.torch.capture import devices  # noqa: E402
from fakelowp.torch.capture.cases import all_cases  # noqa: E402

ORDERED = {"sum", "mean", "mm", "bmm", "linear", "softmax", "layer_norm", "transformer"}


def portable_operators():
    """MKL picks its code by the CPU, and torch-cpu has what it does on AMD's AVX2 cores."""
    cpu = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    if "AuthenticAMD" in cpu and "avx512" not in cpu:
        return []
    through_mkl = {"sin", "cos", "attention", "attention_split_keys"}
    return [f"--only={name}" for name in {case.operator for case in all_cases()} - through_mkl]


def differing(report):
    return {o.case.operator for o in report.outcomes if o.counts and o.differing}


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2"
)
def test_this_cpu_equals_torch_cpu_and_not_ieee(tmp_path, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    path = str(tmp_path / "cpu.golden")
    main = "from fakelowp.cli import main; main"
    capture = ["capture", "cpu", "-o", path, *portable_operators()]
    assert "profile: torch-cpu" in run_python(f"{main}({capture})", 600)
    no_torch = "import sys; sys.modules['torch'] = None"
    output = run_python(f"{no_torch}; {main}(['golden', 'check', {path!r}])", 600)
    assert re.search(r"^0 of \d,\d{3},\d{3} values differ", output, re.M)
    for operator in ORDERED:
        assert re.search(rf"^{operator} +[1-9][\d,]+ +0 ", output, re.M), output
    assert differing(replay(Recording.load(tmp_path / "cpu.golden"), "ieee")) >= ORDERED


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.version.hip, reason="needs an NVIDIA GPU"
)
def test_a_real_gpu_equals_its_profile(cli, tmp_path, mufu_cache):
    status, output, _ = cli("capture", "cuda", "-o", tmp_path / "gpu.golden")
    recording = Recording.load(tmp_path / "gpu.golden")
    assert status == 0
    assert ", equal to the published table" in output, recording
    assert files.current_table().digest == recording.mufu.digest
    if recording.profile is None:
        pytest.skip(f"the table is right, but no profile describes {recording.facts['device']}")
    report = replay(recording)
    assert report.ok, str(report)


@pytest.fixture
def gpu(monkeypatch):
    """An H100 with the synthetic table. Its tensors are the CPU's, and `emulate` computes on them.
    PyTorch's own jiterator parses the source, and only its launch is replaced."""
    state = SimpleNamespace(unit=simulated_unit(synthetic_table()), major=9, minor=0)
    state.name, state.multi_processor_count = "Simulated H100", 132

    def launch(source, name, by_reference, outputs, tensors, keywords):
        instruction = re.search(r'asm\("(\w+)\.approx\.ftz\.f32 %0, %1;"', source)[1]
        assert f" {name}(T x)" in source
        op = {"rsqrt": "rsq", "rsq": "not PTX"}.get(instruction, instruction)
        return torch.from_numpy(state.unit(op, tensors[0].numpy()))

    class Simulated(devices.Gpu):
        @contextmanager
        def settings(self):
            with super().settings(), files.using_table(synthetic_table()), emulate("torch-h100"):
                yield

        def mufu_table(self):
            with monkeypatch.context() as patch:
                patch.setattr(torch.cuda, "is_available", lambda: True)
                patch.setattr(torch.cuda, "device", nullcontext)
                return super().mufu_table()

    launcher = "_cuda_jiterator_compile_and_launch_kernel"
    monkeypatch.setattr(torch._C, launcher, launch, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: state)
    monkeypatch.setattr(devices, "open_device", lambda name: Simulated(torch.device("cpu")))
    return state


@pytest.mark.filterwarnings("ignore::fakelowp.errors.UndescribedKernelWarning")
class TestSimulatedGpu:
    def test_its_recording_replays_with_nothing_else(self, cli, gpu, tmp_path, mufu_cache):
        path, operators = tmp_path / "gpu.golden", ["tanh", "attention_split_keys", "transformer"]
        status, output, _ = cli("capture", "cuda", "-o", path, *(f"--only={o}" for o in operators))
        assert (status, "profile: torch-h100" in output) == (0, True)
        assert files.current_table().as_lists() == synthetic_table().as_lists()
        assert "multiprocessors: 132" in cli("golden", "show", path)[1]

        mufu_cache.unlink()
        recording = Recording.load(path)
        report = replay(recording)
        assert report.ok
        assert all(o.compared and not o.differing for o in report.outcomes), str(report)
        assert differing(replay(recording, "h100")) == set(operators)

    def test_an_unknown_gpu_is_still_recorded(self, cli, gpu, tmp_path, mufu_cache):
        gpu.major, gpu.unit = 15, lambda op, x: np.exp2(x)
        with pytest.warns(UserWarning, match="not recorded: the MUFU table: no three integers"):
            status, output, _ = cli("capture", "cuda", "-o", tmp_path / "g", "--only", "exp")
        assert (status, "none matches" in output, mufu_cache.exists()) == (0, True, False)
        status, _, errors = cli("golden", "check", tmp_path / "g", "--profile", "torch-h100")
        assert (status, "fakelowp mufu download" in errors) == (2, True)

    def test_a_cache_that_cannot_be_written_loses_nothing(self, cli, gpu, tmp_path, mufu_cache):
        mufu_cache.parent.write_text("a file, where a folder should be")
        with pytest.warns(UserWarning, match="in the recording, but not cached"):
            assert cli("capture", "cuda", "-o", tmp_path / "g", "--only", "exp")[0] == 0
        assert cli("golden", "check", tmp_path / "g")[0] == 0


def test_what_a_device_cannot_run_is_noted(cli, tmp_path, monkeypatch):
    def no_kernel(*arguments, **keywords):
        raise RuntimeError("No available kernel.\nAborting execution.")

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", no_kernel)
    capture = "capture", "cpu", "-o", tmp_path / "c", "--only", "attention"
    settings = torch.get_num_threads(), torch.backends.mkldnn.enabled
    assert cli(*capture)[::2] == (
        2,
        "error: cpu ran none of the cases: No available kernel. Aborting execution.\n",
    )
    with pytest.warns(UserWarning, match="8 cases of attention: No available kernel"):
        assert cli(*capture, "--only", "pow")[0] == 0
    assert {case.operator for case in Recording.load(tmp_path / "c").cases} == {"pow"}
    assert (torch.get_num_threads(), torch.backends.mkldnn.enabled) == settings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cuda:99"], "the device 'cuda:99' cannot be used: "),
        (["gpu"], "the device 'gpu' cannot be used: Expected one of cpu, cuda"),
        (["meta"], "the device 'meta' cannot be used: "),
        (["cpu", "--only", "softmx"], "did you mean 'softmax'"),
    ],
)
def test_a_failure_is_one_line_and_keeps_the_old_file(cli, tmp_path, arguments, message):
    (tmp_path / "old").write_text("precious")
    status, _, errors = cli("capture", *arguments, "-o", tmp_path / "old")
    assert (status, errors.count("\n"), (tmp_path / "old").read_text()) == (2, 1, "precious")
    assert message in errors


def test_without_torch_it_says_what_to_install(tmp_path):
    output = run_python(f"""
        import sys
        sys.modules["torch"], sys.stderr = None, sys.stdout
        from fakelowp.cli import main
        try:
            main(["capture", "cuda", "-o", {str(tmp_path / "gpu.golden")!r}])
        except SystemExit as stop:
            print(stop.code)
    """)
    assert re.fullmatch(r"error: .* needs PyTorch: pip install .*\n2", output)
