"""The stage around either trainer: checking the size, and saving for transformers."""

import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.record_stage import plan_records
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.hub import HubRepo
from llm_foundry.shared.utils.logs import log
from llm_foundry.tokenizer.vocabulary.options import CHAT_MARKERS, ROLES, SPECIAL_TOKENS, TokenizerOptions
from llm_foundry.tokenizer.vocabulary.sampling import TextSampler

TokenizerTrainer = Callable[[Iterator[str], TokenizerOptions, OutputDir], Any]
"""Returns a `tokenizers.Tokenizer` of at most the wanted size."""


def train_tokenizer(
    trainer: TokenizerTrainer,
    settings: dict[str, Any],
    reading: InputOptions,
    out: OutputOptions,
    tasks: TaskOptions,
    options: TokenizerOptions,
    push_to: HubRepo | None,
) -> None:
    reserved = [*SPECIAL_TOKENS, *options.list_added_tokens()]
    if options.vocab_size < (smallest := 256 + len(reserved)):
        raise UserError(f"--vocab-size must be {smallest} or more, for the 256 bytes and the special and added tokens.")
    weights = options.weights
    if weights and (len(weights) != len(reading.input) or not all(0 < weight < math.inf for weight in weights)):
        raise UserError(f"--weights takes one number above 0 for each of the {len(reading.input)} inputs.")
    inputs = discover_inputs(reading, out)
    template = options.load_template()
    settings = settings | settings_of(options) | {"chat_template": digest(template)}
    plan = plan_records(out.script, settings, reading, out, inputs=inputs)
    os.environ.setdefault("RAYON_NUM_THREADS", str(tasks.count_workers()))

    def work(folder: OutputDir) -> dict[str, Any]:
        sample = TextSampler(plan, inputs, options.sample_size, options.seed)
        entries = plan.entries(sample.measure(folder, out.keep_rejected))
        texts = sample.texts(range(len(inputs)), weights)
        tokenizer = trainer(_split_on_tokens(texts, reserved), options, folder)
        if (size := tokenizer.get_vocab_size()) < options.vocab_size:
            shortfall = f"The text has enough different words for only {size:,} tokens, not {options.vocab_size:,}."
            if not options.allow_smaller:
                raise UserError(f"{shortfall} Give more text, a lower --vocab-size, or --allow-smaller.")
            log.warning(shortfall)
        _save(tokenizer, template, folder)
        used = [sample.used[number] for number in range(len(inputs))]
        entries["counts"]["bytes_used"] = sum(used)
        return {"kind": "tokenizer", "vocab_size": size, "bytes_used": used} | entries

    run_stage(plan.job, out, work)
    if push_to and (manifest := find_manifest(out.output)):
        # Only the tokenizer's own files: the manifest and the logs name the user's paths.
        names = [name for name in manifest["files"] if not name.startswith("rejected/")]
        push_to.upload_privately({name: out.output / name for name in names})
        log.info(f"Uploaded {out.output} to {push_to}")


def _split_on_tokens(texts: Iterator[str], tokens: list[str]) -> Iterator[str]:
    """Yield what lies between these tokens, as encoding will meet it. Their parts would waste the vocabulary."""
    pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
    return (part for text in texts for part in pattern.split(text) if part)


def _save(tokenizer: Any, template: str, folder: OutputDir) -> None:
    from transformers import PreTrainedTokenizerFast

    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        extra_special_tokens=CHAT_MARKERS,
        chat_template=template,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **ROLES,
    )
    with folder.staging() as staged:
        wrapped.save_pretrained(staged)
