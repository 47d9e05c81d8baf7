"""Both trainers, and the comparison of tokenizers."""

import json
import random
import shutil
import unicodedata

import pytest
import regex
import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from llm_foundry.tokenizer.vocabulary.options import SPECIAL_TOKENS, STANDARD_TOKENS

from helpers import (
    BPE,
    CORPUS,
    PIECES,
    corpus_texts,
    documents,
    main,
    manifest,
    needs_corpus,
    refused,
    results,
    run,
    write,
)

COMPARE = "tokenizer/compare"
KINDS = {"bytes": (BPE, {}), "bpe": (PIECES, {"model_type": "bpe"}), "unigram": (PIECES, {"model_type": "unigram"})}
AWKWARD = [
    "🙂 中文",
    "  def f():\n\treturn 'nº' , 1 .\r\n",
    " " * 1000,
    "a" * 1000,
    " a",
    "ﬁ ２ é e\u0301",
    "<0x41>",
    "\0",
]


def random_texts(count):
    rng = random.Random(0)
    anything = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000 and code != 0x2581]
    near = [*map(chr, (*range(0x300), *range(0x900, 0x980), *range(0x2000, 0x2070))), *[" "] * 200]
    pieces = [*STANDARD_TOKENS, " the", " of", "\n", " ", "<", ">", "|", "ba"]
    return ["".join(rng.choices(rng.choice([anything, near, pieces]), k=rng.randrange(1, 50))) for _ in range(count)]


@pytest.fixture(scope="module", params=KINDS)
def trained(request, full, tmp_path_factory):
    """A tokenizer's folder, the size asked for, and texts to try it on."""
    root, (script, flags) = tmp_path_factory.mktemp(request.param), KINDS[request.param]
    source, size, texts = write(root / "a.jsonl", documents(100)), 600, [row["text"] for row in documents(20, "new")]
    if CORPUS.is_dir():
        texts += corpus_texts() if full else [text[:2000] for text in corpus_texts()[::20]]
        source, size = (CORPUS / "text", 8000) if full else (source, size)
    run(script, input=source, output=root / "tok", vocab_size=size, **flags)
    return root / "tok", size, [*AWKWARD, *texts, *random_texts(5000 if full else 500)]


def test_decoding_gives_any_text_back_and_the_size_is_exact(trained):
    folder, size, texts = trained
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert len(tokenizer) == size == manifest(folder)["vocab_size"]
    for text, ids in zip(texts, tokenizer(texts)["input_ids"], strict=True):
        assert tokenizer.decode(ids) == text
    assert [tokenizer.encode(token) for token in SPECIAL_TOKENS] == [[number] for number in range(len(SPECIAL_TOKENS))]
    assert tokenizer.decode(tokenizer.encode("<think>a<|pad|>"), skip_special_tokens=True) == "<think>a"
    assert len(tokenizer.encode("<think></think><tool_call>")) == 3


@pytest.mark.parametrize("trained", ["bpe", "unigram"], indirect=True)
def test_native_converted_and_reloaded_tokenizers_give_the_same_ids(trained, tmp_path):
    folder, _, texts = trained
    native = sentencepiece.SentencePieceProcessor(model_file=str(folder / "sentencepiece.model"))
    (converted := AutoTokenizer.from_pretrained(folder)).save_pretrained(tmp_path)
    texts = [*texts, *(f"a{token} b" for token in SPECIAL_TOKENS)]  # SentencePiece reads a typed marker as text
    expected = native.encode(texts)
    for tokenizer in (converted, AutoTokenizer.from_pretrained(tmp_path)):
        found = tokenizer(texts, split_special_tokens=True)["input_ids"]
        assert [text for text, one, other in zip(texts, found, expected, strict=True) if one != other][:1] == []
        for role in ("bos", "eos", "pad", "unk"):
            assert getattr(tokenizer, f"{role}_token_id") == getattr(native, f"{role}_id")()
        for token in SPECIAL_TOKENS:
            around = [*native.encode("a "), native.piece_to_id(token), *native.encode("b")]
            assert tokenizer.encode(f"a {token}b") == around
        assert {f"<0x{byte:02X}>" for byte in range(256)} <= tokenizer.get_vocab().keys()


