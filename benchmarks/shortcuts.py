"""What funcgrad's own way to apply an autograd Function saves, on the workloads whose time is the host's."""

from unittest import mock

from benchmarks import gradients, reductions
from funcgrad._torch import dispatch


def with_stock_apply(prepare):
    return lambda work: mock.patch.object(dispatch, "AVAILABLE", False)(prepare(work))


def contenders(prepare):
    return {"backward": gradients.backward, "funcgrad": prepare, "funcgrad, stock apply": with_stock_apply(prepare)}


JOBS = {
    "apply/clip": gradients.job("thin", contenders(reductions.our_sum)),
    "apply/hvp": gradients.job("thin", contenders(gradients.our_hvp)),
}
