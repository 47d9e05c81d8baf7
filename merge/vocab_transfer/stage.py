"""The stage behind transplant.py.

mergekit's own tokensurgeon matches tokens by their spelling, and needs a donor. So only its pursuit is used here.

Tied weights stay tied, the dtype stays, and RoBERTa's position embeddings are shifted to match the new pad id. The
manifest counts `shared_tokens` and `new_tokens`, and new_tokens.json (format version 1) lists the new ids.
"""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import logging as transformers_logging

from llm_foundry.merge.vocab_transfer.embeddings import average_pieces, run_matching_pursuit
from llm_foundry.merge.vocab_transfer.learning import RowLearner
from llm_foundry.merge.vocab_transfer.matching import match_roles, match_text
from llm_foundry.merge.vocab_transfer.metadata import choose_template, keep_post_processor, transfer_metadata
from llm_foundry.merge.vocab_transfer.passages import encode_passages, sample_passages
from llm_foundry.shared.flags import InputOptions, OutputOptions
from llm_foundry.shared.models.device import choose_device, has_fast_bfloat16
from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.models.saving import TensorEdit, make_model_job, map_tensors, save_model
from llm_foundry.shared.models.token_bytes import ByteVocabulary
from llm_foundry.shared.models.tokenizer import get_vocab_size, load_tokenizer, pin_tokenizer
from llm_foundry.shared.record_stage import plan_records
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.units import round_up


@dataclass(frozen=True)
class TransplantOptions:
    """Settings of transplant.py."""

    model: str
    tokenizer: str | None = None
    donor: str | None = None
    k: int = 64
    pad_to_multiple_of: int = 1
    keep_chat_template: bool = False
    passages: int = 32768
    dtype: str = "auto"
    seed: int = 0


def transplant(options: TransplantOptions, reading: InputOptions | None, out: OutputOptions) -> None:
    """Run the stage. With `reading`, the new rows are learned from that text."""
    model = SourceModel.open(options.model)
    donor = SourceModel.open(options.donor, "--donor") if options.donor else None
    old, new = model.require_tokenizer(), donor.require_tokenizer() if donor else load_tokenizer(str(options.tokenizer))
    settings = {"pad_to_multiple_of": options.pad_to_multiple_of, "keep_chat_template": options.keep_chat_template}
    if pin_tokenizer(copy.deepcopy(new), model.config):
        settings["pinned_tokenizer"] = True
    if donor:
        job = make_model_job(settings | {"k": options.k}, out, [model, donor])
    else:
        job = make_model_job(settings, out, [model], new)
    choose_template(old, new, options.keep_chat_template)
    transfer = _VocabTransfer(model, new, options)
    if donor and len(transfer.list_anchors(donor)) < 2:
        raise UserError(f"--donor {donor.name} shares no tokens with {model.name}, so its rows cannot be translated.")
    if reading is None:
        run_stage(job, out, lambda folder: transfer.write(folder, donor, None))
        return
    if type(model.layout.model) is not MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None):
        raise UserError(f"--input needs a causal language model, and {model.name} is none. Leave it out.")
    learning = {"passages": options.passages, "dtype": options.dtype, "seed": options.seed}
    plan = plan_records(out.script, job.settings | learning, reading, out)
    job = replace(plan.job, inputs=job.inputs + plan.job.inputs, reads=[*job.reads, *plan.job.reads])

    def work(folder: OutputDir) -> dict[str, Any]:
        counts: list[dict[str, Any]] = []
        passages = sample_passages(
            plan.texts(folder, out.keep_rejected, counts, "sampling"), options.passages, options.seed
        )
        read = plan.entries(counts)
        written = transfer.write(folder, donor, passages)
        return read | written | {"counts": read["counts"] | written["counts"]}

    run_stage(job, out, work)


