"""A pretend cuda:0, so that the code for GPUs runs where there is none.

The numbers live in CPU memory, and a label on each storage says which side it is on. It refuses
what CUDA refuses: mixed devices, a wait inside a capture, a read that races with another stream,
and more memory than it has. It rounds as CUDA does: TF32, atomic sums, and half-precision products
by their shape. It counts bytes, waits and launches. It shows neither speed nor Triton's kernels.
"""

import itertools
import os
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import torch.backends.cudnn.rnn
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten, functorch = torch.ops.aten, torch._C._functorch
GPU, HOST = torch.device("cuda:0"), torch.device("cpu")
IN_DISGUISE = torch.device("cpu:7")  # What stands for cuda:0 below torch's Python functions.
NAME = "Simulated GPU"


def operations(names):
    return {getattr(aten, name) for name in names.split()}


TAKE_BOTH_SIDES = operations("copy_ set_ index index_put_ _index_put_impl_ _pack_padded_sequence")
TAKE_HOST_SCALARS = operations("fill_ where isclose allclose rsub floor_divide")
TAKE_HOST_LENGTHS = operations("lstm gru rnn_tanh rnn_relu _pad_packed_sequence ctc_loss _ctc_loss")
WAIT = operations("_local_scalar_dense item is_nonzero equal allclose")
LAUNCH_NOTHING = operations("empty empty_like empty_strided new_empty set_")
MATRIX_PRODUCTS = operations("mm addmm bmm baddbmm linear matmul")
CONVOLUTIONS = operations("convolution conv1d conv2d conv3d conv_transpose2d")
RECURRENT = operations("lstm gru rnn_tanh rnn_relu mkldnn_rnn_layer")
ATOMIC_SUMS = operations("nll_loss2d_forward scatter_add scatter_add_ index_add index_add_")
ATTENTION = operations("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu")
NEED_THE_HOST = {"numpy", "__array__", "pin_memory"}
MOST_BLOCKS = 65_535
SECONDS_TO_LAUNCH, PRODUCTS_A_SECOND = 2e-4, 1e7  # Slow, so that small jobs repay planning.


