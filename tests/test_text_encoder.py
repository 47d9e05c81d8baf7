"""fastokens against tokenizers: each kind of tokenizer that it is used for, and the fall back at run time."""

import functools
import json
import random
import subprocess
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from llm_foundry.shared.chats.control_tokens import hide_control_tags
from llm_foundry.shared.models import text_encoder
from llm_foundry.shared.models.text_encoder import FAST_PATTERNS, TextEncoder, load_fast_backend
from llm_foundry.shared.models.tokenizer import QWEN35_PATTERN, load_backend, load_tokenizer, serialize_backend

from helpers import CORPUS, ENCODE, command, corpus_texts, documents, main, manifest, results, run, write

KINDS = dict(zip(["qwen35", "qwen2", "llama3", "tekken", "o200k", "keep-joiners"], FAST_PATTERNS, strict=True))
TO_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
TAGS = ["<|pad|>", "<think>", "<mask>", "<|a b|>", "[R]", "[L]"]
PARTS = [
    *"    \n\n\t\r\v\f\0\x04\x1c\x1f\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u200c\u200d\u2028\u202f\u3000\ufeff",
    *".,!/-_<|>'’sStTdmaAeéÉßſKİıǅʰªº0123²½Ⅷ٣५中あカ한\u1112\u1161\u11abकि्กั่بی😀\U0001f3fd\U000e0041\U0010ffff",
    *"\u0301\u0323\u0345\u06e0\u07fd\u1df6\ufe0f\u212b\u0958\U00011de0",
    *["the", "The", "THE", "'re", "'LL", "'Ve", "\r\n", "12345", "a the", *TAGS],
]