class _VocabTransfer:
    def __init__(self, model: SourceModel, tokenizer: Any, options: TransplantOptions) -> None:
        self._model, self._tokenizer, self._options = model, tokenizer, options
        self._old, self._new = ByteVocabulary(model.require_tokenizer()), ByteVocabulary(tokenizer)
        self._rows = round_up(get_vocab_size(tokenizer), options.pad_to_multiple_of)
        self._kept = match_text(self._old, self._new, model.layout.vocab_size)
        self._kept |= match_roles(model, tokenizer, self._kept)
        self._unseen = sorted(self._new.bytes.keys() - self._kept.keys())

    def list_anchors(self, donor: SourceModel) -> list[int]:
        """Return the ordinary tokens that both models have learnt."""
        return [number for number in self._kept if number in self._new.bytes and number < donor.layout.vocab_size]

    def write(self, folder: OutputDir, donor: SourceModel | None, passages: list[str] | None) -> dict[str, Any]:
        model, layout = self._model, self._model.layout
        new_ids = {old: new for new, old in reversed(self._kept.items())}
        keep_post_processor(model.require_tokenizer(), self._tokenizer, new_ids)
        metadata = transfer_metadata(model, self._tokenizer, self._rows, new_ids)
        metadata = replace(metadata, new_tokens=sorted(set(self._new.ids.values()) - self._kept.keys()))
        positions, shift = _shift_positions(model, metadata.config)
        split = {number: self._old.split(self._new.bytes[number]) for number in self._unseen}
        pieces = {new: known for new, ids in split.items() if (known := [i for i in ids if i < layout.vocab_size])}
        guides = self._read_donor_rows(donor, folder.work / "donor") if donor else {}
        learned: dict[str, torch.Tensor] = {}

        def edit(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name == positions:
                return torch.cat([tensor.new_zeros(max(shift, 0), tensor.shape[1]), tensor[max(-shift, 0) :]])
            if name not in layout.vocab_tensors:
                return tensor
            rows = tensor.float().reshape(len(tensor), -1)
            # At the mean, a token is neither likely nor out of reach. Unknown markers and padding stay there.
            mean = rows[sorted(number for number in self._old.bytes if number < len(rows))].mean(0)
            grown = mean.repeat(self._rows, 1)
            if pieces:
                grown[list(pieces)] = average_pieces(rows, list(pieces.values()))
            if donor and name in guides:
                self._apply_pursuit(name, grown, rows, guides[name], self.list_anchors(donor))
            if name in learned:
                grown[list(pieces)] = learned[name]
            result = grown.reshape(self._rows, *tensor.shape[1:]).to(tensor.dtype)
            result[list(self._kept)] = tensor[list(self._kept.values())]
            return result

        counts = {"shared_tokens": len(self._kept), "new_tokens": len(self._new.ids) - len(self._kept)}
        if passages is not None and pieces:
            learned, results = self._learn_rows(folder, passages, pieces, edit)
            counts |= results
        return save_model(folder, metadata, map_tensors(model, folder, edit), counts)

    def _learn_rows(
        self,
        folder: OutputDir,
        passages: list[str],
        pieces: dict[int, list[int]],
        edit: TensorEdit,
    ) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Return the rows of the tokens in `pieces`, under the stored tensors' names, and counts for the manifest."""
        layout, known = self._model.layout, pieces | {new: [old] for new, old in self._kept.items()}
        rows, model = encode_passages(passages, self._tokenizer, known), self._load_model(folder)

        large = {name: each.detach() for name, each in model.named_parameters() if layout.vocab_size in each.shape[:1]}
        stored = {name: layout.to_stored_name(name) for name in large}
        grown = {
            name: edit(stored[name], weight.cpu()).to(weight.device)
            for name, weight in large.items()
            if stored[name] in layout.vocab_tensors
        }
        learned, losses = RowLearner(model, known, list(pieces), grown).learn(rows)
        seen = len(pieces.keys() & {number for ids in rows for number in ids})
        counts = {"new_tokens_seen": seen, "tokens": sum(map(len, rows))} | losses
        return {stored[name]: each for name, each in learned.items()}, counts

    def _load_model(self, folder: OutputDir) -> Any:
        device, dtype = choose_device(), self._options.dtype
        if dtype == "auto":
            dtype = "bfloat16" if has_fast_bfloat16(device) else "float32"
        transformers_logging.disable_progress_bar()
        weights, kind = self._model.open_weights(folder.work / "teacher"), type(self._model.layout.model)
        return kind.from_pretrained(weights.folder, config=copy.deepcopy(self._model.config), dtype=dtype).to(device)

    def _read_donor_rows(self, donor: SourceModel, scratch: Path) -> dict[str, torch.Tensor]:
        """Return the donor's embedding and head under the model's names. A tied model takes the embedding."""
        weights, own = donor.open_weights(scratch), self._model.layout
        names = {own.head: donor.layout.head, own.embedding: donor.layout.embedding}
        return {name: weights.read(theirs).float() for name, theirs in names.items()}

    def _apply_pursuit(
        self, name: str, grown: torch.Tensor, rows: torch.Tensor, guide: torch.Tensor, anchors: list[int]
    ) -> None:
        wanted = torch.tensor([number for number in self._unseen if number < len(guide)], dtype=torch.long)
        if not len(wanted):
            return
        own = rows[[self._kept[number] for number in anchors]]
        found, usable = run_matching_pursuit(guide[wanted], guide[anchors], own, self._options.k)
        grown[wanted[usable]] = found[usable]
        if failed := len(self._unseen) - int(usable.sum()):
            log.warning(f"{name}: the donor gives no usable row for {failed:,} token(s), which get their pieces' mean.")


def _shift_positions(model: SourceModel, config: Any) -> tuple[str | None, int]:
    """RoBERTa counts positions from the pad id on. Make room in `config`, and return the table and its shift."""
    for name, module in model.layout.model.named_modules():
        if name.endswith("position_embeddings") and (pad := getattr(module, "padding_idx", None)) is not None:
            if config.pad_token_id is None:
                raise UserError(f"A {config.model_type} model needs a tokenizer with a pad token of its own.")
            config.max_position_embeddings += config.pad_token_id - pad
            return f"{name}.weight", config.pad_token_id - pad
    return None, 0
