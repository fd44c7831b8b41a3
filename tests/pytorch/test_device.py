import os
import subprocess
import sys
from pathlib import Path

NAMES = "device_cases.py", "routes", "torch_cpu/test_profile.py::test_routes_agree"


def test_the_device_in_a_process_of_its_own():
    tests = [Path(__file__).parent / name for name in NAMES]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests],
        env=os.environ | {"FAKELOWP_TEST_ROUTES": "device"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
