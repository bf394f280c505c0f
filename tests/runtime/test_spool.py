"""What does not fit in memory goes to the disk encrypted, and comes back as it was."""

import gc
import io
import sys
import tempfile
import weakref

import pytest
import torch
from torch import nn

import funcgrad
from funcgrad._runtime.spool import EncryptedFile, Spool
from tests.references import assert_close

SECRET = 0.123456789


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Temporary files keep their contents here, as the blocks of a disk do."""

    def lasting_file():
        return open(tmp_path / f"blocks-{len(list(tmp_path.iterdir()))}", "w+b")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile, "TemporaryFile", lasting_file)
    return lambda: b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def leave_no_room(monkeypatch):
    init = Spool.__init__
    monkeypatch.setattr(Spool, "__init__", lambda self, in_memory: init(self, 0))


def loader():
    """It writes each batch into the memory of the last. Every sample holds the secret."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.empty(4, 3), torch.empty(4, dtype=torch.long)
    for _ in range(3):
        x.normal_(generator=generator)[:, 0] = SECRET
        yield x, y.random_(2, generator=generator)


class Loader:
    def __iter__(self):
        return loader()


def reloaded(op):
    op.save(buffer := io.BytesIO())
    return funcgrad.load(io.BytesIO(buffer.getvalue()))


def dense(make, model, data, then=lambda op: op):
    return then(make(funcgrad.objective(model, data), max_memory=0)).to_dense()


def of_a_function(model, data):
    x = torch.cat([x.clone() for x, _ in data])
    f = lambda w, x: (x @ w).tanh().sum()
    return funcgrad.hessian_operator(f, torch.ones(3), args=[x], max_memory=0).to_dense()


def influence(model, data):
    identity = funcgrad.Operator(lambda v: v, dict(model.named_parameters()))
    return funcgrad.influence(model, data, next(loader()), curvature=identity, max_memory=64)


def training_influence(model, data):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return funcgrad.training_influence(model, optimizer, data, next(loader()), max_memory=0).scores


CALLS = {
    "hessian": lambda model, data: dense(funcgrad.hessian_operator, model, data),
    "fisher": lambda model, data: dense(funcgrad.empirical_fisher_operator, model, data),
    "saved": lambda model, data: dense(funcgrad.ggn_operator, model, data, reloaded),
    "function": of_a_function,
    "grad_gram": lambda model, data: funcgrad.grad_gram(model, data, max_memory=1, chunk_size=5),
    "ntk": lambda model, data: funcgrad.ntk(model, data, max_memory=1, chunk_size=5),
    "influence": influence,
    "training_influence": training_influence,
}


@pytest.mark.parametrize("name", CALLS)
def test_no_call_leaves_data_or_weights_readable_on_the_disk(name, disk, monkeypatch):
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2))
    nn.init.constant_(model[0].bias, SECRET)
    expected = CALLS[name](model, [(x.clone(), y.clone()) for x, y in loader()])
    leave_no_room(monkeypatch)
    assert_close(CALLS[name](model, Loader()), expected)
    assert len(disk()) >= 12 * 3 * 8
    assert torch.tensor(SECRET).numpy().tobytes() not in disk()


@pytest.mark.parametrize("make", [funcgrad.hessian_operator, funcgrad.empirical_fisher_operator])
def test_images_from_the_disk_get_their_first_dropout_masks(make, monkeypatch):
    model = nn.Sequential(nn.Dropout(), nn.Conv2d(2, 2, 2), nn.Tanh(), nn.Flatten())
    images = torch.randn(3, 2, 2, 3).contiguous(memory_format=torch.channels_last)
    f, v = funcgrad.objective(model, (images, torch.randint(4, (3,)))), torch.randn(18)
    torch.manual_seed(1)
    expected = make(f) @ v
    leave_no_room(monkeypatch)
    torch.manual_seed(1)
    assert_close(make(f, max_memory=0) @ v, expected)


def test_an_operator_lets_go_of_the_batches_that_it_has_written(monkeypatch):
    leave_no_room(monkeypatch)
    storages = []

    class Fresh:
        def __iter__(self):
            for x, y in loader():
                storages.append(weakref.ref((x := x.clone()).untyped_storage()))
                yield x, y.clone()

    f = funcgrad.objective(nn.Linear(3, 2), Fresh())
    for make in funcgrad.hessian_operator, funcgrad.empirical_fisher_operator:
        op = make(f, max_memory=0)
        gc.collect()
        assert "0 of 3" in repr(op) and storages and not any(storage() for storage in storages)


def test_tensors_come_back_as_they_were():
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    tensors = [image, torch.randn(3, 5).T, torch.rand(7) > 0.5, torch.randn(2).bfloat16(), torch.randn(300_000)]
    tensors += [(torch.randn(2) * 1j).conj(), torch.ones(0), torch.ones((), requires_grad=True)]
    read = EncryptedFile().write({"tensors": tensors, "others": [image[:, 1:], torch.eye(2).to_sparse(), 3]})
    read()["tensors"][0].add_(1)
    torch.testing.assert_close(read()["tensors"], tensors, rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(read()["others"], [image[:, 1:], torch.eye(2).to_sparse(), 3], rtol=0, atol=0)
    assert read()["tensors"][-1].requires_grad


def test_the_file_has_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    read = Spool(0).keep(torch.ones(3))
    # Windows removes the name only with the last handle, which also a crash closes.
    assert sys.platform == "win32" or not list(tmp_path.iterdir())
    assert read().tolist() == [1, 1, 1]


def test_equal_tensors_differ_on_the_disk_and_take_the_place_of_dropped_ones(disk):
    file = EncryptedFile()
    first, second = file.write(torch.zeros(4)), file.write(torch.zeros(4))
    assert len(disk()) == 64 and disk()[:32] != disk()[32:]
    del first
    third = file.write(torch.ones(4))
    assert len(disk()) == 64 and second().tolist() == [0] * 4 and third().tolist() == [1] * 4
