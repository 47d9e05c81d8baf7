"""The kernels' self-test: compares a fast kernel with the plain one, forward and backward, at a model's sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llm_foundry.distributed.dataloader.documents import Documents

# Two rows. Some documents are shorter than a convolution, and some span several of a kernel's blocks.
_LENGTHS = (3, 70, 1, 2, 116, 150, 42)
_ROWS, _TOKENS = 2, sum(_LENGTHS)
_UNTRAINED = slice(3, 73)


@dataclass(frozen=True)
class TrialResult:
    """How far a fast kernel is from the plain one."""

    error: float
    """The largest of the relative errors of the outputs and of each gradient."""
    leak: float
    """The largest gradient that reached a document from the others. It must be exactly 0."""


@dataclass(frozen=True)
class KernelTrial:
    """One comparison of a fast kernel with the plain one, on given arguments."""

    plain: Callable[..., Any]
    arguments: list[Any]
    """Those that require a gradient are compared."""
    by_token: int = 0
    """This many of the first arguments, and the output, have the tokens of the documents first."""

    def run(self, fast: Callable[..., Any]) -> TrialResult:
        expected, found = self._results(self.plain, torch.float32), self._results(fast, None)
        errors = torch.stack([(ours - own).norm() / own.norm() for ours, own in zip(found, expected, strict=True)])
        leaks = [grad.reshape(_TOKENS, -1)[_UNTRAINED].abs().max().item() for grad in found[1 : 1 + self.by_token]]
        return TrialResult(errors.max().nan_to_num(torch.inf).item(), max(leaks, default=0.0))

    def _results(self, kernel: Callable[..., Any], dtype: torch.dtype | None) -> list[Tensor]:
        arguments, leaves = list(self.arguments), []
        for place, value in enumerate(arguments):
            if isinstance(value, Tensor) and value.requires_grad:
                leaves.append(value.detach().to(dtype or value.dtype).requires_grad_())
                arguments[place] = leaves[-1].clone()  # some kernels write into their inputs
        result = kernel(*arguments)
        output = torch.cat([part.float().flatten() for part in (result if isinstance(result, tuple) else [result])])
        direction = torch.randn(len(output), generator=torch.Generator().manual_seed(1)).to(output.device)
        if self.by_token:
            direction.view(_TOKENS, -1)[_UNTRAINED] = 0
        return [output.detach(), *(grad.float() for grad in torch.autograd.grad(output, leaves, direction))]


class TrialInputs:
    """Seeded arguments for each operation."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)
        positions = torch.cat([torch.arange(length) for length in _LENGTHS]).view(_ROWS, -1)
        on_host = Documents.from_positions(positions)
        self._documents = on_host.map(lambda tensor: tensor.to(device))
        self._tokens = on_host.positions.shape

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype).requires_grad_()

    def attention(self, heads: int, shared_heads: int, size: int, windowed: bool) -> list[Any]:
        parts = [self._random(_TOKENS, count, size) for count in (heads, shared_heads, shared_heads)]
        return [*parts, self._documents, 0.7 * size**-0.5, 5 if windowed else None, 0.0]

    def convolution(self, channels: int, width: int, bias: bool) -> list[Any]:
        inputs, weight = self._random(*self._tokens, channels), self._random(channels, width)
        return [inputs, weight, self._random(channels) if bias else None, self._documents]

    def recurrence(self, heads: int, key_size: int, value_size: int, beta: bool) -> list[Any]:
        q, k, v = (self._random(*self._tokens, heads, size) for size in (key_size, key_size, value_size))
        decay = -0.1 * self._random(*self._tokens, heads).float().abs()  # slow, so that a leak would last
        return [q, k, v, decay, *([self._random(*self._tokens, heads).sigmoid()] if beta else []), self._documents]

    def grouped_product(self, inputs: int, outputs: int) -> list[Any]:
        # What matters of the sizes is their alignment.
        inputs, outputs = (size % 64 + 64 for size in (inputs, outputs))
        counts = torch.tensor([0, 37, 0, 1, 130, 0], device=self._device)
        return [self._random(168, inputs), self._random(6, outputs, inputs), counts]

    def product(self) -> list[Any]:
        return [self._random(_TOKENS, 256), self._random(128, 256)]

    def loss(self, tokens: int, vocabulary: int) -> list[Any]:
        targets = torch.randint(vocabulary, (tokens,), generator=self._generator).to(self._device)
        # Logits this wide let the softmax count in the gradient, and bfloat16 still resolves them.
        return [self._random(tokens, 64) / 2, self._random(vocabulary, 64), targets]

    def norm(self, size: int, offset: float) -> list[Any]:
        return [self._random(*self._tokens, size), self._random(size), 1e-6, offset]

    def gate(self, size: int) -> list[Any]:
        return [self._random(*self._tokens, size), self._random(*self._tokens, size)]

    def rotation(self, heads: int, shared_heads: int, size: int) -> list[Any]:
        q, k = (self._random(*self._tokens, count, size).transpose(1, 2) for count in (heads, shared_heads))
        angles = self._random(*self._tokens, size // 2).detach().float().repeat(1, 1, 2)
        return [q, k, angles.cos(), angles.sin()]
