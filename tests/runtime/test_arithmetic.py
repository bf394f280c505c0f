import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from funcgrad._runtime import ranks
from funcgrad._runtime.devices import rounding
from funcgrad._torch import matmul

DTYPES = [torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.complex128]


@given(sizes=st.lists(st.integers(0, 9), min_size=1, max_size=5), dtype=st.sampled_from(DTYPES))
def test_every_unit_vector_has_a_checksum_of_its_own(sizes, dtype):
    vectors = [torch.zeros(sum(sizes)), *torch.eye(sum(sizes))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "_WORDS_PER_BLOCK", 4)
        sums = {ranks.checksum(vector.to(dtype).split(sizes)) for vector in vectors}
    assert len(sums) == len(vectors)


def test_a_checksum_reads_values_and_not_their_layout():
    x = torch.randn(3, 4)
    assert ranks.checksum([x.T.contiguous().T, x[0, 0]]) == ranks.checksum([x, x[0, 0].clone()])
    assert ranks.checksum([x]) != ranks.checksum([x.nextafter(x + 1)])


@pytest.mark.parametrize(("in_matmul", "in_cudnn", "bits"), [(False, False, 24), (True, False, 11), (False, True, 11)])
def test_rounding_counts_tf32(in_matmul, in_cudnn, bits):
    try:
        torch.backends.cuda.matmul.allow_tf32 = in_matmul
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=in_cudnn):
            assert rounding(torch.float32, torch.device("cuda")) == 2**-bits
            assert rounding(torch.float64, torch.device("cuda")) == 2**-53
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize(
    ("vendor", "instructions", "chosen"),
    [("AuthenticAMD", "AVX512", True), ("AuthenticAMD", "AVX2", False), ("GenuineIntel", "AVX512", False)],
)
def test_the_matrix_kernel_follows_from_the_chip(vendor, instructions, chosen, monkeypatch):
    monkeypatch.setattr(matmul, "_processor", lambda: f"vendor_id : {vendor}")
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert matmul._wins.__wrapped__(instructions) == chosen
