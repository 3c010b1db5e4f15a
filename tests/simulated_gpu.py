"""A pretend cuda:0, so that the code for GPUs runs where there is none.

The numbers live in CPU memory, and a label on each storage says which side it is on. What is
simulated: CUDA's refusal to mix devices, what makes the host wait, graph capture and replay, and
a limit on memory. Streams, cuDNN and timing are not.
"""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten, functorch = torch.ops.aten, torch._C._functorch
GPU, HOST = torch.device("cuda:0"), torch.device("cpu")
TAKE_BOTH_SIDES = {aten.copy_, aten.set_, aten.index, aten.index_put_, aten._pack_padded_sequence}
NEED_THE_HOST = {"numpy", "__array__", "pin_memory"}


def storage_of(tensor):
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def is_on_gpu(tensor):
    return hasattr(storage_of(tensor), "on_gpu")


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Card:
    def __init__(self, capacity):
        self.capacity, self.used = capacity, 0
        self.kernels = self.replays = 0
        self.sync_mode, self.recording, self.in_kernel = 0, None, False

    def take(self, tensor):
        if not is_on_gpu(tensor):
            storage = storage_of(tensor)
            if self.used + storage.nbytes() > self.capacity:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            storage.on_gpu, self.used = True, self.used + storage.nbytes()
            weakref.finalize(storage, self.release, storage.nbytes())
        return tensor

    def release(self, size):
        self.used -= size

    def wait(self):
        if self.recording is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.sync_mode in (2, "error"):
            raise RuntimeError("called a synchronizing CUDA operation")


class Kernels(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kind, kwargs = op.overloadpacket, kwargs or {}
        operands = tensors_in(args, kwargs)
        uses_gpu = any(map(is_on_gpu, operands))
        if kind is aten._pack_padded_sequence and is_on_gpu(args[1]):
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        if uses_gpu and kind not in TAKE_BOTH_SIDES:
            takes_scalars = kind not in (aten.stack, aten.cat)
            for tensor in operands:
                if not is_on_gpu(tensor) and tensor.numel() and (tensor.ndim or not takes_scalars):
                    raise RuntimeError(f"Expected all tensors to be on the same device ({op})")
        if uses_gpu and kind in (aten._local_scalar_dense, aten.equal, aten.nonzero):
            self.card.wait()
        result = op(*args, **kwargs)
        # A composite kernel makes its helpers beside its operands.
        if kind not in (aten.copy_, aten.set_) and (
            uses_gpu or (self.card.in_kernel and not operands)
        ):
            self.card.kernels += 1
            for tensor in tensors_in(result)[: 1 if kind is aten._pack_padded_sequence else None]:
                self.card.take(tensor)
        if self.card.recording is not None:
            self.card.recording.append((op, args, kwargs, result))
        return result


class Transfers(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if function == Tensor.device.__get__:
            return GPU if is_on_gpu(args[0]) else HOST
        if function == Tensor.is_cuda.__get__:
            return is_on_gpu(args[0])
        if name in NEED_THE_HOST and is_on_gpu(args[0]):
            raise TypeError(f"{name}() needs a tensor on the CPU, and this one is on cuda:0")
        if name == "pin_memory":
            return args[0]
        if function in (Tensor.to, Tensor.cuda, Tensor.cpu):
            return self.move(name, *args, **kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            return self.card.take(function(*args, **kwargs | {"device": "cpu"}))
        is_kernel = name not in ("untyped_storage", "__get__", "__set__")
        before = self.card.in_kernel
        self.card.in_kernel = is_kernel and any(map(is_on_gpu, tensors_in(args, kwargs)))
        try:
            return function(*args, **kwargs)
        finally:
            self.card.in_kernel = before

    def move(self, name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            device, dtype = torch.device(name), None
        elif args and isinstance(args[0], Tensor):
            device, dtype = GPU if is_on_gpu(args[0]) else HOST, args[0].dtype
        else:
            device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2]
        if device is None or (device.type == "cuda") == is_on_gpu(tensor):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        self.card.wait()
        moved = tensor.to(dtype or tensor.dtype, copy=True)
        if device.type == "cuda":
            return self.card.take(moved)
        del storage_of(moved).on_gpu
        return moved


class Stream:
    def __init__(self, *args, **kwargs):
        pass

    wait_stream = synchronize = __init__


@contextmanager
def simulated_gpu(capacity=1 << 32):
    card = Card(capacity)

    class Graph:
        """Replays the kernels alone, on the memory that they had. No Python of theirs runs."""

        def replay(self):
            card.replays += 1
            for op, args, kwargs, captured in self.kernels:
                fresh = op(*args, **kwargs)
                for old, new in zip(tensors_in(captured), tensors_in(fresh), strict=True):
                    if storage_of(old).data_ptr() != storage_of(new).data_ptr():
                        old.data.copy_(new)

    @contextmanager
    def capture(graph):
        graph.kernels = card.recording = []
        try:
            yield
        finally:
            card.recording = None

    def nothing():
        return lambda *args, **kwargs: None  # A new one each time: dynamo tells them apart.

    calls = {name: nothing() for name in ("synchronize", "set_device", "empty_cache")} | {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *args, **kwargs: True,
        "is_current_stream_capturing": lambda: card.recording is not None,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: "Simulated GPU",
        "mem_get_info": lambda *_: (capacity - card.used, capacity),
        "memory_reserved": lambda *_: card.used,
        "memory_allocated": lambda *_: card.used,
        "get_sync_debug_mode": lambda: card.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(card, "sync_mode", mode),
        "Stream": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "CUDAGraph": Graph,
        "graph": capture,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **calls))
        stack.enter_context(mock.patch.object(Tensor, "record_stream", nothing()))
        stack.enter_context(mock.patch.object(torch.backends.cudnn, "is_acceptable", nothing()))
        stack.enter_context(Transfers(card))
        stack.enter_context(Kernels(card))
        yield card
