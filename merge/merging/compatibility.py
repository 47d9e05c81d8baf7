"""Whether models can be merged, and what the result has besides weights. Nothing here reads a weight.

Unless --tokenizer-source names it, the model that gives the config and the tokenizer is one with a chat template, then
one that is not the base, then the one with the larger weight. The others' stop tokens are added. `base` there means
--base-model, or else a model in a folder of that name, or else the first. When rows are matched by token, a token that
only one model has keeps that model's row, and rows without a token are dropped.
"""

import copy
from typing import Any

import mergekit.merge
from mergekit.config import MergeConfiguration

from llm_foundry.merge.merging.request import Table, list_model_groups
from llm_foundry.shared.chats.templates import get_template
from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.models.saving import ModelMetadata
from llm_foundry.shared.models.tensor_layout import resize_config
from llm_foundry.shared.models.token_bytes import ByteVocabulary
from llm_foundry.shared.models.tokenizer import get_vocab_size
from llm_foundry.shared.utils.config import diff_settings
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.requirements import require_attributes
from llm_foundry.shared.utils.units import round_up

_HARMLESS = {"_name_or_path", "architectures", "transformers_version", "dtype", "use_cache", "vocab_size"}
_HARMLESS |= {"bos_token_id", "eos_token_id", "pad_token_id"}


def choose_lead(document: Table, models: dict[str, SourceModel]) -> SourceModel:
    """Return the model whose config, tokenizer and chat template the result gets. mergekit's choice is random."""
    entries, base = list_model_groups(document)[0], document.get("base_model")
    source = document.get("tokenizer", {}).get("source", "union")
    if source != "union":
        return models[source if source != "base" else base or entries[0]["model"]]
    weights = {entry["model"]: entry["parameters"].get("weight") for entry in entries}
    if document["merge_method"] == "slerp" and isinstance(t := document["parameters"].get("t"), int | float):
        weights, base = {key: 1 - t if key == base else t for key in models}, None  # its base is a model like the other

    def rank(key: str) -> tuple[bool, bool, bool, float]:
        tokenizer, weight = models[key].tokenizer, weights.get(key)
        can_chat = tokenizer is not None and bool(get_template(tokenizer))
        return tokenizer is not None, can_chat, key != base, weight if isinstance(weight, int | float) else 0

    return models[max(models, key=rank)]


def check_shapes(lead: SourceModel, other: SourceModel, aligned: bool) -> None:
    refusal = f"{lead.name} and {other.name} cannot be merged"
    ours, theirs = lead.layout, other.layout
    if type(ours.model) is not type(theirs.model):
        raise UserError(f"{refusal}: one is a {type(ours.model).__name__}, the other a {type(theirs.model).__name__}.")
    if odd := sorted(ours.shapes.keys() ^ theirs.shapes.keys()):
        tied = " The other ties its head to its embedding." * (ours.ties != theirs.ties)
        raise UserError(f"{refusal}: only {(lead if odd[0] in ours.shapes else other).name} has {odd[0]}.{tied}")
    for name, shape in ours.shapes.items():
        if shape != (different := theirs.shapes[name]):
            only_rows = name in ours.vocab_tensors and shape[1:] == different[1:]
            if not (only_rows and aligned):
                hint = " --tokenizer-source aligns the rows by token." * only_rows
                raise UserError(f"{refusal}: {name} is {shape} in one and {different} in the other.{hint}")


def get_model_settings(config: Any) -> dict[str, Any]:
    """Return the keys of a config that may change what the model computes."""
    return {key: value for key, value in config.to_dict().items() if key not in _HARMLESS}


def compare_configs(lead: SourceModel, other: SourceModel) -> None:
    if changes := diff_settings(get_model_settings(lead.config), get_model_settings(other.config)):
        log.warning(f"The result has the config of {lead.name}, and {other.name} differs: {'; '.join(changes[:5])}")


