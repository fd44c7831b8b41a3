import os
import subprocess
import sys
from pathlib import Path


def test_the_device_in_a_process_of_its_own():
    tests = [Path(__file__).with_name(name) for name in ("device_cases.py", "routes")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests],
        env=os.environ | {"FAKELOWP_TEST_ROUTES": "device"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
