# mypy: ignore-errors
"""The kernels. Each program holds one tile of queries, or of keys, and loops over the tiles of the other.

In the notation of `attention_derivatives`, with G the cotangent, a leading d for a tangent, and sums over a row:

    P = N exp(S - log-sum-exp)      r = sum(P * dS)                    dP = P * (dS - r)
    A = M * (G V')                  D = sum(P * A)                     T = P * (A - D)
    dA = M * (dG V' + G dV')        dD = sum(dP * A + P * dA)          dT = dP * (A - D) + P * (dA - dD)

N is 1 but for rounding. That rounding matters with an additive mask: where it puts a number like -1e30 on a whole
row, the log-sum-exp is that same number, and N is 1 / the number of keys.

The sums come from a first pass over the keys. One pass could subtract them afterwards, but by then P * dS has been
rounded to 16 bits, and where one key takes nearly all the weight the difference would be mostly rounding.
"""

import triton
import triton.language as tl

from funcgrad._primitives.attention_triton.tiles import (
    dropout,
    exp,
    load,
    load_per_query,
    locate,
    locate_queries,
    product,
    product_tangent,
    reciprocal,
    scores,
    store,
    store_per_query,
)

_kernel = triton.jit(do_not_specialize=["batch", "heads"])


@_kernel
def forward(batch, heads, problem, output, log_sum_exp, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """O = (M * P) V. The sums are kept relative to the largest score so far."""
    head, place, rows, visible = locate_queries(problem, batch, heads, ROWS)
    q = load(problem.query, place, rows, problem.rows)
    largest = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, output.width], tl.float32)
    for start in range(0, visible, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        k = load(problem.key, place, columns, problem.columns)
        v = load(problem.value, place, columns, problem.columns)
        s = scores(problem, place, q, k, rows[:, None], columns[None, :])
        new_largest = tl.maximum(largest, tl.max(s, 1))
        shift = tl.where(new_largest == -float("inf"), 0.0, new_largest)
        p = exp(s - shift[:, None])
        decay = exp(largest - shift)
        total = total * decay + tl.sum(p, 1)
        result = product(p * dropout(problem, place, rows[:, None], columns[None, :]), v, result * decay[:, None])
        largest = new_largest
    store(output, place, rows, problem.rows, result * reciprocal(total)[:, None])
    # Like torch's kernels, give 0 for a query that sees no key.
    no_key = total == 0
    store_per_query(
        problem, log_sum_exp, head, rows, tl.where(no_key, 0.0, largest) + tl.log(tl.where(no_key, 1.0, total))
    )


@triton.jit
def _row_sums(problem, tangents, place, rows, visible, shift, q, dq, g, dg, COLUMNS: tl.constexpr):
    """N, r, D and dD. Those that need `tangents` or `g` mean nothing where these are None."""
    total = tl.zeros_like(shift)
    r = tl.zeros_like(shift)
    d = tl.zeros_like(shift)
    mixed = tl.zeros_like(shift)
    for start in range(0, visible, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        k = load(problem.key, place, columns, problem.columns)
        p = exp(scores(problem, place, q, k, rows[:, None], columns[None, :]) - shift[:, None])
        total += tl.sum(p, 1)
        if tangents is not None:
            ds = product_tangent(q, dq, k, load(tangents.key, place, columns, problem.columns)) * problem.scale
            r += tl.sum(p * ds, 1)
        if g is not None:
            v = load(problem.value, place, columns, problem.columns)
            m = dropout(problem, place, rows[:, None], columns[None, :])
            a = m * product(g, tl.trans(v))
            d += tl.sum(p * a, 1)
            if tangents is not None:
                da = m * product_tangent(g, dg, v, load(tangents.value, place, columns, problem.columns))
                mixed += tl.sum(p * (ds * a + da), 1)
    n = reciprocal(total)
    return n, n * r, n * d, n * mixed - (n * r) * (n * d)


@_kernel
def pushforward(batch, heads, problem, tangents, log_sum_exp, result, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """dO = (M * dP) V + (M * P) dV"""
    head, place, rows, visible = locate_queries(problem, batch, heads, ROWS)
    q = load(problem.query, place, rows, problem.rows)
    dq = load(tangents.query, place, rows, problem.rows)
    shift = load_per_query(problem, log_sum_exp, head, rows)
    n, r, _, _ = _row_sums(problem, tangents, place, rows, visible, shift, q, dq, None, None, COLUMNS)
    total = tl.zeros([ROWS, result.width], tl.float32)
    for start in range(0, visible, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        k = load(problem.key, place, columns, problem.columns)
        dk = load(tangents.key, place, columns, problem.columns)
        p = exp(scores(problem, place, q, k, rows[:, None], columns[None, :]) - shift[:, None])
        kept = p * dropout(problem, place, rows[:, None], columns[None, :])
        ds = product_tangent(q, dq, k, dk) * problem.scale
        total = product(kept * (ds - r[:, None]), load(problem.value, place, columns, problem.columns), total)
        total = product(kept, load(tangents.value, place, columns, problem.columns), total)
    store(result, place, rows, problem.rows, total * n[:, None])


@_kernel
def query_gradient(
    batch,
    heads,
    problem,
    tangents,
    cotangent,
    cotangent_tangent,
    output,
    log_sum_exp,
    sums,
    result,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """T K, or with `tangents` dT K + T dK. It leaves each head's N, r, D and dD in `sums`, for `key_gradient`."""
    head, place, rows, visible = locate_queries(problem, batch, heads, ROWS)
    q = load(problem.query, place, rows, problem.rows)
    g = load(cotangent, place, rows, problem.rows)
    shift = load_per_query(problem, log_sum_exp, head, rows)
    if tangents is not None:
        dq = load(tangents.query, place, rows, problem.rows)
        dg = load(cotangent_tangent, place, rows, problem.rows)
        n, r, d, dd = _row_sums(problem, tangents, place, rows, visible, shift, q, dq, g, dg, COLUMNS)
        store_per_query(problem, sums, 4 * head + 1, rows, r)
        store_per_query(problem, sums, 4 * head + 3, rows, dd)
    elif problem.additive:
        n, _, d, _ = _row_sums(problem, None, place, rows, visible, shift, q, None, g, None, COLUMNS)
    else:
        # D is also sum(G * O), which saves the first pass.
        d = tl.sum(g.to(tl.float32) * load(output, place, rows, problem.rows).to(tl.float32), 1)
    store_per_query(problem, sums, 4 * head + 2, rows, d)
    if problem.additive:
        store_per_query(problem, sums, 4 * head, rows, n)

    total = tl.zeros([ROWS, result.width], tl.float32)
    for start in range(0, visible, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        k = load(problem.key, place, columns, problem.columns)
        v = load(problem.value, place, columns, problem.columns)
        p = exp(scores(problem, place, q, k, rows[:, None], columns[None, :]) - shift[:, None])
        if problem.additive:
            p *= n[:, None]
        m = dropout(problem, place, rows[:, None], columns[None, :])
        t = p * (m * product(g, tl.trans(v)) - d[:, None])
        if tangents is None:
            total = product(t, k, total)
        else:
            dk = load(tangents.key, place, columns, problem.columns)
            dv = load(tangents.value, place, columns, problem.columns)
            dt = t * (product_tangent(q, dq, k, dk) * problem.scale - r[:, None])
            dt += p * (m * product_tangent(g, dg, v, dv) - dd[:, None])
            total = product(dt, k, product(t, dk, total))
    store(result, place, rows, problem.rows, total * problem.scale)


@_kernel
def key_gradient(
    batch,
    heads,
    problem,
    tangents,
    cotangent,
    cotangent_tangent,
    log_sum_exp,
    sums,
    of_key,
    of_value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """T' Q and (M * P)' G, or with `tangents` their tangents. Tiles of scores are made transposed."""
    head, place, tile = locate(batch, heads, tl.cdiv(problem.columns, COLUMNS))
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    k = load(problem.key, place, columns, problem.columns)
    v = load(problem.value, place, columns, problem.columns)
    if tangents is not None:
        dk = load(tangents.key, place, columns, problem.columns)
        dv = load(tangents.value, place, columns, problem.columns)
    first = 0
    if problem.causal:
        first = tile * COLUMNS

    key_total = tl.zeros([COLUMNS, of_key.width], tl.float32)
    value_total = tl.zeros([COLUMNS, of_value.width], tl.float32)
    # Rows beyond the last query add nothing, since their G and sums load as zeros.
    for start in range(first, problem.rows, ROWS):
        rows = start + tl.arange(0, ROWS)
        q = load(problem.query, place, rows, problem.rows)
        g = load(cotangent, place, rows, problem.rows)
        shift = load_per_query(problem, log_sum_exp, head, rows)
        d = load_per_query(problem, sums, 4 * head + 2, rows)
        p = exp(scores(problem, place, k, q, rows[None, :], columns[:, None]) - shift[None, :])
        if problem.additive:
            p *= load_per_query(problem, sums, 4 * head, rows)[None, :]
        m = dropout(problem, place, rows[None, :], columns[:, None])
        t = p * (m * product(v, tl.trans(g)) - d[None, :])
        if tangents is None:
            value_total = product(m * p, g, value_total)
            key_total = product(t, q, key_total)
        else:
            dq = load(tangents.query, place, rows, problem.rows)
            dg = load(cotangent_tangent, place, rows, problem.rows)
            r = load_per_query(problem, sums, 4 * head + 1, rows)
            dd = load_per_query(problem, sums, 4 * head + 3, rows)
            centred = product_tangent(k, dk, q, dq) * problem.scale - r[None, :]
            value_total = product(m * p * centred, g, product(m * p, dg, value_total))
            dt = t * centred + p * (m * product_tangent(v, dv, g, dg) - dd[None, :])
            key_total = product(dt, q, product(t, dq, key_total))
    store(of_key, place, columns, problem.columns, key_total * problem.scale)
    store(of_value, place, columns, problem.columns, value_total)