@pytest.mark.parametrize("kind", KINDS)
def test_a_word_that_only_a_long_document_has_is_learnt(kind, tmp_path):
    """SentencePiece skips lines above its length limit."""
    rows = [
        *documents(20),
        {"text": "".join(f" wychwych {word}" for word in documents(1, "x", 200)[0]["text"].split())},
    ]
    assert len(rows[-1]["text"]) > 20_000
    script, flags = KINDS[kind]
    for name in ("tok", "again"):
        run(script, input=write(tmp_path / "a.jsonl", rows), output=tmp_path / name, vocab_size=500, **flags)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "tok").encode(" wychwych")) == 1
    assert manifest(tmp_path / "tok")["counts"]["bytes_used"] == sum(len(row["text"].encode()) for row in rows)
    assert results(tmp_path / "tok") == results(tmp_path / "again")


def test_the_sample_has_the_wanted_size_and_weights(tmp_path):
    sources = [write(tmp_path / f"{count}.jsonl", documents(count, count)) for count in (200, 4000)]
    run(BPE, input=sources, output=tmp_path / "tok", vocab_size=400, sample_size="1M", weights=[3, 1])
    assert manifest(tmp_path / "tok")["bytes_used"] == pytest.approx([3 << 18, 1 << 18], rel=0.12)
    assert "each of the 2 inputs" in refused(BPE, input=sources, output=tmp_path / "other", weights=[1])


@pytest.fixture(scope="module")
def tokenizer(prepared):
    return AutoTokenizer.from_pretrained(prepared / "tok")


def test_after_ascii_training_every_byte_has_a_token(tokenizer):
    """BPE would drop the characters that its training text lacks."""
    assert set(ByteLevel.alphabet()) <= set(tokenizer.get_vocab())


def test_marks_stay_with_their_letters(tokenizer):
    assert len(tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("हिन्दी বাংলা น้ำ")) == 3


def test_the_default_pattern_is_that_of_qwen35_and_the_other_keeps_joiners(prepared, tokenizer, tmp_path):
    split, _ = json.loads((prepared / "tok/tokenizer.json").read_bytes())["pre_tokenizer"]["pretokenizers"]
    assert split["pattern"] == {"Regex": PRETOKENIZE_REGEX}
    run(BPE, input=prepared / "raw", output=tmp_path, vocab_size=320, split_pattern="keep-joiners")
    both = (each.backend_tokenizer.pre_tokenizer for each in (tokenizer, AutoTokenizer.from_pretrained(tmp_path)))
    assert [len(each.pre_tokenize_str("می\u200cروم ශ්\u200dරී")) for each in both] == [4, 2]


@needs_corpus
def test_no_piece_of_real_text_starts_with_a_letters_mark(tokenizer):
    for text in corpus_texts("ben_udhr", "hin_pud", "tha_pud"):
        for _, (start, _) in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)[1:]:
            kinds = [unicodedata.category(char)[0] for char in text[start - 1 : start + 1]]
            assert kinds not in (["L", "M"], ["M", "M"])


