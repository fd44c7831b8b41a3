"""Runs Arm's and POWER10's matrix instructions under QEMU. As a script, renews recording.npz.

It needs Debian's qemu-user, binutils-aarch64-linux-gnu and binutils-powerpc64le-linux-gnu.
Operands are 16-bit codes, and d[i, j] = c[i, j] + a[i] . b[j].
"""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

HERE = Path(__file__).parent
RECORDING = HERE / "recording.npz"


class Machine(NamedTuple):
    source: str
    triple: str
    qemu: str
    cpu: str
    rows: int
    depth: int

    @property
    def is_installed(self):
        return all(map(shutil.which, [self.qemu, f"{self.triple}-as", f"{self.triple}-ld"]))

    def run(self, *arrays):
        """The program's output for each record, as float32."""
        count = len(arrays[0])
        records = np.hstack([x.reshape(count, -1).view(np.uint8) for x in arrays])
        with tempfile.TemporaryDirectory() as folder:
            code, program, given = (Path(folder, name) for name in ("code.o", "program", "input"))
            subprocess.run([f"{self.triple}-as", HERE / self.source, "-o", code], check=True)
            subprocess.run([f"{self.triple}-ld", code, "-o", program], check=True)
            records.tofile(given)
            with given.open("rb") as file:
                output = subprocess.check_output([self.qemu, "-cpu", self.cpu, program], stdin=file)
        return np.frombuffer(output, np.float32).reshape(count, -1)


ARM = Machine("arm.s", "aarch64-linux-gnu", "qemu-aarch64", "max", rows=2, depth=4)
POWER10 = Machine("power10.s", "powerpc64le-linux-gnu", "qemu-ppc64le", "power10", rows=4, depth=2)

_BIAS, _TOP_FIELD = 127, 255


def _values(rng, shape, centres, mantissa_bits):
    """Float32 codes around each record's exponent, with plain mantissas and special values."""
    per_record = (shape[0], 1, 1)
    spreads = rng.choice([0, 1, 4, 14, 30], per_record)
    fields = np.clip(
        centres + rng.integers(-spreads, spreads + 1, shape) + _BIAS, 0, _TOP_FIELD - 1
    )
    full = (1 << mantissa_bits) - 1
    plain = rng.random(shape) < rng.choice([0, 0.6, 1], per_record)
    mantissas = np.where(
        plain, rng.choice([0, 0, 1, full], shape), rng.integers(0, full + 1, shape)
    )
    codes = fields << 23 | mantissas << (23 - mantissa_bits)
    special = rng.choice([0, 0, 0, 0, 1 << 16, 0x7F800000, 0x7F800000, 0x7FC00000], shape)
    codes = np.where(rng.random(shape) < rng.choice([0, 0, 0.1, 0.5], per_record), special, codes)
    codes = np.where(rng.random(per_record) < 0.08, 0, codes)
    return (codes | rng.integers(0, 2, shape) << 31).astype(np.uint32)


def stress_inputs(machine, count, seed):
    """Products and c near 1, near overflow and all through underflow, which often tie or cancel."""
    rng, per_record = np.random.default_rng(seed), (count, 1, 1)
    products = rng.choice([-160, -150, -149, -138, -127, -126, -125, 0, 126, 127, 128], per_record)
    left = products // 2 + rng.choice([0, 0, -52, 52, -64, 64], per_record)
    shape = count, machine.rows, machine.depth
    a, b = ((_values(rng, shape, e, 7) >> 16).astype(np.uint16) for e in (left, products - left))
    near = products + rng.choice([0, 0, 0, -24, 24, -70, 70], per_record)
    return a, b, _values(rng, (count, machine.rows, machine.rows), near, 23).view(np.float32)


def record(count, seed):
    a, b, c = stress_inputs(ARM, count, seed)
    bfmmla, bfdot = np.split(ARM.run(a, b, c), 2, axis=1)
    arm = {"arm_a": a, "arm_b": b, "arm_c": c, "arm_d": bfmmla.reshape(c.shape), "bfdot_d": bfdot}
    a, b, c = stress_inputs(POWER10, count // 3, seed)
    bf16, fp16 = (d.reshape(c.shape) for d in np.split(POWER10.run(a, b, c), 2, axis=1))
    return arm | {"ppc_a": a, "ppc_b": b, "ppc_c": c, "ppc_d": bf16, "ppc_fp16_d": fp16}


if __name__ == "__main__":
    np.savez_compressed(RECORDING, **record(1200, seed=0))
