"""What the quickstart shows at its end."""

import json
from pathlib import Path

import numpy as np

from llm_foundry.shared.stages.manifest import MANIFEST
from llm_foundry.shared.tokens.dataset import TokenDataset, open_dataset
from llm_foundry.shared.utils.files import read_json
from llm_foundry.shared.utils.formatting import strip_controls


def compute_unigram_loss(train: TokenDataset, validation: TokenDataset) -> float:
    """Return the loss of a model that knows only how common each token is, on the trainer's own targets."""
    size = train.manifest["tokenizer"]["vocab_size"]

    def frequencies(dataset: TokenDataset) -> np.ndarray:
        counts = np.zeros(size)
        for pieces in dataset.rows():
            for piece in pieces:
                np.add.at(counts, piece[1:], 1)
        return counts

    smoothed, seen = frequencies(train) + 1, frequencies(validation)
    return float(-(seen * np.log(smoothed / smoothed.sum())).sum() / max(seen.sum(), 1))


def sample(model_folder: Path, validation: TokenDataset) -> tuple[str, str]:
    """Return the first words of a held-out document, and how the model goes on."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    prompt = torch.tensor(validation.row(0)[0][:-1][:8].astype(np.int64))[None]
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 40, "min_new_tokens": 40, "max_new_tokens": 80}
    ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), **sampling)
    start, rest = ids[0].split([prompt.shape[1], ids.shape[1] - prompt.shape[1]])
    return tokenizer.decode(start), tokenizer.decode(rest, skip_special_tokens=True)


def print_summary(run: Path) -> None:
    print("\nDocuments kept")
    for label, stage in (("quality filters", "clean"), ("duplicate removal", "unique"), ("encoding", "tokens")):
        counts = read_json(run / stage / MANIFEST)["counts"]
        print(f"  {label:<18} {counts['written']:>9,} of {counts['read']:,}")
    halves = read_json(run / "split" / MANIFEST)["counts"]
    print(f"  {'for training':<18} {halves['train']:>9,}, and {halves['validation']:,} for validation")

    last = json.loads((run / "model/metrics.jsonl").read_text().splitlines()[-1])
    baseline = compute_unigram_loss(*(open_dataset(str(run / "packed" / half)) for half in ("train", "validation")))
    loss, tokens = last["eval_loss"], last["tokens"]
    print(f"\nValidation loss {loss:.2f} after {tokens:,} tokens (a unigram model: {baseline:.2f})")

    start, rest = sample(run / "model", open_dataset(str(run / "split/validation")))
    text = strip_controls(f"[{start}]{rest}")
    print(f"\nSample, with its prompt in brackets\n  {text}\n\nThe model is in {run / 'model'}")
    print(f"The report is {run / 'report/report.html'}")
