"""The CUDA kernels under ThreadSanitizer and AddressSanitizer, and faults that must be found."""

import os
import re
import shutil

import pytest

from fedsweep.training.backends.cuda.source import FOLDER
from tests.support import CPU
from tests.training.backends.cuda.test_kernels import CIFAR, EMULATED, built_in, every_pass, kernels
from tests.training.reference import drawn
from workflows.emulator.card import Emulator

pytestmark = [pytest.mark.slow, *EMULATED]
BARRIERS = [
    (path.name, number)
    for path in sorted(FOLDER.glob("*.cu"))
    for number in range(path.read_text().count("__syncthreads();"))
]
V100 = 96 * 1024
"""With this little shared memory, even a small batch is taken in several groups."""


def changed(folder, file, old, new, occurrence=0):
    """A copy of the kernels' source with one fault."""
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
    text = (folder / file).read_text()
    at = [*re.finditer(re.escape(old), text)][occurrence]
    (folder / file).write_text(text[: at.start()] + new + text[at.end() :])
    return folder


def all_kinds_of_layer(**options):
    card = Emulator(shared_bytes=V100, **options)
    every_pass(built_in(card, *CIFAR))
    every_pass(kernels(card, *drawn(5, CPU.device)), 35)
    every_pass(built_in(card, "mlp", (3, 9, 9), 10))


@pytest.mark.parametrize("watching", ["races", "addresses"])
def test_nothing_is_found(watching):
    all_kinds_of_layer(watching=watching)


@pytest.mark.parametrize(
    ("file", "number"),
    BARRIERS if os.environ.get("EVERY_BARRIER") else [("convolution_backward.cu", 1)],
)
def test_a_missing_barrier_is_a_race(tmp_path, file, number):
    folder = changed(tmp_path, file, "__syncthreads();", "", number)
    with pytest.raises(RuntimeError, match=r"ThreadSanitizer: (data race|SEGV)"):
        all_kinds_of_layer(watching="races", folder=folder)


def test_an_overrun_is_found(tmp_path):
    folder = changed(
        tmp_path, "dense.cu", "j * SIDE_STEP < sides - s", "j * SIDE_STEP <= sides - s"
    )
    with pytest.raises(RuntimeError, match="heap-buffer-overflow"):
        every_pass(built_in(Emulator(watching="addresses", folder=folder), "mlp", (40,), 3))


def test_a_flipped_sign_is_found(tmp_path):
    folder = changed(tmp_path, "examples.cu", "+ 6 * turn", "- 6 * turn")
    with pytest.raises(AssertionError):
        every_pass(built_in(Emulator(folder=folder), "mlp", (3, 9, 9), 10))
