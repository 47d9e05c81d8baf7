"""The stage that trains a byte-level BPE tokenizer."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from llm_foundry.shared.errors import UserError
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.folder import Folder
from llm_foundry.shared.logs import log
from llm_foundry.shared.record_stage import Plan, plan_records
from llm_foundry.shared.stage import run_stage

ROLES = {
    "eos_token": "<|endoftext|>",
    "bos_token": "<|startoftext|>",
    "pad_token": "<|pad|>",
    "unk_token": "<|unk|>",
    "mask_token": "<|mask|>",
}
CHAT_MARKERS = ["<|im_start|>", "<|im_end|>"]
SMALLEST = 256 + len(ROLES) + len(CHAT_MARKERS)
CHAT_TEMPLATE = Path(__file__).resolve().parents[1] / "templates" / "chatml.jinja"

# Merges never cross these pieces. Lengths are capped, because merging is quadratic in a piece's length.
_LETTER = r"\p{L}\p{M}\x{200C}\x{200D}"  # marks and joiners stay with their letters, as in Hindi and Persian
PIECES = "|".join(
    [
        rf" ?[{_LETTER}]{{1,256}}",
        r"\p{N}",
        rf" ?[^\s\p{{N}}{_LETTER}]{{1,256}}",
        r"\s{1,256}(?!\S)",  # leaves the last space to the word that follows
        r"\s",
    ]
)


def train_bpe(
    reading: InputOptions, out: OutputOptions, tasks: TaskOptions, vocab_size: int, allow_smaller: bool = False
) -> None:
    if vocab_size < SMALLEST:
        raise UserError(f"--vocab-size must be {SMALLEST} or more, for the 256 bytes and the special tokens.")
    plan = plan_records(
        "tokenizer/train_bpe.py", {"vocab_size": vocab_size, "allow_smaller": allow_smaller}, reading, out
    )
    os.environ.setdefault("RAYON_NUM_THREADS", str(tasks.processes()))

    def work(folder: Folder) -> dict[str, Any]:
        counts: list[dict[str, Any]] = []
        tokenizer = _train(_texts(plan, folder, out.keep_rejected, counts), vocab_size)
        entries = plan.entries(counts)
        if (size := tokenizer.get_vocab_size()) < vocab_size:
            shortfall = f"The text has enough different words for only {size:,} tokens, not {vocab_size:,}."
            if not allow_smaller:
                raise UserError(f"{shortfall} Give more text, a lower --vocab-size, or --allow-smaller.")
            log.warning(shortfall)
        _save(tokenizer, folder)
        return {"kind": "tokenizer", "vocab_size": size} | entries

    if not reading.download_only:
        run_stage(plan.job, out, work)


def _texts(plan: Plan, folder: Folder, keep_rejected: str, counts: list[dict[str, Any]]) -> Iterator[str]:
    """Yield every document, and add each unit's counts to `counts`."""
    for record, output in plan.records(folder, keep_rejected, counts, "counting words"):
        output.totals["bytes"] += len(record.text.encode())
        yield record.text


def _train(texts: Iterator[str], vocab_size: int) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[*ROLES.values(), *CHAT_MARKERS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),  # or bytes that the text lacks are dropped
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _save(tokenizer: Any, folder: Folder) -> None:
    from transformers import PreTrainedTokenizerFast

    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        extra_special_tokens=CHAT_MARKERS,
        chat_template=CHAT_TEMPLATE.read_text(encoding="utf-8"),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **ROLES,
    )
    with folder.staging() as staged:
        wrapped.save_pretrained(staged)