@needs_corpus
def test_held_out_hindi_takes_fewer_tokens_than_under_the_pattern_of_gpt2(tmp_path):
    texts = corpus_texts("hin_pud")
    seen, held_out = texts[: len(texts) * 4 // 5], " ".join(texts[len(texts) * 4 // 5 :])
    run(BPE, input=write(tmp_path / "a.jsonl", [{"text": t} for t in seen]), output=tmp_path / "tok", vocab_size=2000)
    peer = Tokenizer(models.BPE())
    peer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    peer.train_from_iterator(seen, trainers.BpeTrainer(vocab_size=2000, initial_alphabet=ByteLevel.alphabet()))
    ours, theirs = len(AutoTokenizer.from_pretrained(tmp_path / "tok").encode(held_out)), len(peer.encode(held_out))
    print(f"Tokens per word: {ours / len(held_out.split()):.2f} against {theirs / len(held_out.split()):.2f}")
    assert ours < theirs


@pytest.mark.parametrize("kind", KINDS)
def test_a_size_that_cannot_be_met_is_explained(kind, tmp_path):
    script, flags = KINDS[kind]
    flags = flags | {"input": write(tmp_path / "a.jsonl", documents(1)), "output": tmp_path / "tok"}
    assert "304 or more" in refused(script, **flags, vocab_size=100)
    if script == PIECES:
        assert "or more for these characters" in refused(script, **flags, vocab_size=305)
    assert "--allow-smaller" in refused(script, **flags, vocab_size=32_000, overwrite=True)
    run(script, **flags, vocab_size=32_000, allow_smaller=True, added_tokens=["<mine>"], overwrite=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tok")
    assert len(tokenizer) == manifest(tmp_path / "tok")["vocab_size"] < 3000
    assert len(tokenizer.encode("<mine>")) == 1


def test_the_comparison_agrees_with_counting_by_hand(prepared, tokenizer, tmp_path):
    texts = [row["text"] for row in documents(5)] + ["हिन्दी में"]
    source = write(tmp_path / "mixed.jsonl", [{"text": text} for text in texts])
    printed = run(COMPARE, input=source, tokenizers=prepared / "tok", output=tmp_path / "out")
    (found,) = manifest(tmp_path / "out")["results"]
    tokens = sum(map(len, tokenizer(texts)["input_ids"]))
    words = [word for text in texts for word in regex.findall(r" ?[\p{L}\p{M}]+", text)]
    whole = sum(len([t for t in tokenizer.encode(word) if tokenizer.decode(t) != " "]) == 1 for word in words)
    assert found["tokens_per_word"] == tokens / len(words)
    assert found["bytes_per_token"] == len("".join(texts).encode()) / tokens
    assert found["split_words"] == pytest.approx(1 - whole / len(words))
    assert f"{found['tokens_per_word']:.3f}" in printed
    assert (tmp_path / "out/comparison.png").read_bytes().startswith(b"\x89PNG")
    moved = shutil.copytree(prepared / "tok", tmp_path / "moved/tok")
    assert "already finished" in run(COMPARE, input=source, tokenizers=moved, output=tmp_path / "out")
    run(COMPARE, input=source, tokenizers=[moved, prepared / "tok"], output=tmp_path / "both")
    assert [row["tokenizer"] for row in manifest(tmp_path / "both")["results"]] == ["moved/tok", f"{prepared.name}/tok"]


def test_a_script_without_spaces_needs_its_language(prepared, tmp_path):
    source = write(tmp_path / "a.jsonl", [{"text": "我们喜欢学习中文"}])
    flags = {"input": source, "tokenizers": prepared / "tok", "output": tmp_path / "out"}
    assert "without spaces" in refused(COMPARE, **flags)
    run(COMPARE, **flags, language="zh", overwrite=True)
    assert manifest(tmp_path / "out")["results"][0]["tokens_per_word"] == 6  # four words of two characters, as bytes


def test_bad_input_is_reported_through_the_native_trainer(tmp_path):
    source = write(tmp_path / "a.jsonl.gz", documents(50))
    assert "no field 'body'" in refused(BPE, input=source, output=tmp_path / "tok", text_key="body")
    assert "is empty" in refused(BPE, input=write(tmp_path / "b.jsonl", b""), output=tmp_path / "tok")
    write(source, source.read_bytes()[:-50])
    assert "cut short" in refused(BPE, input=source, output=tmp_path / "tok", vocab_size=320)


if __name__ == "__main__":
    main(__file__)
