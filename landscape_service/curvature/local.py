"""The derivatives of exactly the loss that a sweep measures, on some of one worker's data."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from landscape_service.core.aliases import Outputs, TorchArgument
from landscape_service.core.tensors import as_vector, from_vector, vector_like
from landscape_service.curvature.convolution import CheaperSecondDerivatives
from landscape_service.curvature.float64 import in_float64, make_float64
from landscape_service.evaluate.numerics import tf32
from landscape_service.evaluate.replica import Replica, Weights, private_copy
from landscape_service.objective.memory import free_memory
from landscape_service.objective.objective import Batch, Objective
from landscape_service.objective.samples import joined, some_of
from landscape_service.objective.seeding import seed_all
from landscape_service.objective.snapshot import StateWatch
from landscape_service.torch_internals import WEIGHT_NORM

_GRAPHS_IN_BUDGETS = 1.5  # The memory that kept graphs may take, in the replica's budgets.


@dataclass(frozen=True)
class DataPiece:
    """Some batches, or some samples of one."""

    numbers: range
    """Which of the split's batches it has."""
    rows: range | None = None
    """Which samples it has, if it is part of one batch."""
    total: int = 0
    """How many samples that whole batch has."""
    weight: float = 1.0
    """Its share of the batch, where the loss is a mean that never had to say so."""


@dataclass(frozen=True)
class HessianLayout:
    """How a split's data is cut into pieces, and how their Hessian products are taken."""

    names: Sequence[str]
    """The parameters that may move."""
    split: str
    pieces: Sequence[DataPiece]
    is_rewritten: bool = False
    """Whether convolutions take the cheaper way, on images that are channels-last."""
    by_differences: bool = False
    """Whether products are differences of gradients, since autograd's would not be right."""
    is_gauss_newton: bool = False
    """Whether products are with the Gauss-Newton matrix, in place of the Hessian."""


@dataclass(frozen=True)
class Sums:
    """What some pieces add to the loss, to the count that it is a mean over, and to a vector."""

    loss: float
    count: float
    vector: Tensor

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.loss + other.loss, self.count + other.count, self.vector + other.vector)


@dataclass(frozen=True)
class PieceGradient:
    """One piece's loss, the count that it is a mean over, and its gradient in each tensor."""

    loss: Tensor
    count: Tensor | int
    slopes: Sequence[Tensor | None]


