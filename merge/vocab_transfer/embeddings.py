"""Initialising the embeddings of tokens that a model has never seen.

Unmatched special tokens and padding rows get the mean of all rows. The pursuit expresses a donor's row as a mix of
shared tokens, and takes the same mix of the model's rows, so the donor may have another width. Both sets of rows are
centred on their means for this. If a fit blows up, the token gets the mean of its pieces.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch

from llm_foundry.shared.utils.progress import show_progress

_BATCH = 512
_LONGEST = 3.0  # times the longest known row. Beyond it, a fit is mostly rounding error.


def average_pieces(rows: torch.Tensor, pieces: Sequence[list[int]]) -> torch.Tensor:
    """Return the mean row of each non-empty list of pieces. rows: (old tokens, width)."""
    flat = torch.tensor([number for each in pieces for number in each], dtype=torch.long)
    starts = torch.tensor([0, *accumulate(map(len, pieces))][:-1], dtype=torch.long)
    return torch.nn.functional.embedding_bag(flat, rows, starts, mode="mean")


def run_matching_pursuit(
    wanted: torch.Tensor, donors: torch.Tensor, own: torch.Tensor, k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Write each wanted row as a sum of k of the donor's shared rows, and make the same sum of the model's own.

    wanted: (new, donor width), donors: (shared, donor width), own: (shared, width). Also returns which sums are usable.

    Both sides are centred. Softmax ignores a vector that all of a head's rows have in common, so that can be long, and
    coefficients that do not add up to 1 would turn it into large logits.
    """
    from mergekit.tokensurgeon.omp import batch_omp

    donor_centre, centre = donors.mean(0), own.mean(0)
    wanted, donors, own = wanted - donor_centre, donors - donor_centre, own - centre
    # Past the rank, as in a very narrow donor, the pursuit would divide by rounding errors.
    rank = int(torch.linalg.matrix_rank((donors.T @ donors).nan_to_num(), rtol=1e-5, hermitian=True))
    k = max(min(k, rank), 1)
    sums: list[torch.Tensor] = []
    with show_progress("matching pursuit", len(wanted)) as report:
        for batch in wanted.split(_BATCH):
            chosen, coefficients = batch_omp(batch, donors, k)  # both (batch, k)
            sums.append(torch.einsum("bk,bkw->bw", coefficients, own[chosen]))
            report(len(sums) * _BATCH)
    rows = torch.cat(sums)
    return rows + centre, rows.norm(dim=1) <= _LONGEST * own.norm(dim=1).max()  # false for NaN too
