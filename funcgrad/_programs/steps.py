"""What the steps of a program can call: aten operators, and a few functions of funcgrad's own.

Files name these, so their meaning must never change.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad._primitives.attention import attention_stage
from funcgrad._primitives.kernel import Kernel, Operand
from funcgrad._primitives.recurrence import Recurrence
from funcgrad._programs.operands import Argument
from funcgrad._torch import levels, matmul, operators, replaying
from funcgrad._torch.replaying import Operator

_ALLOWED = frozenset(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward _conj
    _fft_c2c _fft_c2r _fft_r2c _fused_rms_norm_backward _grouped_mm
    _log_softmax_backward_data _neg_view _prelu_kernel_backward _softmax_backward_data
    _to_copy _trilinear _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward _upsample_nearest_exact1d _upsample_nearest_exact1d_backward
    _upsample_nearest_exact2d _upsample_nearest_exact2d_backward _upsample_nearest_exact3d
    _upsample_nearest_exact3d_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward addbmm addmm addmv
    addr avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward baddbmm binary_cross_entropy_backward
    block_diag bmm cat channel_shuffle cholesky_solve col2im complex constant_pad_nd convolution convolution_backward
    cumprod cumsum diag_embed diagonal diagonal_backward diagonal_scatter dot elu_backward embedding
    embedding_dense_backward expand fill flip fractional_max_pool2d_backward fractional_max_pool3d_backward gather
    gelu_backward glu_backward glu_backward_jvp glu_jvp hardshrink_backward hardsigmoid_backward hardswish_backward
    hardtanh_backward huber_loss_backward im2col index index_add index_copy index_fill index_put index_select
    leaky_relu_backward linalg_cross linalg_lu_solve linalg_matrix_exp linalg_solve_triangular log_sigmoid_backward
    masked_fill masked_scatter masked_scatter_backward masked_select max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward max_unpool2d max_unpool3d mean mm mse_loss_backward mv nansum narrow_copy
    native_batch_norm_backward native_dropout_backward native_group_norm_backward native_layer_norm_backward
    nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward ormqr permute pixel_shuffle
    pixel_unshuffle put reflection_pad1d reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward
    reflection_pad3d reflection_pad3d_backward repeat replication_pad1d replication_pad1d_backward replication_pad2d
    replication_pad2d_backward replication_pad3d replication_pad3d_backward roll rot90 rrelu_with_noise_backward rsub
    scatter scatter_add scatter_reduce select select_backward select_scatter slice slice_backward slice_scatter
    smooth_l1_loss_backward soft_margin_loss_backward softplus_backward softshrink_backward split split_with_sizes
    stack sum t take trace transpose triangular_solve tril triu unbind unfold unfold_backward unsafe_split
    upsample_bicubic2d upsample_bicubic2d_backward upsample_bilinear2d upsample_bilinear2d_backward upsample_linear1d
    upsample_linear1d_backward upsample_nearest1d upsample_nearest1d_backward upsample_nearest2d
    upsample_nearest2d_backward upsample_nearest3d upsample_nearest3d_backward upsample_trilinear3d
    upsample_trilinear3d_backward vdot view_as_complex view_as_real
    """.split()  # noqa: SIM905
)
"""With those that torch tags as pointwise, the operators that a file may name."""


def _window(flat: Tensor, offset: int, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    flat = flat.contiguous()
    return flat.as_strided(shape, stride, flat.storage_offset() + offset)


def fill_window(flat: Tensor, values: Tensor, offset: int, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    flat = flat.contiguous()
    _window(flat, offset, shape, stride).copy_(values)
    return flat


def _kernel(make: Callable[..., Kernel]) -> Operator:
    def call(*tensors: Operand, **settings: object) -> tuple[Operand, ...]:
        kernel = make(**settings)
        return kernel(*tensors) if levels.depth() else kernel.run(*tensors)

    return call


@dataclass(frozen=True, eq=False)
class Operation:
    """The target of a node in a linearised product."""

    name: str
    call: Operator
    may_alias: bool
    """Whether the result may share memory with an argument."""
    can_vmap: bool = True

    @property
    def __name__(self) -> str:
        return self.name.replace(".", "_")

    def __call__(self, *args: Argument, **kwargs: Argument) -> Argument:
        return self.call(*args, **kwargs)


def _with_window(flat: Tensor, *window: Argument) -> Tensor:
    return fill_window(flat.clone(), *window)


_CUSTOM_OPERATIONS = {
    step.name: step
    for step in (
        Operation("item", operator.getitem, may_alias=True),
        Operation("reshape", torch.reshape, may_alias=True),
        Operation("contiguous", Tensor.contiguous, may_alias=True),
        Operation("cast", lambda tensor, dtype: tensor.to(dtype), may_alias=True),
        Operation("linear", matmul.linear, may_alias=False),
        Operation("window", _window, may_alias=True, can_vmap=False),
        Operation("with_window", _with_window, may_alias=False, can_vmap=False),
        Operation("attention", _kernel(attention_stage), may_alias=False),
        Operation("recurrence", _kernel(Recurrence), may_alias=False),
    )
}


@functools.cache
def operation(name: str) -> Operation:
    if name in _CUSTOM_OPERATIONS:
        return _CUSTOM_OPERATIONS[name]
    if name == "aten.view_as_real.default":
        # The copy that resolved a lazy conjugation is not among the steps.
        return Operation(name, lambda tensor: torch.view_as_real(tensor.resolve_conj()), may_alias=True)
    func = operators.find(name)
    facts = operators.facts(func)
    # Only the allowed operators are trusted never to return an alias that their schema does not declare.
    fresh = not facts.is_view and is_allowed(name)
    return Operation(name, replaying.without_python_wrapper(func), not fresh, operators.has_vmap_rule(func))


def as_step(target: Argument, args: list[Argument]) -> tuple[str, list[Argument]]:
    """The name and the arguments of a recorded call."""
    if isinstance(target, Operation):
        return target.name, args
    if target is operator.getitem:
        return "item", args
    name = operators.facts(target).name
    if name in ("aten.cudnn_batch_norm_backward.default", "aten.miopen_batch_norm_backward.default"):
        # A file may name only the native operator, which every device has.
        input, cotangent, *statistics, eps = args[:8]
        return "aten.native_batch_norm_backward.default", [cotangent, input, *statistics, True, eps, [True] * 3]
    return name, args


def is_allowed(name: str) -> bool:
    """Whether a file may name it."""
    if name in _CUSTOM_OPERATIONS:
        return True
    func = operators.find(name) if name.startswith("aten.") else None
    if func is None:
        return False
    facts = operators.facts(func)
    return (facts.short in _ALLOWED or facts.is_pointwise) and not (facts.written or facts.is_random)