class LocalDerivatives:
    """Takes gradients and Hessian products of a layout's pieces, by autograd.

    It keeps each piece's gradient, with its graph, for as long as there is room.
    """

    def __init__(
        self,
        replica: Replica,
        layout: HessianLayout,
        weights: Callable[[], Weights] = tuple,
        is_float64: bool = False,
    ) -> None:
        """`weights` gives the point. By default that is the model's own weights."""
        self.replica = replica
        self.layout = layout
        self.is_float64 = is_float64
        self._weights = weights
        self.tensors = {name: replica.tensors[name] for name in layout.names}
        self.sizes = [as_vector(tensor).numel() for tensor in self.tensors.values()]
        replica.restore()  # Another of these may have left it in float64.
        self.like = vector_like(self.tensors.values(), replica.device)
        self._reserve = free_memory(replica.device) - _GRAPHS_IN_BUDGETS * replica.budget()
        """The free bytes below which no more graphs are kept."""
        self._kept: dict[int, PieceGradient] = {}
        self._loaded_at: int | None = None
        """The replica's count of loads when it took the point's weights, with no offset."""
        # Finding out means a wait for the GPU, so it is done once for each piece.
        self._is_empty: dict[int, bool] = {}
        self._leaves_state: dict[int, bool] = {}

    def load(self, offset: Tensor | None = None) -> None:
        """Puts the weights into the model, moved by `offset`, unless they are still there."""
        if offset is None and self._loaded_at == self.replica.loads:
            return

        def adjust() -> None:
            if self.is_float64:
                make_float64(self.replica.objective.modules)
            if offset is not None:
                steps = from_vector(offset.to(self.like.device), self.tensors)
                for name, step in steps.items():
                    self.tensors[name].data.add_(step)

        self._kept.clear()
        self.replica.load(self._weights(), adjust)
        for parameter in self.replica.model.parameters():
            parameter.requires_grad_(False)
        for tensor in self.tensors.values():
            tensor.requires_grad_()
        self._watch = StateWatch(self.replica.objective.modules)
        self._loaded_at = self.replica.loads if offset is None else None

    def loss_of(
        self, piece: DataPiece, between: Callable[[Outputs], Outputs] = lambda outputs: outputs
    ) -> tuple[Tensor, Tensor | int]:
        """Runs the model on a piece. Returns its share of the loss, and of the mean's count.

        The outputs pass through `between` on their way to the loss.
        """
        objective = self.replica.objective
        score = objective.loss_score
        batches = self.replica.splits[self.layout.split]
        all_outputs = []
        all_targets = []
        for number in piece.numbers:
            if not self._is_stateless:  # What a pass caches would tie the next one to its graph.
                self._watch.rewind()
            if objective.inferred.random:
                seed_all(number)
            batch = Batch(*map(score.own, batches[number]))
            if piece.rows:
                batch = some_of(batch, piece.total, piece.rows.start, piece.rows.stop)
            inputs = private_copy(batch.inputs, channels_last=self.layout.is_rewritten)
            rewriting = CheaperSecondDerivatives(only_linear=self.layout.is_gauss_newton)
            with rewriting if self.layout.is_rewritten else nullcontext():
                all_outputs.append(objective.forward(inputs, score.part))
            all_targets.append(private_copy(batch.targets))
        outputs = between(joined(all_outputs))
        targets = joined(all_targets)
        if score.part is not None:  # The score will pick its own part out of a pair.
            outputs = [outputs, outputs]
            targets = [targets, targets]
        share, count = objective.loss_share(outputs, targets)
        return share * piece.weight, count

    @property
    def _is_stateless(self) -> bool:
        """Whether the pieces that have run so far all left the model as it was."""
        return bool(self._leaves_state) and not any(self._leaves_state.values())

    def _piece_gradient(self, index: int, create_graph: bool) -> PieceGradient:
        """A piece's gradient: the kept one, or a new one that is kept if it can be used again."""
        if index in self._kept:
            return self._kept[index]
        gradient = self._differentiated(index, create_graph)
        has_room = free_memory(self.replica.device) > self._reserve
        if create_graph and has_room and not self._leaves_state[index]:
            self._kept[index] = gradient
        return gradient

    def _differentiated(self, index: int, create_graph: bool) -> PieceGradient:
        """Runs the model on a piece, and takes the gradient of its loss."""
        loss, count = self.loss_of(self.layout.pieces[index])
        slopes: Sequence[Tensor | None] = [None] * len(self.tensors)
        if self.has_items(index, count) and loss.requires_grad:
            wanted = list(self.tensors.values())
            slopes = torch.autograd.grad(loss, wanted, create_graph=create_graph, allow_unused=True)
        return PieceGradient(loss.detach(), count, slopes)

    def has_items(self, index: int, count: Tensor | int) -> bool:
        """Whether a piece that has just run adds anything to the loss, given its count."""
        if index not in self._is_empty:
            self._is_empty[index] = not count > 0
            self._leaves_state[index] = self._watch.has_changed()
        return not self._is_empty[index]

    @contextmanager
    def at(self, offset: Tensor | None = None) -> Iterator[None]:
        """Loads the weights, moved by `offset`, and sets torch up to differentiate twice."""
        self.load(offset)
        precision = in_float64() if self.is_float64 else nullcontext()
        with _twice_differentiable(self.replica.objective), precision:
            yield

    def sums(self, indices: range, vector: Tensor | None, offset: Tensor | None = None) -> Sums:
        """The pieces' Hessian product with `vector`, or without a vector their gradient."""
        dtype = torch.float64 if self.is_float64 else self.like.dtype
        total = torch.zeros(len(self.like), dtype=dtype, device=self.like.device)
        loss, count = total.new_zeros(2, dtype=torch.float64)
        for index in self._kept.keys() - set(indices):
            del self._kept[index]
        with self.at(offset):
            parts_of_vector = {} if vector is None else from_vector(vector.to(total), self.tensors)
            # Copies, since `view_as_complex` refuses a view that starts at an odd entry.
            steps = [part.clone() for part in parts_of_vector.values()]
            # A gradient at the point itself keeps its graph for the products that follow.
            create_graph = offset is None or vector is not None
            for index in indices:
                gradient = self._piece_gradient(index, create_graph)
                if vector is None:
                    parts = gradient.slopes
                else:
                    parts = self._product(gradient, steps, keeps_graph=index in self._kept)
                self.add_parts(total, parts)
                loss = loss + gradient.loss
                count = count + gradient.count
        return Sums(float(loss), float(count), total)

    def add_parts(self, total: Tensor, parts: Sequence[Tensor | None]) -> None:
        """Adds one part for each tensor to a vector."""
        for target, part in zip(total.split(self.sizes), parts, strict=True):
            if part is not None:
                target.add_(as_vector(part.detach().to_dense()))

    def _product(
        self, gradient: PieceGradient, steps: list[Tensor], keeps_graph: bool
    ) -> Sequence[Tensor | None]:
        """Differentiates a piece's gradient along `steps`, which has a part for each tensor."""
        pairs = [
            (slope, step)
            for slope, step in zip(gradient.slopes, steps, strict=True)
            if slope is not None and slope.requires_grad
        ]
        if not pairs:
            return [None] * len(steps)
        slopes, along = zip(*pairs, strict=True)
        wanted = list(self.tensors.values())
        return torch.autograd.grad(
            slopes, wanted, along, retain_graph=keeps_graph, allow_unused=True
        )


