"""Stand-ins for operations that torch does slowly on a CPU."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from landscape_service.evaluate.tracer.graphs import (
    arguments,
    aten,
    insert_before,
    prune,
    substitute,
)
from landscape_service.evaluate.tracer.onednn import linear
from landscape_service.torch_internals import below_vmap


def use_cpu_kernels(graph: fx.Graph, is_vmapped: bool) -> None:
    for node in list(graph.nodes):
        if node.target is aten.tanh.default and node.meta.get("dtype") == torch.float32:
            substitute(node, tanh, *node.args)
        elif node.target is aten.max_pool2d.default:
            source, kernel, stride, padding, dilation, is_ceiling = arguments(node)
            if not (any(padding) or is_ceiling) and set(dilation) == {1} and max(kernel) <= 4:
                node.meta["fresh"] = max(kernel) > 1
                substitute(node, _max_pool, source, kernel, stride or kernel)
        elif node.target is aten.lstm.input and node.args[-1]:
            # Batch-first steps are copied for oneDNN. Done here, that is cached if they are data.
            steps = insert_before(node, _time_first, node.args[0])
            substitute(node, _lstm_of_time_first, steps, *node.args[1:-1])
        elif node.target is aten.gru.input and not is_vmapped:
            source, start, weights, has_biases, _, _, training, *layout = arguments(node)
            if has_biases and not training and source.meta["dtype"] == torch.float32:
                substitute(node, _gru, source, start, weights, *layout)
    prune(graph)


def tanh(tensor: Tensor) -> Tensor:
    """NumPy's is up to ten times as fast."""
    return below_vmap(lambda plain: torch.as_tensor(np.tanh(plain.detach().numpy())), tensor)


def _max_pool(image: Tensor, kernel: Sequence[int], stride: Sequence[int]) -> Tensor:
    """Torch's own also finds where each maximum lies."""
    for dim, size, step in ((-2, kernel[0], stride[0]), (-1, kernel[-1], stride[-1])):
        image = reduce(torch.maximum, image.unfold(dim, size, step).unbind(-1))
    return image


def _time_first(steps: Tensor) -> Tensor:
    return steps.transpose(0, 1).contiguous()


def _lstm_of_time_first(*args: Any) -> tuple[Tensor, ...]:
    outputs, *states = aten.lstm.input(*args, False)
    return outputs.transpose(0, 1), *states


def _gru(
    steps: Tensor, start: Tensor, weights: Sequence[Tensor], is_two_way: bool, batch_first: bool
) -> tuple[Tensor, Tensor]:
    """oneDNN serves torch's LSTM, and not its GRU."""
    steps, ways, finals = steps.transpose(0, 1) if batch_first else steps, 1 + is_two_way, []
    for layer in range(len(start) // ways):
        outputs = []
        for way in range(ways):
            cell = layer * ways + way
            given = steps.flip(0) if way else steps.contiguous()
            states = _gru_layer(given, start[cell], *weights[4 * cell : 4 * cell + 4])
            finals.append(states[-1])
            outputs.append(states.flip(0) if way else states)
        steps = torch.cat(outputs, 2) if is_two_way else outputs[0]
    return steps.transpose(0, 1) if batch_first else steps, torch.stack(finals)


def _gru_layer(steps: Tensor, state: Tensor, *weights: Tensor) -> Tensor:
    of_input, of_state, input_bias, state_bias = weights
    width, states = state.shape[1], state.new_empty(len(steps), *state.shape)
    gate_weight = torch.cat([of_input[: 2 * width], of_state[: 2 * width]], 1)
    gate_bias = (input_bias + state_bias)[: 2 * width]
    recalling = of_state[2 * width :], state_bias[2 * width :]
    proposals = linear(steps, of_input[2 * width :], input_bias[2 * width :])
    for step, proposal, following in zip(steps, proposals, states, strict=True):
        gates = linear(torch.cat([step, state], 1), gate_weight, gate_bias).sigmoid_()
        reset, update = gates.chunk(2, 1)
        proposal = tanh(proposal.addcmul_(reset, linear(state, *recalling)))
        state = torch.lerp(proposal, state, update, out=following)
    return states
