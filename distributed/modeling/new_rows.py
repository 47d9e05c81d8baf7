"""Training only the new tokens' rows of the embedding and the output layer.

Both matrices are frozen. The new rows have a small parameter of their own, which takes their gradient and has the
optimizer's state, and is copied into the matrix after each step. So the model always computes with its own weights,
and a checkpoint holds them as any other does. Masking a whole matrix's gradient would pay for all of its rows.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from llm_foundry.distributed.parallel.shards import gather_whole, get_local_rows, get_local_shard, to_local
from llm_foundry.shared.models.checkpoints import NEW_ROWS
from llm_foundry.shared.utils.errors import UserError


class NewRows:
    """Gives a module `weight_new_rows` beside a frozen `weight`, and likewise for a bias."""

    def __init__(self, model: Any, ids: Sequence[int], device: torch.device) -> None:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if not (isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)):
            raise UserError(f'training.train_only: "new_tokens" is not available for {model.config.model_type}.')
        if not 0 <= min(ids) <= max(ids) < (size := len(embedding.weight)):
            raise UserError(f"The model's new tokens are {min(ids):,} to {max(ids):,}, but it has {size:,} rows.")
        self._ids, self.ids = list(ids), torch.tensor(ids, device=device)
        self._row_of_id = torch.full((size,), -1, device=device)
        self._row_of_id[self.ids] = torch.arange(len(ids), device=device)
        self._places: list[tuple[nn.Module, str]] = []
        made: dict[Tensor, nn.Parameter] = {}  # tied weights share their rows
        for module, key in ((embedding, "weight"), (head, "weight"), (head, "bias")):
            if (weight := getattr(module, key)) is not None and not weight.requires_grad:
                if weight not in made:
                    made[weight] = nn.Parameter(weight.new_empty(len(ids), *weight.shape[1:]))
                    self._places.append((module, key))
                setattr(module, key + NEW_ROWS, made[weight])
        embedding.register_forward_hook(self._attach_to_embeddings)
        head.register_forward_hook(self._attach_to_logits)

    @torch.no_grad()
    def copy_from_model(self) -> None:
        for module, key in self._places:
            rows, whole = getattr(module, key + NEW_ROWS), gather_whole(getattr(module, key), self.ids.device)
            to_local(rows).copy_(get_local_shard(whole[self.ids], rows))

    @torch.no_grad()
    def copy_to_model(self) -> None:
        for module, key in self._places:
            rows, weight = gather_whole(getattr(module, key + NEW_ROWS), self.ids.device), getattr(module, key)
            own, held = to_local(weight), get_local_rows(weight)
            first, end = bisect_left(self._ids, held.start), bisect_left(self._ids, held.stop)
            own.index_copy_(0, (self.ids[first:end] - held.start).to(own.device), rows[first:end].to(own.device))

    def _attach_to_embeddings(self, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Add zeros whose gradient goes to the new rows."""
        if (rows := get_new_rows(module, "weight")) is None:
            return output
        numbers = self._row_of_id[inputs[0]]
        zeros = nn.functional.embedding(numbers.clamp(min=0), rows - rows.detach()) * (numbers >= 0)[..., None]
        return output + (zeros * getattr(module, "embed_scale", 1)).to(output.dtype)

    def _attach_to_logits(self, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """The same where the fused loss, which does this itself, is not used."""
        if (rows := get_new_rows(module, "weight")) is not None:
            output = output.index_add(-1, self.ids, (inputs[0].detach() @ (rows - rows.detach()).T).to(output.dtype))
        if (bias := get_new_rows(module, "bias")) is not None:
            zeros = (bias - bias.detach()).to(output.dtype).expand(*output.shape[:-1], -1)
            output = output.index_add(-1, self.ids, zeros)
        return output


def get_new_rows(module: nn.Module, key: str) -> Tensor | None:
    """Return the trained rows of a module's `weight` or `bias`, or None if it is trained or frozen as a whole."""
    return getattr(module, key + NEW_ROWS, None)
