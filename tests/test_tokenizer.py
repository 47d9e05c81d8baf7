"""Byte-level BPE."""

import random

import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer

from helpers import BPE, documents, main, manifest, refused, run, write


@pytest.fixture(scope="module")
def tokenizer(prepared):
    return AutoTokenizer.from_pretrained(prepared / "tok")


def test_after_ascii_training_every_byte_has_a_token_and_any_text_round_trips(tokenizer):
    """Pitfall 14."""
    assert set(ByteLevel.alphabet()) <= set(tokenizer.get_vocab())
    rng = random.Random(0)
    alphabet = [chr(code) for code in (*range(0x300), *range(0x900, 0x980), *range(0x2000, 0x2070), 0x1F642, 0x4E2D)]
    texts = ["🙂 中文", "  def f():\n\treturn 'nº' , 1 .\r\n", " " * 1000, "a" * 1000]
    for text in texts + ["".join(rng.choices(alphabet + [" "] * 200, k=50)) for _ in range(300)]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_size_is_exact_and_special_tokens_are_single_and_distinct(tokenizer):
    assert len(tokenizer) == 400
    roles = [getattr(tokenizer, f"{role}_token") for role in ("bos", "eos", "pad", "unk", "mask")]
    specials = [tokenizer.encode(token) for token in (*roles, "<|im_start|>", "<|im_end|>")]
    assert sorted(specials) == [[number] for number in range(7)]


def test_the_chat_template_is_chatml(tokenizer):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Olá"}]
    rendered = tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
    assert rendered == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    encoded = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
    trained = [token for token, mask in zip(encoded["input_ids"], encoded["assistant_masks"], strict=True) if mask]
    assert tokenizer.decode(trained) == "Olá<|im_end|>"


def test_marks_stay_with_their_letters(tokenizer):
    assert len(tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("हिन्दी বাংলা น้ำ")) == 3


def test_a_size_that_cannot_be_met_is_explained(tmp_path):
    flags = {"input": write(tmp_path / "a.jsonl", documents(1)), "output": tmp_path / "tok"}
    assert "263 or more" in refused(BPE, **flags, vocab_size=100)
    assert "--allow-smaller" in refused(BPE, **flags, vocab_size=32_000)
    run(BPE, **flags, vocab_size=32_000, allow_smaller=True)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "tok")) == manifest(tmp_path / "tok")["vocab_size"] < 1000


def test_bad_input_is_reported_through_the_native_trainer(tmp_path):
    source = write(tmp_path / "a.jsonl.gz", documents(50))
    assert "no field 'body'" in refused(BPE, input=source, output=tmp_path / "tok", text_key="body")
    assert "is empty" in refused(BPE, input=write(tmp_path / "b.jsonl", b""), output=tmp_path / "tok")
    write(source, source.read_bytes()[:-50])
    assert "cut short" in refused(BPE, input=source, output=tmp_path / "tok", vocab_size=300)


if __name__ == "__main__":
    main(__file__)