def needs_alignment(document: Table, lead: SourceModel, others: list[SourceModel]) -> bool:
    """Tell whether rows must be matched by token. That drops spare rows, so it is done only where needed."""
    if (wanted := document.get("tokenizer")) is not None:
        ids, rows = lead.require_tokenizer().get_vocab(), lead.layout.vocab_size
        differ = any(each.require_tokenizer().get_vocab() != ids or each.layout.vocab_size != rows for each in others)
        return bool(differ or wanted["tokens"] or wanted.get("pad_to_multiple_of"))
    for other in others:
        if lead.tokenizer is None or other.tokenizer is None:
            log.warning(f"{other.name} has no tokenizer. Its ids are taken to mean what those of {lead.name} do.")
        elif odd := lead.tokenizer.get_vocab().items() ^ other.tokenizer.get_vocab().items():
            token, number = min(odd, key=lambda item: item[::-1])
            raise UserError(
                f"{lead.name} and {other.name} have different vocabularies: only one has {token!r} at id {number}. "
                "--tokenizer-source aligns their rows by token, and merge/transplant.py changes a model's tokenizer."
            )
    return False


def merge_metadata(document: Table, lead: SourceModel, others: list[SourceModel], aligned: bool) -> ModelMetadata:
    tokenizer, config, generation = copy.deepcopy(lead.tokenizer), lead.config, lead.generation
    if tokenizer is None:
        return ModelMetadata.from_model(lead)
    if aligned:
        _extend_vocabulary(tokenizer, document["tokenizer"], lead, others)
        multiple = document["tokenizer"].get("pad_to_multiple_of") or 1
        config = resize_config(config, round_up(get_vocab_size(tokenizer), multiple))
    with_tokenizer = [each for each in (lead, *others) if each.tokenizer is not None]
    if (template := str(document.get("chat_template", "auto"))) != "auto":
        require_attributes(mergekit.merge, "_set_chat_template")
        try:
            mergekit.merge._set_chat_template(tokenizer, MergeConfiguration.model_construct(chat_template=template))
        except RuntimeError:
            raise UserError(f"chat_template '{template}' is no template, nor the name of one of mergekit's.") from None
    elif {get_template(each.tokenizer) for each in with_tokenizer} - {"", get_template(tokenizer)}:
        log.warning(f"The models' chat templates differ. The result follows {lead.name}; see --tokenizer-source.")
    # The result may end an answer as any of its parents does.
    ids = tokenizer.get_vocab()
    names = (name for each in with_tokenizer for name in each.require_tokenizer().convert_ids_to_tokens(each.stop_ids))
    stops = list(dict.fromkeys(ids[name] for name in names if name in ids))
    if generation and set(stops) - set(lead.stop_ids):
        generation = generation | {"eos_token_id": stops, "_from_model_config": False}
    return ModelMetadata(config, tokenizer, generation, lead)


def _extend_vocabulary(tokenizer: Any, wanted: Table, lead: SourceModel, others: list[SourceModel]) -> None:
    """Add the other models' tokens, where asked to. mergekit's own union gives them their ids in a random order."""
    kind = ByteVocabulary(tokenizer).kind
    for model in (lead, *others):
        own = model.require_tokenizer()
        if (their_kind := ByteVocabulary(own).kind) != kind:
            raise UserError(
                f"{lead.name} has a {kind} tokenizer and {model.name} a {their_kind} one, which spell the same "
                "text differently. Give one the other's tokenizer first, with merge/transplant.py."
            )
        if get_vocab_size(own) > model.layout.vocab_size:
            raise UserError(f"{model.name} has tokens without a row. Run tools/resize_embeddings.py on it first.")
        if wanted["source"] == "union":
            ids = tokenizer.get_vocab()
            added = sorted(own.added_tokens_decoder.items())
            tokenizer.add_tokens([each for _, each in added if each.content not in ids])
            if learnt := own.get_vocab().keys() - tokenizer.get_vocab().keys():
                raise UserError(
                    f"A union joins added tokens only, and {model.name} has {len(learnt):,} other token(s) of its own. "
                    "Name one of the models as the tokenizer's source."
                )
    for token, given in wanted["tokens"].items():
        if token not in tokenizer.get_vocab():
            if "source" not in given:
                raise UserError(f"tokenizer: the new token {token!r} needs a source.")
            tokenizer.add_tokens([token])
