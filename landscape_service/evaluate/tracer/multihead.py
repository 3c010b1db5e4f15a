"""`nn.MultiheadAttention` for batch-first inputs, without the copies to time-first and back."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn import functional

_SIGNATURE = inspect.signature(functional.multi_head_attention_forward)
_SPECIAL = "bias_k", "bias_v", "static_k", "static_v", "q_proj_weight"


def multi_head_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """As `multi_head_attention_forward`, to which it leaves all but the usual case."""
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    masks = mask, padding = given["attn_mask"], given["key_padding_mask"]
    if (
        any(given[name] for name in ("need_weights", "add_zero_attn", "training"))
        or any(given[name] is not None for name in _SPECIAL)
        or any(each is not None and not each.is_floating_point() for each in masks)
        or given["query"].ndim != 3
        or not given["query"].transpose(0, 1).is_contiguous()
    ):
        return functional.multi_head_attention_forward(*args, **kwargs)
    heads, (length, count, width) = given["num_heads"], given["query"].shape
    biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    layers = zip(("query", "key", "value"), given["in_proj_weight"].chunk(3), biases, strict=True)
    query, key, value = (
        functional.linear(given[name].transpose(0, 1), weight, bias)
        .reshape(count, -1, heads, width // heads)
        .transpose(1, 2)
        for name, weight, bias in layers
    )
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (count, heads))
    if padding is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    is_causal = given["is_causal"] and padding is None
    mixed = functional.scaled_dot_product_attention(
        query, key, value, None if is_causal else mask, is_causal=is_causal
    )
    joined = mixed.transpose(1, 2).reshape(count, length, width)
    found = functional.linear(joined, given["out_proj_weight"], given["out_proj_bias"])
    return found.transpose(0, 1), None