class HessianOperator:
    """The derivatives of a split's loss, from a way to add up all its pieces."""

    def __init__(
        self, sums: Callable[[Tensor | None, Tensor | None], Sums], like: Tensor, is_mean: bool
    ) -> None:
        """`sums` takes a vector and an offset, as `LocalDerivatives.sums` does."""
        self._sums = sums
        self.like = like
        self._is_mean = is_mean

    def _divided(self, sums: Sums) -> tuple[float, Tensor]:
        """The loss and the vector, divided by the count if the loss is a mean."""
        if not self._is_mean:
            scale = 1.0
        elif sums.count:
            scale = 1 / sums.count
        else:
            scale = float("nan")
        return sums.loss * scale, sums.vector * scale

    def gradient(self, offset: Tensor | None = None) -> tuple[float, Tensor]:
        """The loss and its gradient, at the point or at an offset from it."""
        return self._divided(self._sums(None, offset))

    def product(self, vector: Tensor) -> Tensor:
        """The Hessian's product with `vector`."""
        _, product = self._divided(self._sums(vector, None))
        return product


def tied_parameters(model: nn.Module) -> set[int]:
    """The ids of the parameters that have several names."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    return {key for key, count in uses.items() if count > 1}


class _MendedDerivatives(TorchFunctionMode):
    """Replaces the calls whose derivatives, in torch, are not those of any one function."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self._tied = tied_parameters(objective.model)
        self._holds_derivatives = objective.scoring.gradients

    def __torch_function__(
        self,
        func: Callable[..., TorchArgument],
        types: Sequence[type],
        args: Sequence[TorchArgument] = (),
        kwargs: dict[str, TorchArgument] | None = None,
    ) -> TorchArgument:
        kwargs = kwargs or {}
        if func is WEIGHT_NORM:  # Its second derivative takes the norm for a constant.
            direction, length, *dim = args
            return direction * (length / torch.norm_except_dim(direction, 2, *dim, **kwargs))
        if func is functional.layer_norm and self._holds_derivatives:  # Its third is wrong.
            return _layer_norm(*args, **kwargs)
        if func is functional.embedding and id(args[1]) in self._tied:
            kwargs = kwargs | {"padding_idx": None}  # The other use moves that row all the same.
        return func(*args, **kwargs)


def _layer_norm(
    values: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Computes `functional.layer_norm` from elementary operations."""
    dims = tuple(range(-len(shape), 0))
    centred = values - values.mean(dims, keepdim=True)
    scaled = centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    scaled = scaled if weight is None else scaled * weight
    return scaled if bias is None else scaled + bias


@contextmanager
def _twice_differentiable(objective: Objective) -> Iterator[None]:
    """Turns on gradients, and turns off TF32 and the kernels that lack a true second derivative.

    The fused attention and recurrent kernels have none at all.
    """
    cudnn = torch.backends.cudnn
    was_enabled = cudnn.enabled
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in objective.model.modules())
    cudnn.enabled = was_enabled and not is_recurrent
    try:
        with (
            sdpa_kernel(SDPBackend.MATH),
            tf32(False),
            torch.enable_grad(),
            _MendedDerivatives(objective),
        ):
            yield
    finally:
        cudnn.enabled = was_enabled
