"""Saved operators: round trips, the file of each format version, and files that are not right."""

import copy
import functools
import hashlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import funcgrad
from funcgrad._files import container
from tests.curvature.test_operators import classifier
from tests.references import assert_close

DATA = Path(__file__).parent.parent / "data"


def saved(op):
    op.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(scope="module")
def example():
    torch.manual_seed(0)
    model, x, y = classifier(0.2)
    f = funcgrad.objective(model.double(), [(x.double(), y)] * 2)
    op = (funcgrad.hessian_operator(f) - 2 * funcgrad.empirical_fisher_operator(f)).damped(0.1)
    return op, saved(op)


@functools.cache
def parts_of(raw):
    metadata = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])["__metadata__"]
    return safetensors.torch.load(raw), metadata


def rewritten(raw, text=None, **changes):
    """With another description, and a checksum to match."""
    tensors, metadata = parts_of(raw)
    if text is not None:
        changes.update(description=text, sha256=hashlib.sha256(text.encode()).hexdigest())
    return io.BytesIO(safetensors.torch.save(tensors, {**metadata, **changes}))


def test_a_fresh_process_needs_neither_model_nor_data(example, tmp_path):
    op, raw = example
    op.save(tmp_path / "op")
    code = (
        "import funcgrad, io, sys, torch\n"
        "torch.save([funcgrad.load(f).to_dense() for f in ('op', io.BytesIO(sys.stdin.buffer.read()))], 'dense')"
    )
    subprocess.run([sys.executable, "-c", code], input=raw, cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "dense"), [op.to_dense()] * 2)


def test_a_loaded_operator_saves_again_over_its_own_file(example, tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_COPIED_UP_TO", 0)
    example[0].save(path := tmp_path / "op")
    first = funcgrad.load(path)
    (3 * first).save(path)
    assert_close(funcgrad.load(path).to_dense(), 3 * first.to_dense())
    assert first.blocks == example[0].blocks


@pytest.mark.skipif(sys.platform == "win32", reason="Windows locks a mapped file")
def test_a_file_that_is_overwritten_in_place_never_gives_other_products(example, tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_COPIED_UP_TO", 0)
    model, x, y = classifier()
    kfac = funcgrad.kfac_operator(funcgrad.objective(model, (x, y)))
    kfac.save(tmp_path / "kfac")
    example[0].save(tmp_path / "exact")
    os.utime(tmp_path / "exact", (0, 0))
    blocks, batches = funcgrad.load(tmp_path / "kfac"), funcgrad.load(tmp_path / "exact")
    for path in tmp_path.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert_close(blocks.to_dense(), kfac.to_dense())
    with pytest.raises(ValueError, match="Load it again"):
        batches.to_dense()


@pytest.mark.parametrize("params", [torch.tensor(2.0), (torch.ones(2), {"a": [torch.ones(1, 2)], 3: torch.ones(0)})])
def test_structures_survive(params):
    op = funcgrad.hessian_operator(lambda p: funcgrad.ravel(p).pow(3).sum(), params)
    assert_close(funcgrad.load(io.BytesIO(saved(op))) @ params, op @ params)


def test_sparse_constants():
    sparse = torch.randn(4, 4).relu().to_sparse()
    with pytest.warns(funcgrad.FallbackWarning):
        op = funcgrad.hessian_operator(lambda x: torch.sparse.mm(sparse, x).square().sum(), torch.ones(4, 1))
    assert_close(funcgrad.load(io.BytesIO(saved(op))).to_dense(), 2 * sparse.to_dense().T @ sparse.to_dense())


def test_format_1_still_opens():
    expected = safetensors.torch.load_file(DATA / "operator-1-products.safetensors")
    assert_close(funcgrad.load(DATA / "operator-1.safetensors") @ expected["V"], expected["products"], 1e-9)


def test_format_2_still_opens():
    """The file holds every kind of part and block."""
    expected = safetensors.torch.load_file(DATA / "operator-2-products.safetensors")
    assert_close(funcgrad.load(DATA / "operator-2.safetensors") @ expected["V"], expected["products"], 1e-8)


def test_a_file_has_the_oldest_version_that_can_hold_it(example):
    op, raw = example
    amounts = {name: 3.0 + place for place, name in enumerate(op.blocks)}
    inverse = op.damped(amounts).inverse(preconditioner=torch.ones(op.shape[0]))
    assert [parts_of(each)[1]["version"] for each in (raw, saved(op.damped(amounts)), saved(inverse))] == [
        "1",
        "2",
        "2",
    ]
    v = torch.randn(op.shape[0])
    assert_close(op.damped(amounts) @ (funcgrad.load(io.BytesIO(saved(inverse))) @ v), v, 1e-8)
    with pytest.raises(ValueError, match="version 1"):
        funcgrad.load(rewritten(saved(inverse), version="1"))


def test_an_operator_that_the_first_release_pickled_still_opens():
    op = torch.load(DATA / "function-operator-1.pt", weights_only=False)
    v = torch.arange(3.0, dtype=op.dtype)
    assert_close(op.damped(1) @ v, 2 * v.flip(0) + 4 * v)
    assert_close(op @ (op.inverse() @ v), v, 1e-4)


@pytest.mark.parametrize("place", range(3), ids=["kronecker", "power", "inverse"])
def test_operators_that_the_second_release_pickled_still_open(place):
    op, dense = torch.load(DATA / "operators-2.pt", weights_only=False)[place]
    assert_close(op.to_dense(), dense, 1e-8)
    assert_close(op.inverse().to_dense(), dense.inverse(), 1e-8)


def test_the_tensors_of_a_file_are_aligned(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_COPIED_UP_TO", 0)
    mask, half = torch.tensor([True, False, True]), torch.randn(3).half()
    f = lambda x: torch.fft.fft(x.masked_fill(mask, 0) * half + x).abs().pow(3).sum()
    op = funcgrad.hessian_operator(f, torch.randn(3))
    op.save(tmp_path / "op")
    raw = (tmp_path / "op").read_bytes()
    length = int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8 : 8 + length])
    starts = {
        tensor.element_size(): length + header[name]["data_offsets"][0] for name, tensor in parts_of(raw)[0].items()
    }
    assert len(starts) > 1 and not any(start % size for size, start in starts.items())
    assert_close(funcgrad.load(tmp_path / "op").to_dense(), op.to_dense())


def test_saving_by_the_rules_of_windows(example, tmp_path, monkeypatch):
    """A file that is open cannot be renamed, and one that is mapped cannot be replaced."""

    def locked(self, target):
        assert str(self) not in [file.path for file in psutil.Process().open_files()]
        raise PermissionError(13, "Access is denied")

    example[0].save(path := tmp_path / "op")
    before = path.read_bytes()
    assert len(saved(example[0])) == len(before)
    monkeypatch.setattr(Path, "replace", locked)
    with pytest.raises(PermissionError, match="another name"):
        (2 * example[0]).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_a_failed_save_leaves_the_old_file(example, tmp_path, monkeypatch):
    def interrupted(descriptor):
        assert os.fstat(descriptor).st_mode == path.stat().st_mode, "the draft is no more readable than the file"
        raise KeyboardInterrupt

    (path := tmp_path / "op").write_bytes(b"old")
    path.chmod(0o600)
    monkeypatch.setattr(os, "fsync", interrupted)
    with pytest.raises(KeyboardInterrupt):
        example[0].save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_large_file_is_checked_as_it_is_used(example, monkeypatch):
    monkeypatch.setattr(container, "_CHECKED_AT_ONCE", 0)
    op = funcgrad.load(io.BytesIO(example[1][:-1] + bytes([example[1][-1] ^ 1])))
    with pytest.raises(ValueError, match="checksum"):
        op.to_dense()


@settings(max_examples=200)
@given(st.data())
def test_any_damage_is_refused_or_harmless(example, data):
    op, raw = example
    at = data.draw(st.randoms()).randrange(len(raw))
    with pytest.raises(ValueError, match=r"truncated|empty"):
        funcgrad.load(io.BytesIO(raw[:at]))
    try:
        loaded = funcgrad.load(io.BytesIO(raw[:at] + bytes([raw[at] ^ data.draw(st.integers(1, 255))]) + raw[at + 1 :]))
    except ValueError as error:
        assert any(words in str(error) for words in ("altered", "not a funcgrad", "newer"))
    else:
        assert_close(loaded.to_dense(), op.to_dense())


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["value", "symbol"]), inner),
    max_leaves=4,
)


