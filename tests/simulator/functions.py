"""What Python sees of a tensor on the simulated GPU: its device, and the ways there and back."""

import torch
from torch.overrides import TorchFunctionMode

from tests.simulator.device import CUDA, EITHER, GPU, HOST, place_of, storage_of, tensors_in

PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
MOVES = ("to", "cuda", "cpu", "type_as")
FROM_DATA = ("tensor", "as_tensor", "new_tensor")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# These take and return a tensor of lengths on the host, beside their data.
PACKED = ("_pack_padded_sequence", "_pad_packed_sequence")


def is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, place, non_blocking):
        ctx.back = device, not place, False
        if tensor.numel() and (not non_blocking or device.thread.capture is not None):
            device.wait()
        device.thread.moving = True
        try:
            moved = tensor.clone()
        finally:
            device.thread.moving = False
        device.put(moved, place)
        return moved

    @staticmethod
    def backward(ctx, gradient):
        return Move.apply(gradient, *ctx.back), None, None, None


def refuse_backward(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


class Functions(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            field = getattr(func.__self__, "__name__", "")
            return PROPERTIES[field] if field in PROPERTIES and place_of(args[0]) else func(*args)
        if name == "_parse_to":
            return func(*args, **kwargs)
        if name in MOVES:
            return self.move(func, name, args, kwargs)
        given = tensors_in((*args, *kwargs.values()))
        on_gpu = any(map(place_of, given))
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()")
        if on_gpu and name == "tolist":
            self.device.wait()
        if kwargs.get("device") is not None or name in FROM_DATA:
            return self.make(func, name, args, kwargs, given)
        if on_gpu and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        result = self.call(func, args, kwargs, EITHER if on_gpu else HOST)
        if on_gpu:
            self.settle(name, args, tensors_in([result]))
        return result

    def call(self, func, args, kwargs, default_place):
        thread = self.device.thread
        outer, thread.default_place = thread.default_place, default_place
        try:
            return func(*args, **kwargs)
        finally:
            thread.default_place = outer

    def settle(self, name, args, results):
        for position, result in enumerate(results):
            if place_of(result) is EITHER:
                self.device.put(result, HOST if name in PACKED and position else GPU)
        if name in RECURRENT and torch.backends.cudnn.enabled and results[0].requires_grad:
            _, training, *_ = (flag for flag in args if isinstance(flag, bool))
            for result in () if training else results:
                result.register_hook(refuse_backward)

    def make(self, func, name, args, kwargs, given):
        """A call that names the device of its result, or makes it from data on the host."""
        named = kwargs.get("device")
        place = bool(given and place_of(given[0])) if named is None else is_gpu(named)
        if place:
            kwargs["device"] = "cpu"
            if kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if name in FROM_DATA:
            made = self.call(func, args, kwargs, HOST)
        else:
            made = self.call(func, args, kwargs, place)
        if not isinstance(made, torch.Tensor) or storage_of(made) is None or bool(place_of(made)) == place:
            return made
        moved = Move.apply(made, self.device, place, name not in FROM_DATA)
        return moved.detach().requires_grad_() if kwargs.get("requires_grad") else moved

    def move(self, func, name, args, kwargs):
        tensor, *rest = args
        target = next(iter(rest), kwargs.get("device"))
        if name in ("cuda", "cpu"):
            place, converted = name == "cuda", tensor
        else:
            place = bool(place_of(target if isinstance(target, torch.Tensor) else tensor))
            if isinstance(target, str | int | torch.device) and (place := is_gpu(target)):
                rest, kwargs = (["cpu", *rest[1:]], kwargs) if rest else (rest, kwargs | {"device": "cpu"})
            converted = func(tensor, *rest, **kwargs)
        if place == bool(place_of(tensor)) or converted.is_meta:
            return converted
        return Move.apply(converted, self.device, place, kwargs.get("non_blocking", False))