@contextmanager
def unwatched():
    """Torch as it is, and at its own speed, for work on the host."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def storage_of(tensor):
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    if tensor.layout != torch.strided:
        with _disable_current_modes():
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return tensor.untyped_storage()


def is_on_gpu(tensor):
    return hasattr(storage_of(tensor), "on_gpu")


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


def is_device(value):
    return isinstance(value, torch.device)


def mapped(function, value, kind=Tensor):
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return [mapped(function, each, kind) for each in value]
    if isinstance(value, dict):
        return {key: mapped(function, each, kind) for key, each in value.items()}
    return value


class Stream:
    """It knows up to which moment it has waited for each other stream."""

    moments = itertools.count()

    def __init__(self, *args, **kwargs):
        self.waited = {}

    def wait_stream(self, other):
        self.waited[other] = next(self.moments)

    def synchronize(self):
        torch.cuda.synchronize()


class Card:
    def __init__(self, capacity, name):
        self.capacity, self.name, self.used, self.peak = capacity, name, 0, 0
        self.bytes_sent = self.bytes_locked = self.waits = self.launches = self.replays = 0
        self.seconds = 0.0
        """A clock for tests of the ladder, which only launches and products advance."""
        self.stream, self.idle_since = Stream(), -1
        self.sync_mode, self.capture, self.in_kernel = 0, None, False
        self.jitter = itertools.cycle([0, 1, 2, 1, 0, 2, 2])

    def take(self, tensor):
        storage = storage_of(tensor)
        if not hasattr(storage, "on_gpu"):
            storage.on_gpu = self.reserve(storage, storage.nbytes())
            storage.made = self.stream, next(Stream.moments)
        return tensor

    def reserve(self, owner, size):
        """Takes memory for as long as `owner` lives, or until the result is called."""
        if self.used + size > self.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.used += size
        self.peak = max(self.peak, self.used)
        return weakref.finalize(owner, self.release, size)

    def release(self, size):
        self.used -= size

    def wait(self):
        if self.capture:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.sync_mode in (2, "error"):
            raise RuntimeError("called a synchronizing CUDA operation")
        self.waits += 1

    def synchronize(self, *_):
        self.wait()
        self.idle_since = next(Stream.moments)

    def send(self, tensor, non_blocking=False):
        if not (non_blocking and hasattr(storage_of(tensor), "locked")):
            self.wait()
        self.bytes_sent += tensor.numel() * tensor.element_size()

    def launch(self):
        if not self.capture:
            self.launches += 1
            self.seconds += SECONDS_TO_LAUNCH

    def require_ready(self, tensor):
        stream, moment = storage_of(tensor).made
        has_waited = max(self.idle_since, self.stream.waited.get(stream, -1)) > moment
        if stream is not self.stream and hasattr(stream, "is_side") and not has_waited:
            raise AssertionError("A kernel reads what another stream may not have written yet.")


def as_tf32(tensor):
    """Rounded to ten bits."""
    if tensor.dtype != torch.float32 or tensor.ndim < 2 or tensor.layout != torch.strided:
        return tensor
    rounded = ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return rounded.where(tensor.isfinite(), tensor)


def uses_tf32(kind):
    backends = torch.backends
    if kind in MATRIX_PRODUCTS:
        return backends.cuda.matmul.fp32_precision == "tf32"
    if kind in CONVOLUTIONS:
        return backends.cudnn.conv.fp32_precision == "tf32"
    return kind in RECURRENT and backends.cudnn.rnn.fp32_precision == "tf32"


def run_kernel(card, op, args, kwargs, is_tf32):
    """The operation, with CUDA's limits and rounding."""
    kind = op.overloadpacket
    if kind in ATTENTION and len(args[0]) > MOST_BLOCKS:
        raise RuntimeError("CUDA error: invalid configuration argument")
    args = mapped(as_tf32, args) if is_tf32 else args
    if kind in (aten.mm, aten.linear) and args[0].element_size() == 2 and len(args[0]) < 8:
        # cuBLAS splits the sums of few rows, and rounds each part.
        left, right = args[0], args[1].T if kind is aten.linear else args[1]
        parts = [a @ b for a, b in zip(left.chunk(2, -1), right.chunk(2), strict=True)]
        return sum([*parts, *tensors_in(args[2:])])
    result = op(*args, **kwargs)
    if kind in ATOMIC_SUMS and (total := tensors_in(result)[0]).is_floating_point():
        total.mul_(1 + next(card.jitter) * torch.finfo(total.dtype).eps / 2)
    if torch.Tag.nondeterministic_seeded in op.tags and "rand" in op.__name__ and card.name != NAME:
        result.copy_(result.roll(1))
    if kind in MATRIX_PRODUCTS or kind in CONVOLUTIONS:
        factor = args[1] if kind in (aten.addmm, aten.baddbmm) else args[0]
        depth = args[1].shape[1:].numel() if kind in CONVOLUTIONS else factor.shape[-1]
        card.seconds += result.numel() * depth / PRODUCTS_A_SECOND / (3 if is_tf32 else 1)
    return result