@settings(max_examples=200)
@given(JSON, st.randoms())
def test_any_description_loads_or_is_refused(example, value, numbers):
    holder = description = json.loads(parts_of(example[1])[1]["description"])
    while True:
        key = numbers.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], list | dict) and holder[key] and numbers.random() < 0.85):
            break
        holder = holder[key]
    holder[key] = copy.deepcopy(value)
    try:
        assert funcgrad.load(rewritten(example[1], json.dumps(description))).shape == (39, 39)
    except ValueError as error:
        assert "damaged" in str(error)


@pytest.mark.parametrize("name", ["aten.from_file.default", "aten.add_.Tensor", "os.system", "aten.__class__.mro"])
def test_only_allowed_operations(example, name):
    text = parts_of(example[1])[1]["description"].replace("aten.mul.Tensor", name)
    with pytest.raises(ValueError, match="not an allowed operation"):
        funcgrad.load(rewritten(example[1], text))


def test_other_files(example, tmp_path):
    torch.save(torch.ones(2), pickled := tmp_path / "weights.pt")
    for file, words in [
        (pickled, "not a funcgrad operator"),
        (io.BytesIO(safetensors.torch.save({"a": torch.ones(2)})), "not a funcgrad operator"),
        (rewritten(example[1], version="3"), "newer"),
        (rewritten(example[1], "[" * 10**6 + "]" * 10**6), "nested"),
        (rewritten(example[1], " " * (65 << 20)), "longer"),
        (io.BytesIO(), r"seek\(0\)"),
    ]:
        with pytest.raises(ValueError, match=words):
            funcgrad.load(file)
    with pytest.raises(FileNotFoundError):
        funcgrad.load(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="folder"):
        example[0].save(tmp_path / "missing" / "op")
    with pytest.raises(TypeError, match="binary buffer"):
        example[0].save(io.StringIO())
