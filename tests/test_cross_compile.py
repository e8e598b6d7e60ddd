import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.first_cases(1)
@pytest.mark.parametrize(
    "arguments",
    [
        ["90", "streaming fp8", "int4", "latent", "int4 experts", "chosen", "copies"],
        ["80", "streaming fp8", "static fp8"],
        ["89", "100", "streaming fp8"],
        ["90"],
    ],
    ids=" ".join,
)
def test_kernels_compile_for_cards_without_spills(arguments):
    """`make kernel-check` compiles every variant for every card."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cross_compile", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "decode combine" in done.stdout, done.stdout + done.stderr
