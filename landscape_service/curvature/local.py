"""The derivatives of exactly the loss that a sweep measures, on some of one worker's data."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from landscape_service.core.tensors import as_vector, from_vector, vector_like
from landscape_service.curvature.convolution import CheaperSecondDerivatives
from landscape_service.evaluate.numerics import tf32
from landscape_service.evaluate.replica import Replica, Weights, private_copy
from landscape_service.objective.memory import free_memory
from landscape_service.objective.objective import Batch
from landscape_service.objective.samples import joined, some_of
from landscape_service.objective.seeding import seed_all
from landscape_service.objective.snapshot import Watch
from landscape_service.torch_internals import WEIGHT_NORM


@dataclass(frozen=True)
class Piece:
    """Some batches, or some samples of one."""

    numbers: range
    rows: range | None = None
    total: int = 0
    """The samples in that batch."""
    weight: float = 1.0
    """Its share of the batch, where the loss is a mean that never had to say so."""


@dataclass(frozen=True)
class Layout:
    names: Sequence[str]
    split: str
    pieces: Sequence[Piece]
    is_rewritten: bool = False
    """Whether convolutions take the cheaper way, on images that are channels-last."""


@dataclass(frozen=True)
class Sums:
    """What some pieces add to the loss, to the count that it is a mean over, and to a vector."""

    loss: float
    count: float
    vector: Tensor

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.loss + other.loss, self.count + other.count, self.vector + other.vector)


@dataclass(frozen=True)
class _Graph:
    loss: Tensor
    count: Tensor | int
    slopes: Sequence[Tensor | None]


class LocalDerivatives:
    """It keeps each piece's gradient, with its graph, for as long as there is room."""

    def __init__(
        self, replica: Replica, layout: Layout, weights: Callable[[], Weights] = tuple
    ) -> None:
        self._replica, self.layout, self._weights = replica, layout, weights
        self._tensors = {name: replica.tensors[name] for name in layout.names}
        self.like = vector_like(self._tensors.values(), replica.device)
        self._reserve = free_memory(replica.device) - 1.5 * replica.budget()
        self._kept: dict[int, _Graph] = {}
        self._loads = -1
        # Finding out means a wait for the GPU, so it is done once for each piece.
        self._is_empty: dict[int, bool] = {}
        self._leaves_state: dict[int, bool] = {}

    def _load(self, offset: Tensor | None = None) -> None:
        if offset is None and self._loads == self._replica.loads:
            return
        self._kept.clear()
        self._replica.load(self._weights())
        for name, step in from_vector(offset, self._tensors).items() if offset is not None else ():
            self._tensors[name].data.add_(step)
        for parameter in self._replica.model.parameters():
            parameter.requires_grad_(False)
        for tensor in self._tensors.values():
            tensor.requires_grad_()
        self._watch = Watch(self._replica.objective.modules)
        self._loads = self._replica.loads if offset is None else -1

    def loss_of(self, piece: Piece) -> tuple[Tensor, Tensor | int]:
        replica, objective = self._replica, self._replica.objective
        score, predictions = objective.loss_score, []
        for number in piece.numbers:
            if not self._is_stateless:  # What a pass caches would tie the next one to its graph.
                self._watch.rewind()
            if objective.inferred.random:
                seed_all(number)
            batch = Batch(*map(score.own, replica.splits[self.layout.split][number]))
            if piece.rows:
                batch = some_of(batch, piece.total, piece.rows.start, piece.rows.stop)
            inputs = private_copy(batch.inputs, self.layout.is_rewritten)
            with CheaperSecondDerivatives() if self.layout.is_rewritten else nullcontext():
                predictions.append((objective.forward(inputs, score.part), batch.targets))
        outputs, targets = map(joined, zip(*predictions, strict=True))
        pair = (outputs, targets) if score.part is None else ([outputs] * 2, [targets] * 2)
        share, count = objective.loss_share(*pair)
        return share * piece.weight, count

    @property
    def _is_stateless(self) -> bool:
        """Whether the pieces that have run so far all left the model as it was."""
        return bool(self._leaves_state) and not any(self._leaves_state.values())

    def graph(self, index: int, create_graph: bool = True) -> _Graph:
        if index in self._kept:
            return self._kept[index]
        loss, count = self.loss_of(self.layout.pieces[index])
        slopes: Sequence[Tensor | None] = [None] * len(self._tensors)
        if index not in self._is_empty:
            self._is_empty[index] = not count > 0
            self._leaves_state[index] = self._watch.has_changed()
        if loss.requires_grad and not self._is_empty[index]:
            wanted = list(self._tensors.values())
            slopes = torch.autograd.grad(loss, wanted, create_graph=create_graph, allow_unused=True)
        graph = _Graph(loss.detach(), count, slopes)
        has_room = free_memory(self._replica.device) > self._reserve
        if create_graph and has_room and not self._leaves_state[index]:
            self._kept[index] = graph
        return graph

    @contextmanager
    def at(self, offset: Tensor | None = None) -> Iterator[None]:
        self._load(offset)
        with _twice_differentiable(self._replica.model):
            yield

    def sums(self, indices: range, vector: Tensor | None, offset: Tensor | None = None) -> Sums:
        """Of the Hessian's product with `vector`, or without one of the gradient."""
        total = torch.zeros_like(self.like, memory_format=torch.contiguous_format)
        loss, count = total.new_zeros(2, dtype=torch.float64)
        sizes = [as_vector(tensor).numel() for tensor in self._tensors.values()]
        steps = (
            []
            if vector is None
            else list(from_vector(vector.to(self.like), self._tensors).values())
        )
        for index in self._kept.keys() - set(indices):
            del self._kept[index]
        with self.at(None if offset is None else offset.to(self.like)):
            for index in indices:
                graph = self.graph(index, create_graph=offset is None)
                parts = graph.slopes if vector is None else self._image(graph, steps, index)
                for target, part in zip(total.split(sizes), parts, strict=True):
                    if part is not None:
                        target.add_(as_vector(part.detach().to_dense()))
                loss, count = loss + graph.loss, count + graph.count
        return Sums(float(loss), float(count), total)

    def _image(self, graph: _Graph, steps: list[Tensor], index: int) -> Sequence[Tensor | None]:
        pairs = [
            (s, v)
            for s, v in zip(graph.slopes, steps, strict=True)
            if s is not None and s.requires_grad
        ]
        if not pairs:
            return [None] * len(steps)
        slopes, along = zip(*pairs, strict=True)
        wanted = list(self._tensors.values())
        return torch.autograd.grad(slopes, wanted, along, index in self._kept, allow_unused=True)


