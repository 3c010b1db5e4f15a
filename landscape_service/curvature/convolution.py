"""A convolution's second derivative by the kernels of its first.

Torch's own swaps the batch and the channels, which suits no kernel well.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def _gradients(slope: Tensor, images: Tensor, weight: Tensor, options: Any, of_images: bool) -> Any:
    wanted = [of_images, True, False]
    return torch.ops.aten.convolution_backward(slope, images, weight, None, *options, wanted)[:2]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, options: Any) -> Tensor:
        context.save_for_backward(images, weight)
        context.options = options
        return torch.convolution(images, weight, None, *options)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> Any:
        given = slope, *context.saved_tensors, context.options, context.needs_input_grad[0]
        return *_Gradients.apply(*given), None  # type: ignore[no-untyped-call]


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *given: Any) -> Any:
        context.save_for_backward(*given[:3])
        context.options = given[3]
        context.set_materialize_grads(False)
        return _gradients(*given)

    @staticmethod
    def backward(context: Any, images_step: Tensor | None, weight_step: Tensor | None) -> Any:
        (slope, images, weight), options = context.saved_tensors, context.options
        weight_step = torch.zeros_like(weight) if weight_step is None else weight_step
        change = torch.convolution(images, weight_step, None, *options)
        if images_step is None:
            of_images = context.needs_input_grad[1]
            return (
                change,
                _gradients(slope, images, weight_step, options, True)[0] if of_images else None,
                None,
                None,
                None,
            )
        change += torch.convolution(images_step, weight, None, *options)
        return change, *_gradients(slope, images_step, weight_step, options, True), None, None


def _convolve(
    images: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    options = stride, padding, dilation, False, (0, 0), groups
    outputs: Tensor = _Convolution.apply(images, weight, options)  # type: ignore[no-untyped-call]
    return outputs if bias is None else outputs + bias[:, None, None]


class CheaperSecondDerivatives(TorchFunctionMode):
    """It also folds a BatchNorm into the convolution before it, which is then run again."""

    _last: tuple[Any, Any] = None, ()
    """A convolution's outputs and arguments."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_usual = func is torch.conv2d and len(args) == 7 and isinstance(args[4], tuple)
        if is_usual and args[0].ndim == 4 and args[1].requires_grad:
            self._last = _convolve(*args), args
            return self._last[0]
        follows = func is functional.batch_norm and args[0] is self._last[0]
        if follows and not kwargs["training"] and kwargs["weight"] is not None:
            (images, weight, bias, *options), (_, mean, variance) = self._last[1], args
            gain = kwargs["weight"] * (variance + kwargs["eps"]).rsqrt()
            shift = kwargs["bias"] + gain * (-mean if bias is None else bias - mean)
            return _convolve(images, weight * gain[:, None, None, None], shift, *options)
        return func(*args, **kwargs)
