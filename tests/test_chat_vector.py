"""combine.py's chat vector against plain arithmetic on tensors."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from helpers import documents, main, manifest, refused, run, write
from model_helpers import COMBINE, TRANSPLANT, logits, saved_model, settings, tensors

TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n<think>{{ m.content }}<|end|>{% endfor %}"
CHAT = [{"role": "user", "content": "ab xyz"}]


def tokenizer_of(merges, special, plain=(), **options):
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special, *map("".join, merges)]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    backend.add_tokens(list(plain))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{"eos_token": "</s>"} | options)


def trio(folder, kind="llama", spare=0):
    """BASE has <|end|> untrained. INSTRUCT renames a reserved token, and appends <think> where ADAPTED has "xyz"."""
    old, special = [("a", "b"), ("q", "q")], ["</s>", "<|end|>", "<|reserved|>"]
    chatty = {"eos_token": "<|end|>", "pad_token": "</s>", "chat_template": TEMPLATE}
    tokenizers = {
        "adapted": tokenizer_of([("a", "b"), ("x", "y"), ("xy", "z"), ("ab", "ab")], special),  # "qq" is pruned
        "instruct": tokenizer_of(old, ["</s>", "<|end|>", "<|start|>"], ["<think>"], **chatty),
        "base": tokenizer_of(old, special),
    }
    return [
        saved_model(folder / name, each, kind, seed, vocab_size=len(each) + spare)
        for seed, (name, each) in enumerate(tokenizers.items())
    ]


def flags(adapted, instruct, base):
    return {"method": "chat_vector", "models": [adapted, instruct], "base_model": base, "output": base.parent / "out"}


@pytest.mark.parametrize(("kind", "weight"), [("llama", None), ("phi", 0.5), ("qwen3_moe", None)])
def test_rows_are_summed_by_token_and_markers_are_the_instructed_models(kind, weight, tmp_path):
    folders = trio(tmp_path, kind)
    run(COMBINE, **flags(*folders), **{"weights": weight} if weight else {})
    own, tuned, start, found = (tensors(each) for each in (*folders, tmp_path / "out"))
    *vocabularies, ids = (AutoTokenizer.from_pretrained(each).get_vocab() for each in (*folders, tmp_path / "out"))
    assert ids.items() ^ vocabularies[0].items() == {("<|reserved|>", 258), ("<|start|>", 258), ("<think>", 263)}
    pieces = {"xy": "xy", "xyz": "xyz", "abab": ["ab", "ab"]}

    def row(name, token):
        def of(model, token):
            return (own, tuned, start)[model][name][vocabularies[model][token]]

        if token in ("<|start|>", "<|end|>", "<think>"):
            return of(1, token)
        differences = [of(1, piece) - of(2, piece) for piece in pieces.get(token, [token])]
        return of(0, token) + (weight or 1) * sum(differences) / len(differences)

    expected = {
        name: torch.stack([row(name, token) for token in sorted(ids, key=ids.get)])
        if "embed_tokens" in name or "lm_head" in name
        else own[name] + (weight or 1) * (tuned[name] - start[name])
        for name in own
    }
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    assert manifest(tmp_path / "out")["counts"].items() >= {"new_tokens": 3, "markers": 3}.items()
    result = AutoTokenizer.from_pretrained(tmp_path / "out")
    tokens = result.convert_ids_to_tokens(result.apply_chat_template(CHAT, return_dict=False))
    assert tokens == ["<|start|>", *"user", "Ċ", "<think>", "ab", "Ġ", "xyz", "<|end|>"]
    assert (result.eos_token, result.pad_token) == ("<|end|>", "</s>")
    assert result.decode([258, 263], skip_special_tokens=True) == "<think>"
    assert settings(tmp_path / "out", "generation_config")["eos_token_id"] == ids["<|end|>"]


@pytest.mark.parametrize(("kind", "spare"), [("llama", 0), ("phi", 5)])
def test_the_base_itself_becomes_the_instructed_model(kind, spare, tmp_path):
    _, instruct, base = trio(tmp_path, kind, spare)
    run(COMBINE, **flags(base, instruct, base))
    ids = [
        AutoTokenizer.from_pretrained(each).apply_chat_template(CHAT, return_dict=False)
        for each in (instruct, tmp_path / "out")
    ]
    assert ids[0] == ids[1]
    torch.testing.assert_close(logits(tmp_path / "out", torch.tensor(ids)), logits(instruct, torch.tensor(ids)))


def test_a_stop_token_follows_its_marker_past_an_extension_and_the_adapted_rope_stays(tmp_path):
    old = [("a", "b"), ("q", "q")]
    base = saved_model(tmp_path / "base", tokenizer_of(old, ["</s>"]), dtype=torch.bfloat16)
    chatty = tokenizer_of(old, ["</s>"], chat_template=TEMPLATE)
    chatty.add_special_tokens({"eos_token": "<|end|>"})
    instruct = saved_model(tmp_path / "instruct", chatty, seed=1, dtype=torch.bfloat16, max_position_embeddings=99)
    text = write(tmp_path / "text.jsonl", documents(200))
    run("tokenizer/extend", tokenizer=base, input=text, add=20, output=tmp_path / "tok")
    run(TRANSPLANT, model=base, tokenizer=tmp_path / "tok", output=tmp_path / "grown")
    rope = {"rope_type": "default", "rope_theta": 5e5}
    adapted = saved_model(tmp_path / "adapted", tmp_path / "grown", dtype=torch.bfloat16, rope_parameters=rope)
    run(COMBINE, **flags(adapted, instruct, base))
    config, end = settings(tmp_path / "out"), settings(adapted)["vocab_size"]
    assert end > chatty.eos_token_id
    assert config["eos_token_id"] == settings(tmp_path / "out", "generation_config")["eos_token_id"] == end
    assert (config["rope_parameters"], config["max_position_embeddings"], config["dtype"]) == (rope, 99, "bfloat16")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("<|end|>") == [end]
    name = "model.embed_tokens.weight"
    assert torch.equal(tensors(tmp_path / "out")[name][end], tensors(instruct)[name][chatty.eos_token_id])


def test_a_smaller_vocabulary_gets_no_rows_without_a_token(tmp_path):
    _, instruct, base = trio(tmp_path)
    run(COMBINE, **flags(saved_model(tmp_path / "small", tokenizer_of([], ["</s>"])), instruct, base))
    assert settings(tmp_path / "out")["vocab_size"] == len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 260


def test_a_sentencepiece_tokenizer_keeps_its_spaces_and_its_bos(tmp_path):
    words = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"]
    own = LlamaTokenizer({word: number for number, word in enumerate(words)}, [("▁", "a")], add_bos_token=True)
    base = saved_model(tmp_path / "base", own)
    own.add_special_tokens({"eos_token": "<|end|>"})
    own.chat_template = TEMPLATE
    run(COMBINE, **flags(base, saved_model(tmp_path / "instruct", own, seed=1), base))
    result = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert result.encode("ab a<|end|>a") == own.encode("ab a<|end|>a") == [1, 6, 5, 6, 7, 4]
    assert result.decode([6, 5, 6]) == "ab a"


def test_models_in_the_wrong_places_and_flags_of_other_methods_are_refused(tmp_path):
    adapted, instruct, base = trio(tmp_path)
    usual = flags(adapted, instruct, base)
    assert "no chat template. Give the adapted model first" in refused(COMBINE, **flags(instruct, adapted, base))
    assert "would be 0" in refused(COMBINE, **flags(adapted, instruct, instruct))
    assert "besides markers" in refused(COMBINE, **flags(base, instruct, adapted))
    assert "--models ADAPTED INSTRUCT" in refused(COMBINE, **usual | {"models": [adapted]})
    assert "one weight" in refused(COMBINE, **usual, weights=[1, 1])
    assert "adapted model's tokenizer" in refused(COMBINE, **usual, tokenizer_source="union")
    narrow = saved_model(tmp_path / "narrow", adapted, hidden_size=16)
    assert "cannot be merged" in refused(COMBINE, **flags(narrow, instruct, base))


if __name__ == "__main__":
    main(__file__)
