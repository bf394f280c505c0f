"""The package as a stranger installs it. `make package` tries the wheel in a fresh environment."""

import subprocess
import sys

import pytest
import torch


@pytest.mark.xfail(torch.__version__ >= "2.16", reason="its flex_attention, for which there is a rule, imports sympy")
def test_importing_loads_little_beyond_torch():
    program = "import sys, torch; before = set(sys.modules); import funcgrad; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    heavy = ("matplotlib", "scipy", "sympy", "torch._dynamo", "torch.fx.experimental.symbolic_shapes", "transformers")
    assert "funcgrad.plot" in loaded and [name for name in loaded if name.startswith(heavy)] == []