def make_texts(count, seed):
    """Odd characters in short mixtures, in runs around the lengths at which code changes its way, and in long texts."""
    rng = random.Random(seed)
    texts = ["".join(rng.choices(rng.sample(PARTS, rng.choice([3, 8, 60])), k=rng.randrange(40))) for _ in range(count)]
    lengths = [15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257, 288, 289, 1000]
    for _ in range(count // 20):
        texts.append("".join(rng.choice(PARTS) * rng.choice([1, 1, rng.choice(lengths)]) for _ in range(6)))
    return [*texts, "".join(texts[:3000]).replace("ſ", "")]


@functools.cache
def train_unsplit():
    """Merges that are learnt without a split, so that a split in another place shows in the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = TO_BYTES
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(make_texts(1000, 0)[:1000], trainer)
    return tokenizer.to_str()


def make_tokenizer(kind, variant="plain"):
    tokenizer = Tokenizer.from_str(train_unsplit())
    tokenizer.model.ignore_merges = variant == "stock"
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind in KINDS:
        steps = [pre_tokenizers.Split(Regex(KINDS[kind]), "isolated"), TO_BYTES]
    else:
        steps = [pre_tokenizers.Digits(individual_digits=True), gpt2]
    tokenizer.pre_tokenizer = gpt2 if kind == "gpt2" else pre_tokenizers.Sequence(steps)
    tokenizer.add_special_tokens(["<|pad|>", "<|a b|>", AddedToken("<mask>", lstrip=True)])
    tokenizer.add_tokens(["<think>"])
    if variant == "stock":
        tokenizer.normalizer = normalizers.NFC()
        stripping = [AddedToken("[R]", rstrip=True), AddedToken("[L]", lstrip=True, normalized=False)]
        tokenizer.add_tokens(["  ", "   ", "a the", "é", "pad", *stripping])
    spec = json.loads(tokenizer.to_str())
    if variant == "extended":  # appended merges, also second ways to a token, and tokens that no merge leads to
        vocabulary, merges = spec["model"]["vocab"], spec["model"]["merges"]
        cuts = [[token[:at], token[at:]] for token in vocabulary for at in range(1, len(token))]
        known = set(map(tuple, merges))
        merges += [pair for pair in cuts if tuple(pair) not in known and all(half in vocabulary for half in pair)]
        del merges[50:1000:7]
    return hide_control_tags(json.dumps(spec), ["<think>"] if variant != "stock" else [])


def assert_same_ids(serialised, texts):
    encoder = TextEncoder(serialised)
    assert encoder.fast
    encoder._compare_sample = lambda *_: None
    for start in range(0, len(texts), 500):
        batch = texts[start : start + 500]
        expected = load_backend(serialised).encode_batch_fast(batch, add_special_tokens=False)
        for text, ids, plain in zip(batch, encoder.encode(batch), expected, strict=True):
            assert ids.tolist() == plain.ids or pytest.fail(ascii(text[:300]))


@pytest.mark.parametrize("variant", ["plain", "stock", "extended"])
@pytest.mark.parametrize("kind", [*KINDS, "gpt2", "digits"])
def test_odd_texts_get_the_ids_of_tokenizers(kind, variant, full):
    assert_same_ids(make_tokenizer(kind, variant), make_texts(10_000 if full else 600, 1))


@pytest.mark.full
@pytest.mark.parametrize("kind", [*KINDS, "gpt2", "digits"])
def test_every_character_is_of_the_same_class_and_runs_of_any_length_agree(kind):
    spec = json.loads(make_tokenizer(kind, "stock"))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [[first, second] for first in "aA1!'" for second in alphabet]  # each shows whether a split follows
    merges += [[first, "z"] for first in alphabet if first not in "aA1!'"]
    vocabulary = {token: number for number, token in enumerate([*alphabet, *map("".join, merges)])}
    spec["model"] |= {"vocab": vocabulary, "merges": merges}
    serialised = json.dumps(spec | {"added_tokens": []})
    # The planes that are left out have no characters but private ones.
    chars = [chr(code) for code in [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)]]
    chars = [char for char in chars if not unicodedata.name(char, "").startswith("CJK UNIFIED") or ord(char) % 64 == 0]
    probes = [f"a{char}z A{char}A!{char} 1{char}'{char}z" for char in chars if char != "ſ"]
    assert_same_ids(serialised, ["".join(probes[start : start + 50]) for start in range(0, len(probes), 50)])
    runs = [" ", "\n", " \n", "a", "A", "1", "!", "中", "\u0301", "the "]
    assert_same_ids(make_tokenizer(kind), [f"x{part * (70_000 // len(part))}x" for part in runs])


@pytest.mark.full
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", *KINDS, "digits"])
def test_real_text_and_stock_tokenizers_get_the_ids_of_tokenizers(name):
    serialised = serialize_backend(load_tokenizer(name)) if "/" in name else make_tokenizer(name, "stock")
    assert_same_ids(serialised, make_texts(5000, 2) + (corpus_texts() if CORPUS.is_dir() else []))


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "NFKC"}},
        {"pre_tokenizer": None},
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}},
        "another pattern",
    ],
)
def test_a_kind_that_is_not_fuzzed_is_left_to_tokenizers(change):
    spec = json.loads(make_tokenizer("qwen35"))
    if isinstance(change, str):
        spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = QWEN35_PATTERN + "|x"
    serialised = json.dumps(spec | (change if isinstance(change, dict) else {}))
    assert load_fast_backend(serialised) is None
    assert TextEncoder(serialised).encode(["a <|pad|>"])[0].tolist() == load_backend(serialised).encode("a <|pad|>").ids


def test_a_unit_whose_sample_differs_late_is_done_again_from_its_start(tmp_path, monkeypatch):
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_str(make_tokenizer("qwen35"))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|pad|>").save_pretrained(tmp_path / "tok")
    rows = documents(1000)
    flags = {"input": write(tmp_path / "a.jsonl", rows), "tokenizer": tmp_path / "tok", "workers": 1}
    monkeypatch.setenv(text_encoder.SWITCH, "0")
    run(ENCODE, output=tmp_path / "plain", **flags)

    def spoil(self, texts):  # the sample of the first batch is right, and its last text is not
        calls.append(encoded := try_fast(self, texts))
        return [ids[1:] for ids in encoded] if len(calls) > 1 else [*encoded[:-1], encoded[-1][1:]]

    try_fast, calls = TextEncoder._try_fast, []
    monkeypatch.setenv(text_encoder.SWITCH, "1")
    monkeypatch.setattr(TextEncoder, "_try_fast", spoil)
    printed = run(ENCODE, output=tmp_path / "redone", **flags)
    assert len(calls) == 2 and "done again with tokenizers" in printed
    assert results(tmp_path / "redone") == results(tmp_path / "plain")
    assert manifest(tmp_path / "redone")["counts"]["read"] == len(rows)


def test_as_a_command_it_does_without_torch_and_gives_the_same_store(prepared, tmp_path):
    flags = {"input": write(tmp_path / "a.jsonl", documents(3)), "tokenizer": prepared / "tok"}
    run(ENCODE, output=tmp_path / "with", **flags)
    python, *words = command(ENCODE, output=tmp_path / "without", **flags)
    imports = subprocess.run([python, "-X", "importtime", *words], capture_output=True, text=True, check=True).stderr
    assert " fastokens\n" in imports and " torch.nn\n" not in imports
    assert results(tmp_path / "without") == results(tmp_path / "with")


if __name__ == "__main__":
    main(__file__)
