"""Learning new tokens' rows from text, with the model frozen (token distillation, arXiv 2505.20133).

The model reads each passage twice: in its old pieces, and in the new tokens. The new rows are trained so that every
layer has the same state at the end of a token as it had after that token's last piece. That says nothing about writing
the token, and rows that serve a tied output layer too would ruin it, so the next-token loss is added.

A tied matrix gets one row for both uses, and an untied model two. The rows are kept only if the sum of the loss and the
states' relative error fell on held-out passages. Tokens that never occur get only the part of the change that all rows
share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from llm_foundry.merge.vocab_transfer.embeddings import average_pieces
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress

BATCH_SIZE = 16  # passages
MAX_STEPS = 256  # more passages make larger steps, in which rare tokens occur too
LEARNING_RATE = 0.075  # times the root mean square of the old rows
STATE_WEIGHT = 5.0  # of the states' relative error, beside the next-token loss
MIN_PASSAGES = 4 * BATCH_SIZE


@dataclass(frozen=True)
class _Batch:
    ids: Tensor
    """(passages, tokens), in the new vocabulary. It is padded on the right, where a causal model needs no mask."""
    mask: Tensor
    old_ids: Tensor
    ends: Tensor
    """For each of `ids`, the position of its last piece in `old_ids`."""


class _Rows(nn.Module):
    """One matrix's new rows, as a change to their starting values.

    Most new tokens are rare. So a part of the change is learned for all of them together: a shift, and how far each
    dimension moves towards the first and the last piece.
    """

    def __init__(self, start: Tensor, old: Tensor, pieces: Sequence[list[int]], damping: Tensor | None) -> None:
        super().__init__()
        self.start, self.damping, self.scale = start, damping, old.square().mean().sqrt()
        outer = torch.stack([old[[each[end] for each in pieces]] for end in (0, -1)])
        self.towards = (outer - average_pieces(old, pieces)) / self.scale
        self.own, self.shift = nn.Parameter(torch.zeros_like(start)), nn.Parameter(torch.zeros_like(start[0]))
        self.blend = nn.Parameter(start.new_zeros(2, 1, start.shape[1]))

    def forward(self) -> Tensor:
        change = self.scale * (self.own + self.shift + (self.blend * self.towards).sum(0))
        return self.start + (change if self.damping is None else change @ self.damping)


class RowLearner:
    """Trains the rows `new_ids` of a causal model's embedding and output layer.

    `pieces` has the old ids of every new-vocabulary id that may occur. `grown` has the parameters with a row for
    each token, made for the new vocabulary and with the rows to start from.
    """

    def __init__(self, model: Any, pieces: dict[int, list[int]], new_ids: list[int], grown: dict[str, Tensor]) -> None:
        self._model, self._pieces, self._new_ids = model.eval().requires_grad_(False), pieces, new_ids
        self._grown, self._index = grown, torch.tensor(new_ids, device=model.device)

    def learn(self, passages: Sequence[list[int]]) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Return the rows by the parameters' names, and both losses before and after on held-out passages.

        There are no rows if the sum of the losses did not fall.
        """
        batches = [passages[start : start + BATCH_SIZE] for start in range(0, len(passages), BATCH_SIZE)]
        held_out = 1 + min(len(batches) // 32, 15)
        validation, training = batches[:held_out], batches[held_out:]
        rows = self._build_rows(training)
        before = self._validate(rows, validation)
        self._train(rows, training)
        after = self._validate(rows, validation)
        learned = {name: each().detach().cpu() for name, each in rows.items()}
        if not _add_losses(after) < _add_losses(before):
            log.warning("The learned rows are no better than those that they started from, and are not used.")
            learned, after = {}, before
        names = ("loss_before", "state_error_before", "loss_after", "state_error_after")
        values = [round(value, 4) for value in torch.cat([before, after]).tolist()]
        return learned, dict(zip(names, values, strict=True))

    def _build_rows(self, batches: Sequence[Sequence[list[int]]]) -> dict[str, _Rows]:
        embedding, head = self._model.get_input_embeddings().weight, self._model.get_output_embeddings().weight
        pieces, rows = [self._pieces[number] for number in self._new_ids], {}
        for name, weight in self._model.named_parameters():  # which lists tied weights once
            if weight is embedding or weight is head:
                damping = self._compute_damping(batches) if weight is head else None
                rows[name] = _Rows(self._grown[name][self._index].float(), weight.float(), pieces, damping)
        return rows

    @torch.no_grad()
    def _compute_damping(self, batches: Sequence[Sequence[list[int]]]) -> Tensor:
        """Return a matrix that shortens a change to an output row where the last layer's states are large.

        A few directions hold most of their length. A small step in those would make a token likely everywhere.
        """
        width, states = self._model.get_output_embeddings().weight.shape[1], list[Tensor]()
        with self._model.get_output_embeddings().register_forward_pre_hook(lambda _, args: states.append(args[0])):
            for batch in map(self._collate, batches):
                self._model(batch.old_ids, use_cache=False)
                states[-1] = states[-1].take_along_dim(batch.ends[..., None], 1)[batch.mask].float()
                if sum(map(len, states)) >= 4 * width:
                    break
        sample = torch.cat(states)
        energies, directions = torch.linalg.eigh(sample.T @ sample)
        usual = energies[-len(sample) :].median().clamp(min=1e-6 * energies[-1])
        damping: Tensor = directions * (1 + energies.clamp(min=0) / usual).rsqrt() @ directions.T
        return damping

    def _train(self, rows: dict[str, _Rows], batches: Sequence[Sequence[list[int]]]) -> None:
        steps = min(len(batches), MAX_STEPS)
        optimizer = torch.optim.Adam(nn.ModuleList(rows.values()).parameters(), LEARNING_RATE, betas=(0.9, 0.99))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / steps)))
        with show_progress("learning rows", steps) as report:
            for step in range(steps):
                for batch in map(self._collate, part := batches[step::steps]):
                    (_add_losses(losses := self._compute_losses(rows, batch)) / len(part)).backward()
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                report(step + 1, "loss {:.3f}, error of the states {:.3f}".format(*losses.tolist()))

    @torch.no_grad()
    def _validate(self, rows: dict[str, _Rows], batches: Sequence[Sequence[list[int]]]) -> Tensor:
        return torch.stack([self._compute_losses(rows, self._collate(batch)) for batch in batches]).mean(0)

    def _compute_losses(self, rows: dict[str, _Rows], batch: _Batch) -> Tensor:
        """Return the next-token loss and the states' error."""
        weights = dict(self._grown)
        for name, each in rows.items():
            weights[name] = weights[name].index_copy(0, self._index, each().to(weights[name].dtype))
        output = functional_call(self._model, weights, batch.ids, {"output_hidden_states": True, "use_cache": False})
        targets = batch.mask[:, 1:]
        loss = cross_entropy(output.logits[:, :-1][targets].float(), batch.ids[:, 1:][targets])
        return torch.stack([loss, self._compare_states(output.hidden_states[1:], batch)])

    def _compare_states(self, states: Sequence[Tensor], batch: _Batch) -> Tensor:
        """Return the mean of log(1 + squared error). It is relative, since the layers' states differ in length."""
        with torch.no_grad():
            old = self._model.base_model(batch.old_ids, output_hidden_states=True, use_cache=False).hidden_states[1:]
        errors = []
        for new, each in zip(states, old, strict=True):
            # The first position is left out: attention sinks into it, and its states are huge whatever the token.
            wanted = each.take_along_dim(batch.ends[..., None], 1)[:, 1:].float()
            error = (new[:, 1:].float() - wanted).square().sum(-1) / wanted.square().sum(-1).clamp(min=1e-12)
            # Now and then it sinks into a new token too. Without the logarithm, that one would outweigh all others.
            errors.append(error[batch.mask[:, 1:]].log1p().mean())
        return torch.stack(errors).mean()

    def _collate(self, passages: Sequence[list[int]]) -> _Batch:
        def pad(lists: Sequence[list[int]]) -> Tensor:
            return pad_sequence([torch.tensor(each) for each in lists], batch_first=True).to(self._model.device)

        pieces = [[self._pieces[number] for number in passage] for passage in passages]
        ends = [[end - 1 for end in accumulate(map(len, each))] for each in pieces]
        mask = pad([[1] * len(passage) for passage in passages]).bool()
        return _Batch(pad(passages), mask, pad([list(chain(*each)) for each in pieces]), pad(ends))


def _add_losses(losses: Tensor) -> Tensor:
    return losses[0] + STATE_WEIGHT * losses[1]