class Whole:
    """The derivatives of a split's loss, from a way to add up all its pieces."""

    def __init__(
        self, sums: Callable[[Tensor | None, Tensor | None], Sums], like: Tensor, is_mean: bool
    ) -> None:
        self._sums, self.like, self._is_mean = sums, like, is_mean

    def _divided(self, sums: Sums) -> tuple[float, Tensor]:
        scale = (1 / sums.count if sums.count else float("nan")) if self._is_mean else 1.0
        return sums.loss * scale, sums.vector * scale

    def gradient(self, offset: Tensor | None = None) -> tuple[float, Tensor]:
        return self._divided(self._sums(None, offset))

    def product(self, vector: Tensor) -> Tensor:
        return self._divided(self._sums(vector, None))[1]


class _Mended(TorchFunctionMode):
    """Replaces the calls whose derivatives, in torch, are not those of any one function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        self._tied = {key for key, count in uses.items() if count > 1}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is WEIGHT_NORM:  # Its second derivative takes the norm for a constant.
            direction, length, *dim = args
            return direction * (length / torch.norm_except_dim(direction, 2, *dim, **kwargs))
        if func is functional.embedding and id(args[1]) in self._tied:
            kwargs = kwargs | {"padding_idx": None}  # The other use moves that row all the same.
        return func(*args, **kwargs)


@contextmanager
def _twice_differentiable(model: nn.Module) -> Iterator[None]:
    """The fused attention and recurrent kernels have no second derivative."""
    backends: Any = torch.backends
    before = backends.cudnn.enabled
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    backends.cudnn.enabled = before and not is_recurrent
    try:
        with sdpa_kernel(SDPBackend.MATH), tf32(False), torch.enable_grad(), _Mended(model):
            yield
    finally:
        backends.cudnn.enabled = before
