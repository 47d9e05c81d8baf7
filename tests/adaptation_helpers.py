"""A tiny instructed model, and a made-up second language to adapt it to."""

import random

import torch
from transformers import AutoTokenizer

from alignment_helpers import chats, turns
from helpers import documents, write
from model_helpers import loaded, saved_model

FOREIGN = ["".join(random.Random(number).choices("αβγδεικλμνοπρστ", k=3 + number % 4)) for number in range(30)]


def foreign(seed, words=40):
    return " ".join(random.Random(seed).choices(FOREIGN, k=words)) + "."


def train_by_hand(folder, rows, steps):
    model, rng = loaded(folder), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1, 2 - 2 * step / steps)
        batch = [torch.tensor(row) for row in rng.sample(rows, 16)]
        labels = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def build_originals(prepared, root, **shape):
    """`base` writes the old language, and `instruct` answers in it too."""
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    eos, end = tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")
    texts = [[eos, *tokenizer.encode(row["text"]), eos] for row in documents(300, sentences=1)]
    talks = [tokenizer.apply_chat_template(row["messages"], return_dict=False) for row in chats(300)]
    train_by_hand(saved_model(root / "base", tokenizer, max_position_embeddings=512, **shape), texts, 60)
    for part in (model := loaded(root / "base"), tokenizer):
        model.generation_config.eos_token_id = [eos, end]
        part.save_pretrained(root / "instruct")
    train_by_hand(root / "instruct", texts + talks, 120)
    write(root / "text.jsonl", [{"text": foreign(seed)} for seed in range(400)])
    write(root / "chats.jsonl", [{"messages": turns(foreign(n, 3), foreign(-n, 4))} for n in range(1000, 1060)])
