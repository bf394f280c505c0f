"""Every building block on the accelerator, against its plain formula in float64 on the CPU."""

import pytest

from tests.compositions import compose, subsets
from tests.primitives.blocks import BLOCKS
from tests.references import assert_close

COMPOSITIONS = [(), ("grad", "vmap"), ("grad", "jvp"), ("grad", "grad"), ("grad", "jvp", "vmap")]


@pytest.mark.parametrize("name", BLOCKS)
def test_compositions(name, setting):
    block, formula, make = BLOCKS[name]
    args = make()
    placed = setting.place(args)
    for steps in COMPOSITIONS:
        batched = subsets(len(args), steps)[0]
        with setting.entered():
            found = compose(block, placed, steps, batched)
        assert_close(setting.fetch(found), compose(formula, args, steps, batched), setting.tolerance(1e-9))
