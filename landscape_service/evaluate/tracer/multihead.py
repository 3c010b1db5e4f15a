"""`nn.MultiheadAttention` for batch-first inputs, without the copies to time-first and back."""

import inspect
from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional

from landscape_service.core.aliases import TorchArgument

_SIGNATURE = inspect.signature(functional.multi_head_attention_forward)
_UNUSUAL_FLAGS = "need_weights", "add_zero_attn", "training"
_UNUSUAL_TENSORS = "bias_k", "bias_v", "static_k", "static_v", "q_proj_weight"


def multi_head_attention(
    *args: TorchArgument, **kwargs: TorchArgument
) -> tuple[Tensor, Tensor | None]:
    """Stands in for `multi_head_attention_forward`, to which it leaves all but the usual case."""
    call = _SIGNATURE.bind(*args, **kwargs).arguments
    if not _is_usual(call):
        return functional.multi_head_attention_forward(*args, **kwargs)
    length, samples, width = call["query"].shape
    query, key, value = _projected_heads(call)
    mask = _merged_mask(call)
    is_causal = call["is_causal"] and call["key_padding_mask"] is None
    attended = functional.scaled_dot_product_attention(
        query, key, value, None if is_causal else mask, is_causal=is_causal
    )
    joined = attended.transpose(1, 2).reshape(samples, length, width)
    outputs = functional.linear(joined, call["out_proj_weight"], call["out_proj_bias"])
    return outputs.transpose(0, 1), None


def _is_usual(call: Mapping[str, TorchArgument]) -> bool:
    """Whether a call has no rare option, only additive masks, and batch-first memory."""
    if any(call[name] for name in _UNUSUAL_FLAGS):
        return False
    if any(call[name] is not None for name in _UNUSUAL_TENSORS):
        return False
    masks = call["attn_mask"], call["key_padding_mask"]
    if any(mask is not None and not mask.is_floating_point() for mask in masks):
        return False
    query: Tensor = call["query"]
    return query.ndim == 3 and query.transpose(0, 1).is_contiguous()


def _projected_heads(call: Mapping[str, TorchArgument]) -> list[Tensor]:
    """The query, key and value after their projections, as (sample, head, position, feature)."""
    heads = call["num_heads"]
    _, samples, width = call["query"].shape
    biases = [None] * 3 if call["in_proj_bias"] is None else call["in_proj_bias"].chunk(3)
    weights = call["in_proj_weight"].chunk(3)
    by_head = []
    for name, weight, bias in zip(("query", "key", "value"), weights, biases, strict=True):
        projected = functional.linear(call[name].transpose(0, 1), weight, bias)
        by_head.append(projected.reshape(samples, -1, heads, width // heads).transpose(1, 2))
    return by_head


def _merged_mask(call: Mapping[str, TorchArgument]) -> Tensor | None:
    """The sum of the attention mask and the padding mask, as far as they are given."""
    mask: Tensor | None = call["attn_mask"]
    padding: Tensor | None = call["key_padding_mask"]
    if mask is not None and mask.ndim == 3:
        samples = call["query"].shape[1]
        mask = mask.unflatten(0, (samples, call["num_heads"]))
    if padding is None:
        return mask
    padding = padding[:, None, None]
    return padding if mask is None else mask + padding
