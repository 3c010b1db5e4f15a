"""A convolution's second derivative by the kernels of its first.

Torch's own swaps the batch and the channels, which suits no kernel well.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from landscape_service.core.aliases import TorchArgument


class _ConvolutionOptions(NamedTuple):
    """The arguments of `torch.convolution` that follow the bias."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


class _AutogradContext(Protocol):
    """What autograd carries from a function's `forward` to its `backward`."""

    options: _ConvolutionOptions
    only_linear: bool
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def _gradients(
    output_grad: Tensor,
    images: Tensor,
    weight: Tensor,
    options: _ConvolutionOptions,
    of_images: bool,
) -> tuple[Tensor | None, Tensor]:
    """A convolution's gradients in its images, if `of_images`, and in its weight."""
    wanted = [of_images, True, False]
    images_grad, weight_grad, _ = torch.ops.aten.convolution_backward(
        output_grad, images, weight, None, *options, wanted
    )
    return images_grad, weight_grad


class _Convolution(torch.autograd.Function):
    """A convolution without a bias, whose backward pass is `_ConvolutionGradients`."""

    @staticmethod
    def forward(
        context: _AutogradContext,
        images: Tensor,
        weight: Tensor,
        options: _ConvolutionOptions,
        only_linear: bool,
    ) -> Tensor:
        context.only_linear = only_linear
        context.save_for_backward(images, weight)
        context.options = options
        return torch.convolution(images, weight, None, *options)

    @staticmethod
    def backward(context: _AutogradContext, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        images, weight = context.saved_tensors
        if context.only_linear:
            images, weight = images.detach(), weight.detach()
        of_images = context.needs_input_grad[0]
        images_grad, weight_grad = _ConvolutionGradients.apply(  # type: ignore[no-untyped-call]
            output_grad, images, weight, context.options, of_images
        )
        return images_grad, weight_grad, None, None


class _ConvolutionGradients(torch.autograd.Function):
    """A convolution's gradients, as a function that can itself be differentiated."""

    @staticmethod
    def forward(
        context: _AutogradContext,
        output_grad: Tensor,
        images: Tensor,
        weight: Tensor,
        options: _ConvolutionOptions,
        of_images: bool,
    ) -> tuple[Tensor | None, Tensor]:
        context.save_for_backward(output_grad, images, weight)
        context.options = options
        context.set_materialize_grads(False)
        return _gradients(output_grad, images, weight, options, of_images)

    @staticmethod
    def backward(
        context: _AutogradContext, images_step: Tensor | None, weight_step: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """How the outputs and both gradients change along a step in the images and the weight."""
        output_grad, images, weight = context.saved_tensors
        options = context.options
        if weight_step is None:
            weight_step = torch.zeros_like(weight)
        output_change = torch.convolution(images, weight_step, None, *options)
        images_grad_change = weight_grad_change = None
        if images_step is not None:
            output_change += torch.convolution(images_step, weight, None, *options)
        if images_step is not None and any(context.needs_input_grad[1:3]):
            images_grad_change, weight_grad_change = _gradients(
                output_grad, images_step, weight_step, options, of_images=True
            )
        elif context.needs_input_grad[1]:
            images_grad_change, _ = _gradients(
                output_grad, images, weight_step, options, of_images=True
            )
        return output_change, images_grad_change, weight_grad_change, None, None


def _convolve(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    only_linear: bool,
) -> Tensor:
    """Computes `torch.conv2d` with the cheaper second derivative."""
    options = _ConvolutionOptions(
        stride, padding, dilation, transposed=False, output_padding=(0, 0), groups=groups
    )
    outputs: Tensor = _Convolution.apply(images, weight, options, only_linear)  # type: ignore[no-untyped-call]
    return outputs if bias is None else outputs + bias[:, None, None]


def _is_replaceable(args: Sequence[TorchArgument]) -> bool:
    """Whether `conv2d` is called as `nn.Conv2d` calls it, on a batch and with a moving weight."""
    if len(args) != 7:
        return False
    images, weight, _bias, _stride, padding, _dilation, _groups = args
    return bool(isinstance(padding, tuple) and images.ndim == 4 and weight.requires_grad)


class CheaperSecondDerivatives(TorchFunctionMode):
    """Gives the 2-D convolutions that run under it the cheaper second derivative.

    It also folds a BatchNorm into the convolution before it, which is then run again.
    """

    # Those of the latest convolution.
    _last_outputs: Tensor | None = None
    _last_arguments: Sequence[TorchArgument] = ()

    def __init__(self, only_linear: bool) -> None:
        """With `only_linear`, a gradient can be differentiated only in the outputs' gradient."""
        super().__init__()
        self._convolve = partial(_convolve, only_linear=only_linear)

    def __torch_function__(
        self,
        func: Callable[..., TorchArgument],
        types: Sequence[type],
        args: Sequence[TorchArgument] = (),
        kwargs: dict[str, TorchArgument] | None = None,
    ) -> TorchArgument:
        kwargs = kwargs or {}
        if func is torch.conv2d and _is_replaceable(args):
            self._last_outputs = self._convolve(*args)
            self._last_arguments = args
            return self._last_outputs
        normalises_last = func is functional.batch_norm and args[0] is self._last_outputs
        if normalises_last and not kwargs["training"] and kwargs["weight"] is not None:
            _, mean, variance = args
            return self._folded(mean, variance, kwargs["weight"], kwargs["bias"], kwargs["eps"])
        return func(*args, **kwargs)

    def _folded(
        self, mean: Tensor, variance: Tensor, norm_weight: Tensor, norm_bias: Tensor, eps: float
    ) -> Tensor:
        """Runs the latest convolution again, with a BatchNorm folded into its weight and bias."""
        images, weight, bias, *options = self._last_arguments
        gain = norm_weight * (variance + eps).rsqrt()
        centred_bias = -mean if bias is None else bias - mean
        shift = norm_bias + gain * centred_bias
        return self._convolve(images, weight * gain[:, None, None, None], shift, *options)