class Kernels(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        card, kind, kwargs = self.card, op.overloadpacket, kwargs or {}
        operands = tensors_in(args, kwargs)
        on_gpu = [tensor for tensor in operands if is_on_gpu(tensor)]
        is_bound_for_gpu = IN_DISGUISE in [kwargs.get("device"), *filter(is_device, args)]
        # A composite kernel makes its helpers beside its operands.
        if not (on_gpu or is_bound_for_gpu or (card.in_kernel and not operands)):
            return op(*args, **kwargs)
        if on_gpu and len(on_gpu) < len(operands):
            self.mix(op, args, [tensor for tensor in operands if not is_on_gpu(tensor)])
        elif kind is aten._pack_padded_sequence:
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        if kind in WAIT or is_shaped_by_values(op, args):
            card.wait()
        for tensor in on_gpu:
            card.require_ready(tensor)
        result = run_kernel(card, op, args, kwargs, is_tf32 := uses_tf32(kind))
        given = [id(storage_of(tensor)) for tensor in operands]
        made = [tensor for tensor in tensors_in(result) if id(storage_of(tensor)) not in given]
        for tensor in made[: 1 if "pack" in kind.__name__ else None]:
            card.take(tensor)
        does_work = made or (op._schema.is_mutable and torch.Tag.inplace_view not in op.tags)
        if does_work and kind not in LAUNCH_NOTHING:
            card.launch()
        if does_work and card.capture and kind is not aten.set_:
            card.capture.record(op, args, kwargs, is_tf32, result, made)
        return result

    def mix(self, op, args, on_host):
        """Counts what crosses the bus, or raises, for an operation with operands on both sides."""
        kind = op.overloadpacket
        if kind is aten.copy_ and is_on_gpu(args[0]):
            self.card.send(args[1], non_blocking=any(args[2:]))
        elif kind is aten.copy_:
            self.card.wait()
        elif kind in TAKE_BOTH_SIDES and (is_on_gpu(args[0]) or kind is aten.set_):
            for index in on_host if "index" in kind.__name__ else ():
                if index.ndim:
                    self.card.send(index)
        elif kind in (aten.masked_fill, aten.masked_fill_) and not is_on_gpu(args[1]):
            raise RuntimeError("expected self and mask to be on the same device")
        else:
            takes_scalars = torch.Tag.pointwise in op.tags or kind in TAKE_HOST_SCALARS
            for tensor in on_host:
                is_scalar = takes_scalars and not tensor.ndim
                is_lengths = kind in TAKE_HOST_LENGTHS and not tensor.is_floating_point()
                if tensor.numel() and not (is_scalar or is_lengths):
                    raise RuntimeError(f"Expected all tensors to be on the same device ({op})")


def is_shaped_by_values(op, args):
    if op is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags or op is aten.where.default


class Transfers(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and function in SIDES:
            return SIDES[function][is_on_gpu(args[0])]
        if name in ("untyped_storage", "__get__", "__set__"):
            return function(*args, **kwargs)
        if name in NEED_THE_HOST and is_on_gpu(args[0]):
            raise TypeError(f"{name}() needs a tensor on the CPU, and this one is on cuda:0")
        if name == "tolist" and is_on_gpu(args[0]):
            self.card.wait()
        if name == "pin_memory":
            return self.lock(args[0])
        if name == "is_pinned":
            return hasattr(storage_of(args[0]), "locked")
        if name == "new_tensor" and is_on_gpu(args[0]):
            return self.move("cuda", function(*args, **kwargs))
        if name == "_cudnn_rnn_flatten_weight":
            return flatten_weights(args[0])
        if function in (Tensor.to, Tensor.cuda, Tensor.cpu):
            return self.move(name, *args, **kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            if name in ("tensor", "as_tensor"):
                return self.move("cuda", function(*args, **kwargs | {"device": "cpu"}))
            return self.card.take(function(*args, **kwargs | {"device": IN_DISGUISE}))
        with self.inside(any(map(is_on_gpu, tensors_in(args, kwargs)))):
            return function(*args, **kwargs)

    @contextmanager
    def inside(self, kernel):
        before, self.card.in_kernel = self.card.in_kernel, kernel
        try:
            yield
        finally:
            self.card.in_kernel = before

    def lock(self, tensor):
        if not hasattr(storage_of(tensor), "locked"):
            tensor = tensor.clone()
            storage_of(tensor).locked = True
            self.card.bytes_locked += storage_of(tensor).nbytes()
        return tensor

    def move(self, name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            device, dtype, non_blocking = torch.device(name), None, kwargs.get("non_blocking")
        elif args and isinstance(args[0], Tensor):
            device, dtype, non_blocking = GPU if is_on_gpu(args[0]) else HOST, args[0].dtype, False
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        options = {"memory_format": kwargs.get("memory_format", torch.preserve_format)}
        if device is None or (device.type == "cuda") == is_on_gpu(tensor):
            return tensor.to(dtype or tensor.dtype, copy=copy, **options)
        if device.type == "cuda":
            self.card.send(tensor, non_blocking)
            return self.card.take(tensor.to(IN_DISGUISE, dtype, copy=True, **options))
        self.card.wait()
        moved = tensor.to(dtype or tensor.dtype, copy=True, **options)
        vars(storage_of(moved)).pop("on_gpu")()
        return moved


SIDES = {
    Tensor.device.__get__: (HOST, GPU),
    Tensor.is_cuda.__get__: (False, True),
    Tensor.is_cpu.__get__: (True, False),
}


def flatten_weights(weights):
    """cuDNN moves a recurrent layer's weights into one new piece of memory."""
    flat = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
        weight.set_(part.view_as(weight))


class Address(NamedTuple):
    """All that a graph keeps of a tensor."""

    memory: weakref.ref
    dtype: torch.dtype
    view: tuple

    @classmethod
    def of(cls, tensor):
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return cls(weakref.ref(tensor.untyped_storage()), tensor.dtype, view)


class Graph:
    """Replays the kernels and copies alone, on the memory that they had. No Python runs."""

    def __init__(self):
        self.kernels, self.bytes_sent = [], 0
        # A storage's weak reference is one object, whose identity outlives the storage.
        self.last_use = {}

    def record(self, op, args, kwargs, is_tf32, result, made):
        def kept(tensor):
            if not (is_on_gpu(tensor) or hasattr(storage_of(tensor), "locked")):
                return tensor.clone()  # A scalar on the host becomes part of the launch.
            self.last_use[id((address := Address.of(tensor)).memory)] = len(self.kernels)
            return address

        new = [kept(t).memory if any(t is m for m in made) else None for t in tensors_in(result)]
        self.kernels.append((op, mapped(kept, args), mapped(kept, kwargs), is_tf32, new))

    def replay(self):
        card, pool = self.card, {}
        card.launch()
        card.replays += 1
        card.bytes_sent += self.bytes_sent

        def tensor_at(address):
            storage = pool.get(id(address.memory), address.memory())
            assert storage is not None, "A graph reads memory that has been freed."
            return torch.empty(0, dtype=address.dtype).set_(storage, *address.view)

        with unwatched(), torch.no_grad():
            for number, (op, args, kwargs, is_tf32, new) in enumerate(self.kernels):
                given = mapped(tensor_at, [args, kwargs], Address)
                results = tensors_in(run_kernel(card, op, *given, is_tf32))
                for memory, result in zip(new, results, strict=True):
                    if memory and memory() is not None:
                        memory().copy_(result.untyped_storage())
                    elif memory:
                        pool[id(memory)] = result.untyped_storage()
                pool = {key: held for key, held in pool.items() if self.last_use[key] > number}


class Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


@contextmanager
def simulated_gpu(capacity=1 << 32, name=NAME):
    card = Card(capacity, name)

    @contextmanager
    def capture(graph):
        card.synchronize()
        peak, sent, seconds = card.peak, card.bytes_sent, card.seconds
        card.capture, card.peak = graph, card.used
        try:
            yield
        finally:
            card.capture, graph.bytes_sent = None, card.bytes_sent - sent
            pool, card.peak = card.peak - card.used, max(card.peak, peak)
            card.bytes_sent, card.seconds = sent, seconds
        card.reserve(graph, pool)

    @contextmanager
    def on_stream(stream):
        if stream is not card.stream:
            stream.is_side = True
        before, card.stream = card.stream, stream
        try:
            yield
        finally:
            card.stream = before

    def nothing():
        return lambda *args, **kwargs: None  # A new one each time: dynamo tells them apart.

    def is_visible():
        return os.environ.get("CUDA_VISIBLE_DEVICES") != ""

    calls = {name: nothing() for name in ("set_device", "empty_cache")} | {
        "synchronize": card.synchronize,
        "is_available": is_visible,
        "is_bf16_supported": lambda *args, **kwargs: True,
        "is_current_stream_capturing": lambda: card.capture is not None,
        "device_count": lambda: int(is_visible()),
        "current_device": lambda: 0,
        "get_device_capability": lambda *_: (7, 5),
        "get_device_properties": lambda *_: SimpleNamespace(
            major=7, minor=5, name=name, memory_clock_rate=10**6, memory_bus_width=256
        ),
        "get_device_name": lambda *_: name,
        "mem_get_info": lambda *_: (capacity - card.used, capacity),
        "memory_reserved": lambda *_: card.used,
        "memory_allocated": lambda *_: card.used,
        "get_sync_debug_mode": lambda: card.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(card, "sync_mode", mode),
        "Stream": Stream,
        "current_stream": lambda *_: card.stream,
        "stream": on_stream,
        "CUDAGraph": type("CUDAGraph", (Graph,), {"card": card}),
        "graph": capture,
    }
    others = {
        "autocast": Autocast,
        "compile": lambda function, **options: function,
        "_use_cudnn_rnn_flatten_weight": lambda: True,
    }
    # A CUDA build of torch asks this at each step of an optimiser.
    stream = SimpleNamespace(is_capturing=calls["is_current_stream_capturing"])
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **calls))
        stack.enter_context(mock.patch("torch.accelerator.current_stream", return_value=stream))
        stack.enter_context(mock.patch.multiple(torch, **others))
        stack.enter_context(mock.patch.object(Tensor, "record_stream", nothing()))
        stack.enter_context(mock.patch.object(torch.backends.cudnn, "is_acceptable", is_on_gpu))
        stack.enter_context(mock.patch.object(torch.backends.cudnn.rnn, "get_cudnn_mode", len))
        stack.enter_context(Transfers(card))
        stack.enter_context(Kernels(card))
        yield card


@contextmanager
def clocked_gpu(**options):
    """Time passes by the card's own clock, so the ladder decides alike in every run."""
    with simulated_gpu(**options) as card:
        clock = partial(getattr, card, "seconds")
        with mock.patch("time.perf_counter", clock):
            yield card
