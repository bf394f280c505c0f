import tempfile

import pytest
import torch

from funcgrad._runtime import spool


@pytest.mark.parametrize("can_delete", {spool._CAN_DELETE_MAPPED_FILES, False}, ids=lambda can: f"can_delete={can}")
def test_mapped_copies_are_equal_and_writable_and_leave_no_file(can_delete, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_CAN_DELETE_MAPPED_FILES", can_delete)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tensors = [torch.randn(3, 5).T, torch.rand(7) > 0.5, torch.randn(2).bfloat16(), torch.randn(2) * 1j, torch.ones(0)]
    copies = spool.mapped(tensors)
    torch.testing.assert_close(copies, tensors, rtol=0, atol=0)
    assert torch.equal(copies[0].add_(1), tensors[0] + 1)
    del copies
    assert list(tmp_path.iterdir()) == []
