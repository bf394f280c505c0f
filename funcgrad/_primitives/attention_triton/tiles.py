# mypy: ignore-errors
"""What the kernels share: reading, writing and scoring one tile.

`problem` is a `launch.Problem`, and a tensor is a `launch.Strided`. `place` is one head's index on the three leading
axes. `rows` are indices of queries and `columns` of keys. A tile of scores may be transposed: its functions
take `rows` and `columns` as a column and a row vector, or the reverse, and their factors in the matching order.
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def locate(batch, heads, tiles):
    """This program's head, as a flat index and as a place, and which of that head's tiles it has."""
    head = tl.program_id(0) // tiles
    place = (head // heads // batch, head // heads % batch, head % heads)
    return head.to(tl.int64), place, tl.program_id(0) % tiles


@triton.jit
def locate_queries(problem, batch, heads, ROWS: tl.constexpr):
    """This program's head and queries, and how many keys they can see. Those that see the most start first."""
    tiles = tl.cdiv(problem.rows, ROWS)
    head, place, tile = locate(batch, heads, tiles)
    start = (tiles - 1 - tile) * ROWS
    visible = problem.columns
    if problem.causal:
        visible = tl.minimum(start + ROWS, problem.columns)
    return head, place, start + tl.arange(0, ROWS), visible


@triton.jit
def _addresses(tensor, place, rows, columns):
    start = place[0].to(tl.int64) * tensor.outer + place[1].to(tl.int64) * tensor.batch
    start += place[2].to(tl.int64) * tensor.head
    return tensor.data + start + rows.to(tl.int64) * tensor.row + columns.to(tl.int64) * tensor.column


@triton.jit
def _window(tensor, place, positions, length):
    features = tl.arange(0, tensor.width)[None, :]
    inside = positions[:, None] < length
    if tensor.size != tensor.width:
        inside = inside & (features < tensor.size)
    return _addresses(tensor, place, positions[:, None], features), inside


@triton.jit
def load(tensor, place, positions, length):
    """The features at these positions, with zeros beyond the tensor's ends."""
    addresses, inside = _window(tensor, place, positions, length)
    return tl.load(addresses, mask=inside, other=0.0)


@triton.jit
def store(tensor, place, positions, length, values):
    addresses, inside = _window(tensor, place, positions, length)
    tl.store(addresses, values.to(tensor.data.dtype.element_ty), mask=inside)


@triton.jit
def load_per_query(problem, vectors, index, rows):
    """From vector `index` of a contiguous stack of vectors with one entry for each query."""
    return tl.load(vectors + index * problem.rows + rows, mask=rows < problem.rows, other=0.0)


@triton.jit
def store_per_query(problem, vectors, index, rows, values):
    tl.store(vectors + index * problem.rows + rows, values, mask=rows < problem.rows)


@triton.jit
def product(left, right, total=None):
    """`total + left @ right` in float32, with `left` rounded to the dtype of `right`."""
    left = left.to(right.dtype)
    if _INTERPRETED:
        # The interpreter would multiply the bits of bfloat16 as integers.
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total)
    elif right.dtype == tl.float32:
        # Three TF32 products keep float32's precision, and still run on the matrix units.
        total = tl.dot(left, right, total, input_precision="tf32x3")
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def product_tangent(left, left_tangent, right, right_tangent):
    """The tangent of `left @ right'`."""
    return product(left, tl.trans(right_tangent), product(left_tangent, tl.trans(right)))


@triton.jit
def scores(problem, place, left, right, rows, columns):
    """S, which is minus infinity wherever a query does not see a key."""
    s = product(left, tl.trans(right)) * problem.scale
    last = problem.columns - 1
    if problem.causal:
        last = tl.minimum(rows, last)
    seen = columns <= last
    if problem.mask is not None:
        inside = (rows < problem.rows) & (columns < problem.columns)
        mask = tl.load(_addresses(problem.mask, place, rows, columns), mask=inside, other=0)
        if problem.additive:
            s += mask.to(tl.float32)
        else:
            seen = seen & (mask != 0)
    return tl.where(seen, s, -float("inf"))


@triton.jit
def exp(x):
    """Two instructions. `tl.exp` takes five, to keep results below 1e-38."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def dropout(problem, place, rows, columns):
    """M, as `BlockAttention.kept` makes it."""
    multiplier = 1.0
    if problem.column_seeds is not None:
        row_seeds = tl.load(_addresses(problem.row_seeds, place, rows, rows * 0), mask=rows < problem.rows, other=0)
        addresses = _addresses(problem.column_seeds, place, columns * 0, columns)
        column_seeds = tl.load(addresses, mask=columns < problem.columns, other=0)
        bits = (row_seeds ^ column_seeds) * 0x7FEB352D
        bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x31848BAB
        multiplier = tl.where(bits >= problem.threshold, problem.boost, 0.0)
    elif problem.row_seeds is not None:
        inside = (rows < problem.rows) & (columns < problem.columns)
        keep = tl.load(_addresses(problem.row_seeds, place, rows, columns), mask=inside, other=0)
        multiplier = tl.where(keep != 0, problem.boost, 0.0)
    return multiplier


@triton.jit
def reciprocal(total):
    """Of a row's total weight. Zero for a query that sees no key."""
    return tl.where(total == 0, 0.0, 1 / tl.where(total == 0, 1.0, total))
