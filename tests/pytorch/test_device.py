import subprocess
import sys
from pathlib import Path


def test_the_device_in_a_process_of_its_own():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        Path(__file__).with_name("device_cases.py"),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
