"""The inputs of a run: its model, tokenizer and data, opened and checked against each other."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from llm_foundry.distributed.checkpointing.export import ModelArtifacts
from llm_foundry.distributed.checkpointing.generation_config import GenerationSettings
from llm_foundry.distributed.dataloader.dummy import DummyDataset
from llm_foundry.distributed.dataloader.masking import MlmMasker
from llm_foundry.distributed.dataloader.mixture import DataMixture, open_row_datasets, open_validation_datasets
from llm_foundry.distributed.modeling.architecture import build_model_config, change_positions, check_row_length
from llm_foundry.distributed.modeling.checks import check_balanced, check_context_parallel
from llm_foundry.distributed.modeling.fp8 import MULTIPLE
from llm_foundry.distributed.modeling.freezing import freeze_weights
from llm_foundry.distributed.modeling.weights import fetch_new_tokens
from llm_foundry.distributed.modeling.width import check_scalable
from llm_foundry.distributed.run_config import PretrainingConfig
from llm_foundry.distributed.training.identity import InitialWeights
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model, is_masked_lm
from llm_foundry.shared.models.tokenizer import get_vocab_size, hash_vocabulary, load_tokenizer, pin_tokenizer
from llm_foundry.shared.tokens.dataset import TokenDataset, get_max_length
from llm_foundry.shared.utils.errors import UserError


@dataclass(frozen=True)
class TrainingInputs:
    """What a config names, whatever has been trained so far."""

    artifacts: ModelArtifacts
    has_pinned_tokenizer: bool
    base: InitialWeights | None
    mixture: DataMixture
    masking: MlmMasker | None
    validation: list[TokenDataset]


def open_inputs(config: PretrainingConfig) -> TrainingInputs:
    training, origin, tokenizer = config.training, config.model.get("name_or_path", ""), _open_tokenizer(config)
    mixture = DataMixture(config.sources, open_training_data(config))
    validation = open_validation_datasets(config.validation) if config.validation else []
    architecture = build_model_config(config.model, mixture.datasets[0].manifest["tokenizer"]["vocab_size"], tokenizer)
    architecture = reduce(change_positions, config.phase.rope if config.phase else (), architecture)
    is_pinned = tokenizer is not None and pin_tokenizer(tokenizer, architecture)

    if not training.allow_unbalanced_experts:
        check_balanced(architecture, config.model)
    check_scalable(architecture, training.base_width)
    masking = check_data(architecture, tokenizer, [*mixture.datasets, *validation], training)
    lengths = [mixture.seq_len, *(get_max_length([dataset]) for dataset in validation)]
    check_context_parallel(architecture, training, config.parallel.context, lengths)

    base, new_tokens = InitialWeights.from_config(config), fetch_new_tokens(config.model.get("name_or_path"))
    if training.is_partial:  # so that a dry run finds a pattern that matches nothing
        freeze_weights(build_empty_model(architecture), training, new_tokens, torch.device("cpu"))
    generation = GenerationSettings.from_pretrained(origin, tokenizer) if base else None
    artifacts = ModelArtifacts(architecture, tokenizer, generation, new_tokens)
    return TrainingInputs(artifacts, is_pinned, base, mixture, masking, validation)


def _open_tokenizer(config: PretrainingConfig) -> Any | None:
    name = config.tokenizer or config.model.get("name_or_path")
    return load_tokenizer(name) if name else None


def open_training_data(config: PretrainingConfig) -> list[TokenDataset]:
    if not config.dummy_seq_len:
        return open_row_datasets([source.path for source in config.sources])
    if (tokenizer := _open_tokenizer(config)) is None:
        vocabulary = {"hash": None, "vocab_size": config.model.get("vocab_size", 32_000)}
    else:
        vocabulary = {"hash": hash_vocabulary(tokenizer), "vocab_size": get_vocab_size(tokenizer)}
    return [DummyDataset(config.dummy_seq_len, vocabulary)]


def check_data(
    architecture: Any, tokenizer: Any | None, datasets: list[TokenDataset], training: TrainingConfig
) -> MlmMasker | None:
    """Refuse data that does not suit the model. Returns how to mask its rows, if it is an encoder."""
    expected = datasets[0].manifest["tokenizer"]["hash"] if tokenizer is None else hash_vocabulary(tokenizer)
    for dataset in datasets:
        if dataset.manifest["tokenizer"]["hash"] != expected:
            other = datasets[0].folder if tokenizer is None else tokenizer.name_or_path
            raise UserError(f"{dataset.folder} was encoded with another tokenizer than {other}.")
        if dataset.packed and is_masked_lm(architecture):
            raise UserError(
                f"{dataset.folder} is packed, but {architecture.model_type} is a masked language model, which takes "
                "the windows of encode.py --max-length. For another kind of model, set model.model_type."
            )
        if training.fp8 and (length := get_max_length([dataset])) % MULTIPLE:
            found = f"{dataset.folder} has {length:,}"
            raise UserError(f"training.fp8 needs rows of a multiple of {MULTIPLE} tokens, and {found}.")
    check_row_length(architecture, get_max_length(datasets))
    if not is_masked_lm(architecture):
        return None
    return MlmMasker.from_tokenizer(tokenizer, training.masking_prob, training.seed)
