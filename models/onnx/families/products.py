"""Matrix products and attention."""

from __future__ import annotations

from typing import Any

from loopwright.models import operators as ops
from loopwright.models.graph import Tensor
from loopwright.models.onnx.nodes import OnnxNode, converts
from loopwright.models.operators.elementwise import widen


@converts("MatMul")
def _matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Any:
    return ops.matmul(a, b)


@converts("Gemm")
def _gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Any:
    def scaled(x: Tensor, factor: float) -> Any:
        return x if factor == 1 else ops.multiply(x, factor)

    left = widen(ops.move_axis(a, -1, -2) if node.get("transA") and a.ndim > 1 else a)
    right, beta = ops.transpose(b, (1, 0) if node.get("transB") else (0, 1)), node.get("beta", 1)
    product = scaled(ops.matmul(left, right, left.dtype), node.get("alpha", 1))
    return ops.cast(ops.add(product, scaled(widen(c), beta)) if c and beta else product, a.dtype)


@converts("Einsum")
def _einsum(node: OnnxNode, *operands: Tensor) -> Any:
    return ops.einsum(node.get("equation"), *operands)


def _split_heads(x: Tensor, heads: int | None) -> Any:
    """As [batch, heads, tokens, depth], if it is [batch, tokens, heads * depth]."""
    return x if x.ndim == 4 else ops.transpose(ops.reshape(x, (*x.shape[:2], heads or 0, -1)), (0, 2, 1, 3))


def _merge_heads(x: Tensor, rank: int) -> Any:
    batch, heads, tokens, depth = x.shape
    return x if rank == 4 else ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * depth))


@converts("Attention")
def _attention(node: OnnxNode, q: Tensor, k: Tensor, v: Tensor, *optional: Tensor | None) -> Any:
    mask, past_keys, past_values, lengths = (*optional, None, None, None, None)[:4]
    is_windowed = node.get("left_window_size", -1) != -1 or node.get("right_window_size", -1) != -1
    if lengths or is_windowed or node.get("softcap") or node.gives(3) or node.get("softmax_precision", 1) != 1:
        return NotImplemented
    node.ignore("qk_matmul_output_mode")
    keys, values = (_split_heads(each, node.get("kv_num_heads")) for each in (k, v))
    if past_keys or past_values:
        keys, values = ops.concat([past_keys, keys], 2), ops.concat([past_values, values], 2)
    if mask and isinstance(missing := keys.shape[2] - mask.shape[-1], int) and missing > 0:
        return NotImplemented
    offset = (past_keys.shape[2] if past_keys else 0) if node.get("is_causal") else None
    queries = _split_heads(q, node.get("q_num_heads"))
    result = ops.attention(queries, keys, values, mask, scale=node.get("scale"), causal_offset=offset)
    return _merge_heads(result, q.ndim), keys, values


@converts("RotaryEmbedding")
def _rotary(node: OnnxNode, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Any:
    heads = _split_heads(x, node.get("num_heads"))
    depth = node.get("rotary_embedding_dim") or heads.shape[-1]
    tables = (ops.take(table, positions) if positions else table for table in (cos, sin))
    turned, kept = ops.split(heads, -1, (depth, heads.shape[-1] - depth))
    turned = ops.rotary(turned, *(ops.unsqueeze(each, 1) for each in tables), is_interleaved=node.get("interleaved", 0))
    return _merge_heads(ops.concat([turned, kept], -1), x.ndim)
