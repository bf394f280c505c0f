import subprocess
import sys
from pathlib import Path

import pytest

OUTCOMES = {
    "torch._softmax_backward_data": "right",
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu": "right",
    "torch._C._functorch.peek_interpreter_stack": "right",
    "torch._C._functorch.get_interpreter_stack": "refused",
    "torch._C._len_torch_function_stack": "refused",
}


@pytest.mark.skipif(sys.platform != "linux", reason="it forks a process that has imported torch")
def test_a_torch_that_lacks_an_api_gives_the_right_result_or_names_it():
    command = [sys.executable, "-m", "tests.torch_fence.lacking", *OUTCOMES]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert dict(line.split("\t") for line in done.stdout.splitlines()) == OUTCOMES
