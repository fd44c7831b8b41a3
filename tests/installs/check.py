"""Installs a wheel, an sdist and a git URL, each in a new environment outside the checkout.

Each must print what the checkout prints for `run_models.py`: first without torch, then with it.
"""

import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import hf_hub_download

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]


def output_of(folder, *command):
    return subprocess.check_output(command, cwd=folder, text=True)


def check_install(folder, source, script, wanted):
    environment = folder / "environment"
    output_of(folder, sys.executable, "-m", "venv", "--clear", environment)
    pip, python, fakelowp = (environment / "bin" / name for name in ("pip", "python", "fakelowp"))

    output_of(folder, pip, "install", "--no-cache-dir", source)
    assert "torch==" not in output_of(folder, pip, "freeze")
    assert output_of(folder, python, *script, "onnx") == wanted["onnx"]

    output_of(folder, fakelowp, "golden", "check", CHECKOUT / "tests/recorded")
    flags = output_of(folder, fakelowp, "config", "--cflags", "--libs").split()
    output_of(folder, "cc", CHECKOUT / "tests/native/c_library.c", *flags, "-pthread", "-lm")
    output_of(folder, "./a.out")

    output_of(folder, pip, "install", f"torch=={version('torch').partition('+')[0]}")
    assert output_of(folder, python, *script, "torch") == wanted["torch"]


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        script = shutil.copy(HERE / "run_models.py", folder), model
        wanted = {x: output_of(folder, sys.executable, *script, x) for x in ("onnx", "torch")}
        print(*wanted.values(), sep="", flush=True)

        # A clone has only what is committed. The wheel is built from the sdist.
        output_of(folder, "git", "clone", "--quiet", CHECKOUT, "clone")
        output_of(folder, sys.executable, "-m", "build", "--outdir", "dist", "clone")
        (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
        for source in wheel, sdist, f"git+{CHECKOUT.as_uri()}":
            check_install(folder, source, script, wanted)
            print(f"{source} gives the same", flush=True)


if __name__ == "__main__":
    main()
