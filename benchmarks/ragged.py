"""Samples of unlike sizes, as graphs or as padded text, beside the loop that a user would write."""

import torch

import funcgrad
from benchmarks import gradients, reductions, workloads
from benchmarks.measure import Job


def graph_loss(work, graphs):
    return work.loss(work.model(graphs), graphs.y)


def graph_backward(work):
    params = list(work.model.parameters())
    return lambda: torch.autograd.grad(graph_loss(work, work.batch), params)


def loop_over_graphs(work):
    """The graphs are taken apart beforehand, which is not timed."""
    params = gradients.trainable(work)
    singles = [type(work.batch).from_data_list([graph]) for graph in work.batch.to_data_list()]

    def call():
        grads = [torch.autograd.grad(graph_loss(work, single), list(params.values())) for single in singles]
        return {name: torch.stack(rows) for name, rows in zip(params, zip(*grads))}

    return call


def two_graphs(work):
    return work._replace(batch=type(work.batch).from_data_list(work.batch[:2]))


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


GRAPH_ROWS = {"backward": graph_backward, "funcgrad": gradients.our_rows, "loop": loop_over_graphs}
PADDED_SUMS = {
    "backward": padded_backward,
    "funcgrad": reductions.our_sum,
    "funcgrad, Samples.unpadded": our_unpadded_sum,
    "loop over trimmed rows": reductions.clipped(loop_over_trimmed_rows),
}
JOBS = {
    "rows/graphs": Job(workloads.graphs, GRAPH_ROWS, two_graphs),
    "clip/lora_padded": Job(workloads.lora_padded, PADDED_SUMS, two_short_rows),
}
