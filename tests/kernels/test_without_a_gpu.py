"""What can be checked of the kernels anywhere: their values in Triton's interpreter, and that they compile."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux")


def test_this_folder_passes_in_the_interpreter(request):
    """Triton reads its switch when it is imported, hence a process of its own."""
    import triton  # noqa: F401

    if request.config.getoption("device"):
        pytest.skip("this run has a device of its own")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--device", "cpu"]
    files = HERE / "test_values.py", HERE / "test_guard.py", HERE / "test_rows.py"
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [*command, *files], cwd=HERE.parents[1], env=environment, capture_output=True, text=True, timeout=1200
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]
    assert "skipped" not in done.stdout.splitlines()[-1]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("stage", "dtype", "features", "with_everything"),
    [
        ("forward", torch.float32, 64, True),
        ("pullback", torch.float16, 80, True),
        ("pushforward", torch.bfloat16, 64, False),
        ("curvature", torch.bfloat16, 64, False),
        ("curvature", torch.bfloat16, 256, True),
    ],
    ids=str,
)
def test_each_kernel_compiles_within_the_chips_shared_memory(stage, dtype, features, with_everything, capability):
    from tests.kernels import compiling

    case = compiling.configuration(stage, dtype, features, with_everything)
    _, kernels = compiling.first_that_fits(case, capability)
    assert len(kernels) == (2 if stage in ("pullback", "curvature") else 1)
    for kernel in kernels:
        assert kernel.asm["cubin"] and f"sm_{capability}" in kernel.asm["ptx"]
        assert "mma" in kernel.asm["ptx"], "its products do not run on the matrix units"


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("with_dg", [True, False])
def test_the_row_kernels_compile(with_dg, capability):
    from funcgrad._primitives.row_triton import launch
    from tests.kernels import compiling

    x, statistic = torch.ones(3, 768, dtype=torch.bfloat16), torch.ones(3, 1, dtype=torch.float32)
    with compiling.compiling_for(capability) as kernels:
        launch.normalise_curvature(x, [statistic, statistic], x, x if with_dg else None, x)
        launch.gelu_curvature(x, [], x, x if with_dg else None, x)
    assert [f"sm_{capability}" in kernel.asm["ptx"] for kernel in kernels] == [True, True]
