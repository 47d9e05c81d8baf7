"""A count of the bytes that kernels read and write, on fake tensors, so that sizes cost nothing.

Caches are ignored. An eager operation reads each input once and writes each output once. A compiled function is
scheduled by inductor, for the CPU, and each of its loops counts likewise. A row that a gather takes several times is
read once.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PRODUCTS = {"mm", "addmm", "addmm_", "_grouped_mm"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
_READ_NOTHING = {"zeros_like", "ones_like", "new_zeros", "zero_", "fill_"}
_OVERWRITE = {"copy_", "index_copy_"}
_GATHER = {"gather", "index_select"}
_SCATTER = {"scatter_", "scatter_add_"}


class ByteCounter(TorchDispatchMode):
    """Counts what runs inside it. Give `backend` to torch.compile."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.in_products = self.outside_products = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or nothing would be compiled while it counts

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if function.namespace != "aten" or function.is_view or name in _FREE:
            return result
        read = [_count_bytes(each) for each in tree_leaves(args) if isinstance(each, Tensor)]
        written = sum(_count_bytes(each) for each in tree_leaves(result) if isinstance(each, Tensor))
        if name in _READ_NOTHING or (name == "copy_" and args[0] is args[1]):
            read, written = [], written * (name != "copy_")
        elif name in _OVERWRITE or (kwargs or {}).get("beta") == 0:
            read[0] = 0
        elif name in _GATHER:
            read[0] = min(read[0], written)
        elif name in _SCATTER:
            read[0] = written = args[2].numel() * args[0].itemsize
        if name in _PRODUCTS:
            self.in_products += sum(read) + written
        else:
            self.outside_products += sum(read) + written
        return result

    def backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        schedule: Any = self._schedule
        with functorch_config.patch(enable_autograd_cache=False):
            return compile_fx(graph, inputs, inner_compile=schedule, config_patches={"fx_graph_cache": False})

    def _schedule(self, graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Callable[..., Any]:
        """Take inductor as far as its fused loops. What is returned adds their bytes, and gives outputs of no value."""
        moved = 0

        def count_and_stop(kernels: list[Any]) -> NoReturn:
            nonlocal moved
            # The loops within a kernel count apart, as if no row stayed in a cache from one to the next.
            loops = [loop for kernel in kernels for loop in getattr(kernel, "get_outer_nodes", lambda k=kernel: [k])()]
            moved = sum(map(_count_loop, loops))
            raise _Scheduled

        try:
            with inductor_config.patch(_post_fusion_custom_pass=count_and_stop):
                compile_fx_inner(graph, inputs, **options)
        except Exception:  # inductor wraps it
            if not moved:
                raise

        sizes: list[int] = []

        def run(arguments: list[Any]) -> Any:
            before, outputs = self.outside_products, graph(*arguments)
            sizes.append(
                sum(_count_bytes(each) for each in tree_leaves((arguments, outputs)) if isinstance(each, Tensor))
            )
            self.outside_products = before + moved * sizes[-1] // sizes[0]  # it was scheduled for the first call's rows
            return outputs

        vars(run)["_boxed_call"] = True
        return run


class _Scheduled(Exception):
    """Ends a compilation before any code is built."""


def _count_loop(loop: Any) -> int:
    """Return inductor's count of a fused loop. It takes each buffer as read whole, so its parts' counts limit it."""
    whole, *parts = (node.get_read_write_buffer_accesses(True, True) for node in (loop, *loop.get_nodes()))
    by_part = {buffer: [part.get(buffer, 0) for part in parts] for buffer in whole}
    # It also stops counting a fused loop's buffer at 10^9 values.
    return sum(min(max(size, *by_part[buffer]), sum(by_part[buffer])) for buffer, size in whole.items())


def _count_bytes(tensor: Tensor) -> int:
    """Return a tensor's bytes, without the repeats of an expanded one."""
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
