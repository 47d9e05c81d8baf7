"""Turns rows of `input_ids`, packed or not, into documents: removes padding, and finds boundaries and the loss mask.

A row always ends a document, since the next row may not be its continuation after a shuffle.

A row is a conversation if it has masked tokens, or a special token that the chat template spells out. EOS may then end
a mere turn, and so separates nothing. Padding is where `attention_mask` is 0, or else past the `seq_lengths`, or else a
run of the padding token at either end. Of a run of EOS, one stays.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_foundry.data.tokenization.imports.chunks import Chunk, ImportOptions, Mask, SpecialIds
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX

LENGTHS = "seq_lengths"
_MASKS = ("assistant_masks", "completion_mask", "loss_mask")
COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids", LENGTHS, *_MASKS)
_RUN_OF_PADDING = 8


class ListColumn(NamedTuple):
    """A column of lists: all their values in a row, and each list's length."""

    values: NDArray[Any]
    lengths: NDArray[np.int64]


Rows = dict[str, ListColumn]


def split_rows(rows: Rows, special: SpecialIds, options: ImportOptions, counts: Counter[str]) -> Chunk:
    ids, lengths = rows["input_ids"]
    for name, column in rows.items():
        if name != LENGTHS and (column.lengths != lengths).any():
            raise ValueError(f"a row's {name} is not as long as its input_ids")
    row = np.repeat(np.arange(len(lengths)), lengths)
    first = (lengths.cumsum() - lengths)[row]
    last = first + lengths[row] - 1  # for each token, as `row` and `first` are
    listed, keep = (
        _read_lengths(rows[LENGTHS], rows["input_ids"], row, first, last) if LENGTHS in rows else (None, None)
    )
    if "attention_mask" in rows:
        keep = rows["attention_mask"].values != 0
    elif keep is None:
        keep = ~_find_padding(ids, first, last, special)
    values = {name: column.values[keep] for name, column in rows.items() if name != LENGTHS}
    ids, row, trained = ids[keep], row[keep], _find_trained(values)
    starts = np.diff(row, prepend=-1) != 0
    counts.update(padding=len(keep) - len(ids), empty=len(lengths) - int(starts.sum()))

    if options.boundaries == "rows":
        return Chunk(ids, starts, trained, "rows")
    if options.boundaries != "auto":
        return Chunk(ids, special.find_starts(ids, starts, options.boundaries == "bos"), trained, options.boundaries)
    if listed is not None:
        return Chunk(ids, starts | listed[keep], trained, LENGTHS)
    if (positions := values.get("position_ids")) is not None:
        return Chunk(ids, starts | (positions <= np.roll(positions, 1)), trained, "position_ids")
    if (numbers := values.get("attention_mask")) is not None and (numbers > 1).any():  # 1 1 2 2 2 3
        return Chunk(ids, starts | (numbers != np.roll(numbers, 1)), trained, "attention_mask")
    # In a conversation EOS ends a turn, and a cut there would part an answer from its prompt.
    by_eos = special.find_starts(ids, starts, by_bos=False)
    of_chat = special.find_chat_tokens(ids) | ~(trained | by_eos | (ids == special.eos))
    in_chat = (np.bincount(row[of_chat], minlength=len(lengths)) > 0)[row]
    counts["unsplit_rows"] += len(np.unique(row[in_chat & by_eos & ~starts]))
    return Chunk(ids, np.where(in_chat, starts, by_eos), trained, "rows, and EOS in texts")


def _read_lengths(
    listed: ListColumn, tokens: ListColumn, row: NDArray[Any], first: NDArray[Any], last: NDArray[Any]
) -> tuple[Mask, Mask]:
    """Return where the listed documents start, and which tokens they cover. What follows them must be padding."""
    sizes, owner = listed.values.astype(np.int64), np.repeat(np.arange(len(listed.lengths)), listed.lengths)
    totals = np.bincount(owner, sizes, len(listed.lengths)).astype(np.int64)
    covered = np.arange(len(row)) - first < totals[row]
    if (sizes < 0).any() or (totals > tokens.lengths).any() or (tokens.values != tokens.values[last])[~covered].any():
        raise ValueError(f"a row's {LENGTHS} do not add up to its input_ids")
    starts = np.zeros(len(row), bool)
    starts[np.flatnonzero(covered)[(sizes.cumsum() - sizes)[sizes > 0]]] = True
    return starts, covered


def _find_padding(ids: NDArray[Any], first: NDArray[Any], last: NDArray[Any], special: SpecialIds) -> Mask:
    """Find the runs of padding at either end of a row. Of a run of EOS or BOS, one belongs to the document."""
    place = np.arange(len(ids))
    opens_run = (place == first) | (ids != np.roll(ids, 1))
    run = opens_run.cumsum()
    is_pad, is_eos, in_last_run = ids == special.pad, ids == special.eos, run == run[last]
    after = in_last_run & (is_pad | is_eos) & ~(opens_run & is_eos)
    before = (run == run[first]) & is_pad & ~(np.roll(opens_run, -1) & (special.pad in (special.bos, special.eos)))
    is_long = in_last_run & opens_run & (last - place + 1 >= _RUN_OF_PADDING) & ~(is_pad | is_eos)
    if len(unknown := ids[is_long & (np.roll(is_eos, 1) | np.isin(ids, special.special))]):
        raise ValueError(
            f"a row ends in a run of id {unknown[0]}. If that is padding, give --pad-token-id {unknown[0]}"
        )
    return np.asarray(before | after)


def _find_trained(values: dict[str, NDArray[Any]]) -> Mask:
    ids, trained = values["input_ids"], np.ones(len(values["input_ids"]), bool)
    if "labels" in values:
        trained = values["labels"] != IGNORE_INDEX
        if (values["labels"] != ids)[trained].any():
            raise ValueError(
                f"its labels are neither {IGNORE_INDEX} nor the input_ids at the same place. If they are shifted, or "
                "were made for a masked model, remove that column"
            )
    for name in values.keys() & _MASKS:
        trained &= values[name] != 0
    return trained
