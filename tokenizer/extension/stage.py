"""The stage behind extend.py: sample the texts, learn tokens, measure what they save, and save for transformers."""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.discovery import ResolvedInput, discover_inputs
from llm_foundry.shared.models.names import parse_hub_name
from llm_foundry.shared.models.tokenizer import load_tokenizer
from llm_foundry.shared.record_stage import plan_records
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log
from llm_foundry.tokenizer.extension.learning import TokenLearner
from llm_foundry.tokenizer.extension.options import ExtensionOptions
from llm_foundry.tokenizer.extension.savings import SavingsMeter, format_savings
from llm_foundry.tokenizer.extension.split_pattern import choose_split_pattern
from llm_foundry.tokenizer.extension.vocabulary import BpeVocabulary
from llm_foundry.tokenizer.vocabulary.sampling import TextSampler

SAVINGS = "savings.md"
CURVE_SIZES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)
"""As multiples of --add."""
HELD_OUT_BYTES = 1 << 20
# Tokenizers split before a space that follows a word, so each of these parts needs encoding only once.
_WORD_ENDS = re.compile(r"(?<=\S)(?= )")


@dataclass
class _Sample:
    words: Counter[str] = field(default_factory=Counter)
    held_out: list[str] = field(default_factory=list)


def download(reading: InputOptions, options: ExtensionOptions) -> None:
    _discover(reading, options, None)
    if parse_hub_name(options.tokenizer):
        load_tokenizer(options.tokenizer)


def extend_tokenizer(reading: InputOptions, out: OutputOptions, tasks: TaskOptions, options: ExtensionOptions) -> None:
    os.environ.setdefault("RAYON_NUM_THREADS", str(tasks.count_workers()))
    tokenizer = load_tokenizer(options.tokenizer)
    vocabulary = BpeVocabulary(tokenizer, options.tokenizer)
    inputs, first_replay = _discover(reading, options, out), len(reading.input)
    settings = settings_of(options) | {
        "tokenizer": digest([vocabulary.spec, tokenizer.chat_template, tokenizer.special_tokens_map]),
        "replay": sum(len(found.identities) for found in inputs[first_replay:]),  # the last of the job's inputs
    }
    plan = plan_records(out.script, settings, reading, out, also_reads=[options.tokenizer], inputs=inputs)

    def work(folder: OutputDir) -> dict[str, Any]:
        sampler = TextSampler(plan, inputs, options.sample_size, options.seed)
        entries = plan.entries(sampler.measure(folder, out.keep_rejected))
        new = _draw_sample(sampler, range(first_replay))
        old = _draw_sample(sampler, range(first_replay, len(inputs))) if options.replay else _Sample()
        backend, results = _extend(vocabulary, new, old, _render_chats(tokenizer), options)
        with folder.staging() as staged:
            _save(tokenizer, backend, staged)
            parts = [format_savings(results["savings"]), results["split_pattern"].get("note")]
            (staged / SAVINGS).write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8")
        entries["counts"] |= {"bytes_used": sampler.used.total()} | results.pop("counts")
        return {"kind": "tokenizer", "vocab_size": max(backend.get_vocab().values()) + 1} | results | entries

    run_stage(plan.job, out, work)


def _discover(reading: InputOptions, options: ExtensionOptions, out: OutputOptions | None) -> list[ResolvedInput]:
    return discover_inputs(replace(reading, input=[*reading.input, *(options.replay or [])]), out)


def _draw_sample(sampler: TextSampler, numbers: range) -> _Sample:
    """Count the words of these inputs. Every tenth passage is held out, or fewer of a large sample."""
    sample, period = _Sample(), max(10, sampler.count_bytes(numbers) // HELD_OUT_BYTES)
    for number, passage in enumerate(sampler.texts(numbers)):
        if number % period == 1:
            sample.held_out.append(passage)
        else:
            sample.words.update(_WORD_ENDS.split(passage))
    return sample


def _render_chats(tokenizer: Any) -> list[str]:
    """Return the chat template's own words, such as the roles and a default system prompt."""
    turns = [{"role": role, "content": "1"} for role in ("system", "user", "assistant", "user")]
    chats = []
    for messages in (turns, turns[1:]) if tokenizer.chat_template else ():
        with suppress(TemplateError, TypeError, ValueError):  # some refuse a system message, or need other fields
            undated = {"strftime_now": lambda _: ""}
            chats.append(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **undated))
    return chats


def _extend(
    vocabulary: BpeVocabulary, new: _Sample, old: _Sample, chats: list[str], options: ExtensionOptions
) -> tuple[Any, dict[str, Any]]:
    """Return the extended `tokenizers.Tokenizer`, and its entries of the manifest."""
    if not new.held_out:
        raise UserError("--input is one short passage, which is too little to learn tokens from.")
    meter = SavingsMeter(vocabulary.build(), new.held_out, old.held_out)
    words = [new.words, old.words, Counter(chats)]

    def describe_savings(repaired: BpeVocabulary) -> str:
        tokens = TokenLearner(repaired, words, options.min_frequency).learn(options.add)
        return f"{len(tokens):,} tokens would save {meter.measure(repaired.build(tokens))['tokens_saved_percent']:.2f}%"

    vocabulary, split = choose_split_pattern(vocabulary, new.held_out, options.repair_split, describe_savings)
    learner = TokenLearner(vocabulary, words, options.min_frequency)
    tokens = learner.learn(int(options.add * CURVE_SIZES[-1]))
    if (added := min(options.add, len(tokens))) < options.add:
        often = f"{options.min_frequency} times or more"
        if not added:
            raise UserError(f"No new token occurs {often} in the text. Give more text, or a lower --min-frequency.")
        log.warning(
            f"The text has only {added:,} new tokens that occur {often}, not {options.add:,}. "
            "A model could not learn rarer ones: give more text."
        )

    # The curve prunes without looking at the held-out text, so that it shows what pruning costs on unseen text.
    removed = vocabulary.find_unused_leaves(learner.used_ids, options.prune)
    savings = {
        size: {"added_tokens": size, "last_token_frequency": tokens[size - 1].frequency}
        | meter.measure(vocabulary.build(tokens[:size], removed))
        for size in sorted({min(int(options.add * factor), len(tokens)) for factor in CURVE_SIZES} - {0})
    }
    log.info(f"On held-out text:\n{format_savings(list(savings.values()))}")
    if "note" in split:
        log.warning(split["note"])
    if options.prune:
        encodings = vocabulary.build().encode_batch_fast(new.held_out + old.held_out, add_special_tokens=False)
        used = learner.used_ids.union(*(each.ids for each in encodings))
        if len(removed := vocabulary.find_unused_leaves(used, min(options.prune, added))) < options.prune:
            log.warning(f"Only {len(removed):,} tokens were pruned, not {options.prune:,}.")
    counts = savings[added] | {"pruned_tokens": len(removed)}
    results = {"counts": counts, "savings": list(savings.values()), "split_pattern": split}
    return vocabulary.build(tokens[:added], removed), results


def _save(original: Any, backend: Any, folder: Path) -> None:
    """Save in the generic class, which takes tokenizer.json as it is. A family's class would put its own rules back."""
    from transformers import PreTrainedTokenizerFast

    kept = ["chat_template", "model_max_length", "padding_side", "truncation_side", "model_input_names"]
    kept += ["clean_up_tokenization_spaces", "split_special_tokens", "extra_special_tokens"]
    settings = {name: getattr(original, name) for name in kept} | original.special_tokens_map
    PreTrainedTokenizerFast(tokenizer_object=backend, **settings).save_pretrained(folder)
