"""Samples of unlike sizes, as graphs or as padded text, beside the loop that a user would write."""

import torch

import funcgrad
from benchmarks import gradients, machine, reductions, workloads
from benchmarks.measure import Job


def graph_loss(work, graphs):
    return work.loss(work.model(graphs), graphs.y)


def graph_backward(work):
    params = list(work.model.parameters())
    return lambda: torch.autograd.grad(graph_loss(work, work.batch), params)


def our_one_pass(work):
    return lambda: funcgrad.per_sample_grads(work.model, funcgrad.Samples.graphs(work.batch), work.loss)


def collated(like, graphs):
    """PyTorch Geometric follows the device only on CUDA."""
    batch = type(like).from_data_list(graphs)
    return batch if machine.device.type in ("cpu", "cuda") else machine.to_device(batch)


def taken_apart(graphs):
    return [collated(graphs, [graph]) for graph in graphs.to_data_list()]


def rows_of_each(work, singles):
    params = gradients.trainable(work)
    grads = [torch.autograd.grad(graph_loss(work, single), list(params.values())) for single in singles]
    return {name: torch.stack(rows) for name, rows in zip(params, zip(*grads))}


def loop_over_graphs(work):
    return lambda: rows_of_each(work, taken_apart(work.batch))


def loop_over_single_graphs(work):
    singles = taken_apart(work.batch)
    return lambda: rows_of_each(work, singles)


def two_graphs(work):
    return work._replace(batch=collated(work.batch, work.batch[:2]))


def padded_backward(work):
    params = list(gradients.trainable(work).values())
    return lambda: torch.autograd.grad(work.model(**work.batch).loss, params)


def our_unpadded_sum(work):
    def call():
        samples = funcgrad.Samples.unpadded(work.batch)
        return funcgrad.clipped_grad_sum(work.model, samples, max_norm=reductions.MAX_NORM).grads

    return call


def loop_over_trimmed_rows(work):
    params = gradients.trainable(work)

    def call():
        grads = []
        for ids, length in zip(work.batch["input_ids"], work.batch["attention_mask"].sum(1).tolist()):
            trimmed = ids[None, :length]
            grads.append(torch.autograd.grad(work.model(input_ids=trimmed, labels=trimmed).loss, list(params.values())))
        return {name: torch.stack(rows) for name, rows in zip(params, zip(*grads))}

    return call


def two_short_rows(work):
    return work._replace(batch={key: column[:2, :8] for key, column in work.batch.items()})


LOOPS = {"loop": loop_over_graphs, "loop, taken apart beforehand": loop_over_single_graphs}
GRAPH_GRADS = {
    "backward": graph_backward,
    "funcgrad": gradients.our_grads,
    "funcgrad, Samples.graphs": our_one_pass,
    **LOOPS,
}
FORCE_GRADS = {"backward": graph_backward, "funcgrad": gradients.our_grads, **LOOPS}
PADDED_SUMS = {
    "backward": padded_backward,
    "funcgrad": reductions.our_sum,
    "funcgrad, Samples.unpadded": our_unpadded_sum,
    "loop over trimmed rows": reductions.clipped(loop_over_trimmed_rows),
}
JOBS = {
    "grads/graphs": Job(workloads.graphs, GRAPH_GRADS, two_graphs),
    "grads/forces": Job(workloads.forces, FORCE_GRADS, two_graphs),
    "clip/lora_padded": Job(workloads.lora_padded, PADDED_SUMS, two_short_rows),
}
