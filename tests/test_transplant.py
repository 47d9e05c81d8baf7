"""transplant.py, between byte-level BPE and SentencePiece in both directions."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, BertTokenizer, PreTrainedTokenizerFast

from llm_foundry.shared.models.token_bytes import ByteVocabulary

from helpers import BPE, PIECES, documents, main, manifest, refused, run, snapshot, write
from model_helpers import COMBINE, IDS, TRANSPLANT, change, loaded, logits, permuted, saved_model, settings, tensors
from training_helpers import KNOWN

pytestmark = pytest.mark.xdist_group("transplant")
ACCENTED = "não é ação, Ã© não é coração; é ção (é). हिन्दी हिन्दी भाषा"
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|eot|>{% endfor %}"
TURNS += "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
IN_CI = ("llama", "phi", "qwen3_5_moe_text")
FAMILIES = [*IN_CI, *(pytest.param(kind, marks=pytest.mark.full) for kind in KNOWN if kind not in IN_CI)]


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    root = tmp_path_factory.mktemp("vocabularies")
    text = write(root / "text.jsonl", [*documents(10), *[{"text": ACCENTED}] * 200])
    run(BPE, input=text, output=root / "bytes", vocab_size=420)
    run(PIECES, input=text, output=root / "pieces", vocab_size=440)
    return root


def tokenizer_of(folder):
    return AutoTokenizer.from_pretrained(folder)


def foreign(prepared):
    """Like Llama 3's: other names for its markers, a BOS before each text, and an end of turn as its EOS."""
    text = tokenizer_of(prepared / "tok").backend_tokenizer.to_str()
    names = {"endoftext": "end", "startoftext": "begin", "im_start": "turn", "im_end": "eot", "pad": "spare"}
    for ours, theirs in names.items():
        text = text.replace(f"<|{ours}|>", f"<|{theirs}|>")
    backend = Tokenizer.from_str(text)
    backend.post_processor = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[("<|begin|>", 1)])
    roles = {"bos_token": "<|begin|>", "eos_token": "<|eot|>", "pad_token": "<|eot|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TURNS, **roles)


@pytest.mark.parametrize("name", ["bytes", "pieces"])
def test_tokens_spell_their_text_and_any_bytes_split_into_tokens(vocabularies, name):
    spelling, rng = ByteVocabulary(tokenizer := tokenizer_of(vocabularies / name)), random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices([*ACCENTED.split(), " ", "   ", "\n", "😀", "<think>", "Ġ", "<0x41>"], k=8))
        assert b"".join(spelling.bytes[number] for number in tokenizer.encode(text)) == text.encode()
        cut = text.encode()[rng.randrange(4) : -rng.randrange(1, 4)]
        assert b"".join(spelling.bytes[number] for number in spelling.split(cut)) == cut


def test_wordpiece_marks_the_inside_of_words_and_other_kinds_are_refused(prepared, tmp_path):
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "ba": 1, "##ba": 2}, unk_token="[UNK]"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    spelling = ByteVocabulary(PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]"))
    assert (spelling.bytes, spelling.split(b" baba ?")) == ({1: b" ba", 2: b"ba"}, [1, 2])
    words = Tokenizer(models.WordLevel({"[UNK]": 0, "ba": 1}, unk_token="[UNK]"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "words")
    model = saved_model(tmp_path / "model", prepared / "tok")
    assert "is not byte-level" in refused(
        TRANSPLANT, model=model, tokenizer=tmp_path / "words", output=tmp_path / "out"
    )


@pytest.mark.parametrize("kind", FAMILIES)
def test_permuted_ids_keep_their_vectors_and_logits(prepared, tmp_path, kind):
    other, order = permuted(tokenizer_of(prepared / "tok"))
    other.save_pretrained(tmp_path / "tok")
    model, out = saved_model(tmp_path / "model", prepared / "tok", kind), tmp_path / "out"
    run(TRANSPLANT, model=model, tokenizer=tmp_path / "tok", output=out)
    assert manifest(out)["counts"]["new_tokens"] == 0
    torch.testing.assert_close(logits(out, torch.tensor(order)[IDS])[..., order], logits(model))
    assert tensors(out).keys() == tensors(model).keys()
    for name in ("config", "generation_config"):
        assert [settings(out, name)[f"{role}_token_id"] for role in ("eos", "bos", "pad")] == order[:3]


def test_roberta_keeps_its_positions_under_another_pad_id(prepared, tmp_path):
    other, order = permuted(tokenizer_of(prepared / "tok"))
    other.save_pretrained(tmp_path / "tok")
    model = saved_model(tmp_path / "model", prepared / "tok", "roberta")
    run(TRANSPLANT, model=model, tokenizer=tmp_path / "tok", output=tmp_path / "out")
    torch.testing.assert_close(logits(tmp_path / "out", torch.tensor(order)[IDS])[..., order], logits(model))
    run(TRANSPLANT, model=tmp_path / "out", tokenizer=prepared / "tok", output=tmp_path / "back")
    torch.testing.assert_close(logits(tmp_path / "back"), logits(model))


def wordpiece(*first):
    letters = [prefix + letter for prefix in ("", "##") for letter in "acno,!"]
    return BertTokenizer(vocab={token: number for number, token in enumerate([*first, *letters])})


def test_bert_keeps_its_punctuation_the_inside_of_words_and_its_frame(prepared, tmp_path):
    old = wordpiece("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##ao")
    wordpiece("[UNK]", "[MASK]", "[SEP]", "[CLS]", "[PAD]", "nao", "##cao").save_pretrained(tmp_path / "words")
    model = saved_model(tmp_path / "model", old, "bert")
    same = {",": [","], "!": ["!"]}  # the vocabulary has ##, too, but encoding never gives it
    ours = {"<|startoftext|>": ["[CLS]"], "<|endoftext|>": ["[SEP]"], "<|mask|>": ["[MASK]"], "a": ["##a"]}
    for name, expected in {
        tmp_path / "words": same | {"[CLS]": ["[CLS]"], "nao": ["n", "##ao"], "##cao": ["##c", "##ao"]},
        prepared / "tok": same | ours,
    }.items():
        out = tmp_path / "out" / name.name
        assert "WARNING" not in run(TRANSPLANT, model=model, tokenizer=name, output=out)
        new, before, after = tokenizer_of(out), loaded(model).cls.predictions, loaded(out).cls.predictions
        for token, pieces in expected.items():
            number, numbers = new.get_vocab()[token], old.convert_tokens_to_ids(pieces)
            torch.testing.assert_close(after.decoder.weight[number], before.decoder.weight[numbers].mean(0))
            torch.testing.assert_close(after.decoder.bias[number], before.decoder.bias[numbers].mean(0))
        for texts in ([","], [",", "!"]):
            inputs = [each(*texts, return_tensors="pt", return_token_type_ids=True) for each in (old, new)]
            states = [loaded(folder).bert(**each)[0] for folder, each in zip((model, out), inputs, strict=True)]
            torch.testing.assert_close(*states)


@pytest.mark.parametrize("forwards", [True, False])
def test_tokens_match_by_bytes_and_not_by_spelling(vocabularies, tmp_path, forwards):
    old, new = (vocabularies / name for name in ("bytes", "pieces")[:: 1 if forwards else -1])
    model = saved_model(tmp_path / "model", old, dtype=torch.bfloat16)
    run(TRANSPLANT, model=model, tokenizer=new, pad_to_multiple_of=64, output=tmp_path / "out")
    before, after = loaded(model), loaded(tmp_path / "out")
    assert after.lm_head.weight is after.model.embed_tokens.weight
    assert (after.dtype, after.config.vocab_size) == (torch.bfloat16, 448)
    assert after.lm_head.weight.isfinite().all()
    assert after.lm_head.weight.norm(dim=1).min() > 0
    ids = [tokenizer_of(folder).get_vocab() for folder in (old, new)]
    for pair in (("Ã©", "é"), ("é", "<0xE9>"), ("ĠÃ©", "▁é"), ("Ċ", "<0x0A>"), ("a", "a"), ("   ", "▁▁▁")):
        was, now = pair if forwards else pair[::-1]
        assert torch.equal(after.lm_head.weight[ids[1][now]], before.lm_head.weight[ids[0][was]]), pair
    pair = [model, tmp_path / "out"]
    assert "spell the same text differently" in refused(
        COMBINE, models=pair, tokenizer_source="base", output=tmp_path / "x"
    )


def test_a_new_token_gets_the_mean_of_its_old_pieces_in_embedding_head_and_bias(prepared, vocabularies, tmp_path):
    model, out = saved_model(tmp_path / "model", prepared / "tok", "phi"), tmp_path / "out"
    untouched = snapshot(model)
    run(TRANSPLANT, model=model, tokenizer=vocabularies / "pieces", output=out)
    before, after = tensors(model), tensors(out)
    for word in (" não", " हिन्दी"):
        (number,), pieces = tokenizer_of(out).encode(word), tokenizer_of(model).encode(word)
        assert len(pieces) > 2
        for name in ("model.embed_tokens.weight", "lm_head.weight", "lm_head.bias"):
            torch.testing.assert_close(after[name][number], before[name][pieces].mean(0))
    assert all(torch.equal(after[name], each) for name, each in before.items() if len(each) != 400)
    assert snapshot(model) == untouched
    moved = shutil.copytree(vocabularies / "pieces", tmp_path / "moved")
    assert "already finished" in run(TRANSPLANT, model=model, tokenizer=moved, output=out)
    assert "the tokenizer" in refused(TRANSPLANT, model=model, tokenizer=vocabularies / "bytes", output=out)


def test_pursuit_recovers_rows_from_a_donor_whose_space_is_an_image_of_the_models(prepared, vocabularies, tmp_path):
    model = saved_model(tmp_path / "model", prepared / "tok", "untied")
    donor = saved_model(tmp_path / "donor", vocabularies / "bytes", "untied", hidden_size=48)
    old, new = tokenizer_of(model).get_vocab(), tokenizer_of(donor).get_vocab()
    theirs, truth = tensors(donor), {}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        truth[name] = 0.05 * torch.randn(len(new), 32)
        for token in old.keys() & new.keys():
            truth[name][new[token]] = tensors(model)[name][old[token]]
        theirs[name] = truth[name] @ torch.randn(32, 48) + 1 + 1e-5 * torch.randn(len(new), 48)
    save_file({name: each.clone() for name, each in theirs.items()}, donor / "model.safetensors", {"format": "pt"})
    run(TRANSPLANT, model=model, donor=donor, output=tmp_path / "out")
    assert manifest(tmp_path / "out")["counts"]["new_tokens"] == len(new.keys() - old.keys()) > 30
    for name, rows in truth.items():
        torch.testing.assert_close(tensors(tmp_path / "out")[name], rows, atol=2e-3, rtol=0)
    run(TRANSPLANT, model=model, donor=donor, k=1, output=tmp_path / "rough")
    assert (tensors(tmp_path / "rough")["lm_head.weight"] - truth["lm_head.weight"]).abs().max() > 0.05


def test_a_donor_without_usable_rows_leaves_the_mean_of_the_pieces(prepared, vocabularies, tmp_path):
    model, donor = (
        saved_model(tmp_path / "model", prepared / "tok"),
        saved_model(tmp_path / "donor", vocabularies / "bytes"),
    )
    theirs = {name: each * torch.nan for name, each in tensors(donor).items()}
    save_file(theirs, donor / "model.safetensors", {"format": "pt"})
    assert "no usable row" in run(TRANSPLANT, model=model, donor=donor, k=2, output=tmp_path / "pursued")
    run(TRANSPLANT, model=model, tokenizer=donor, output=tmp_path / "mean")
    torch.testing.assert_close(tensors(tmp_path / "pursued"), tensors(tmp_path / "mean"))
    assert "either --tokenizer or --donor" in refused(TRANSPLANT, model=model, output=tmp_path / "out")


def test_markers_follow_their_roles_and_no_stop_token_gets_a_twin(prepared, vocabularies, tmp_path):
    model, out = saved_model(tmp_path / "model", old := foreign(prepared)), tmp_path / "out"
    generation = {"eos_token_id": [6, 0], "temperature": 0.6, "suppress_tokens": [5, old.encode("a")[1]]}
    change(model, "generation_config", **generation, bad_words_ids=[[300, 301]])
    new, _ = permuted(tokenizer_of(vocabularies / "bytes"))
    new.save_pretrained(tmp_path / "tok")
    assert "bad_words_ids is dropped" in run(TRANSPLANT, model=model, tokenizer=tmp_path / "tok", output=out)
    ids, before, after = new.get_vocab(), loaded(model).lm_head.weight, loaded(out).lm_head.weight
    for now, was in {"<|endoftext|>": 0, "<|startoftext|>": 1, "<|im_end|>": 6}.items():
        assert (after == before[was]).all(1).nonzero().tolist() == [[ids[now]]]
    assert (
        settings(out, "generation_config").items()
        >= {
            "eos_token_id": [ids["<|endoftext|>"], ids["<|im_end|>"]],
            "pad_token_id": ids["<|pad|>"],
            "temperature": 0.6,
            "suppress_tokens": [ids["a"]],
        }.items()
    )
    assert "bad_words_ids" not in settings(out, "generation_config")
    saved = tokenizer_of(out)
    assert (saved.get_vocab(), saved.chat_template) == (ids, new.chat_template)
    assert saved.encode("não") == [new.bos_token_id, *new.encode("não")]
    prompt = saved.apply_chat_template([{"role": "user", "content": "Olá"}], return_tensors="pt", return_dict=True)
    assert loaded(out).generate(**prompt, max_new_tokens=2).shape[1] > prompt["input_ids"].shape[1]


def test_the_models_own_template_is_kept_only_with_its_markers(prepared, vocabularies, tmp_path):
    model = saved_model(tmp_path / "model", foreign(prepared))
    run(
        TRANSPLANT,
        model=model,
        tokenizer=vocabularies / "bytes",
        keep_chat_template=True,
        output=(out := tmp_path / "out"),
    )
    assert tokenizer_of(out).chat_template == TURNS
    assert tokenizer_of(out).encode("<|turn|><|eot|>", add_special_tokens=False) == [420, 421]
    assert torch.equal(loaded(out).lm_head.weight[420:], loaded(model).lm_head.weight[5:7])
    assert settings(out, "generation_config")["eos_token_id"] == [0, 421]
    bare = shutil.copytree(vocabularies / "bytes", tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    assert "has no chat template" in run(TRANSPLANT, model=model, tokenizer=bare, output=tmp_path / "without")
    ours = saved_model(tmp_path / "ours", prepared / "tok")
    run(TRANSPLANT, model=ours, tokenizer=bare, output=tmp_path / "inherited")
    assert tokenizer_of(tmp_path / "inherited").chat_template == tokenizer_of(ours).chat_template


@pytest.mark.parametrize("name", ["bytes", "pieces"])
def test_a_family_with_tokenizer_rules_of_its_own_keeps_the_given_ones(prepared, vocabularies, tmp_path, name):
    model = saved_model(tmp_path / "model", prepared / "tok", "qwen2")
    run(TRANSPLANT, model=model, tokenizer=vocabularies / name, output=tmp_path / "new")
    run("tools/resize_embeddings", model=tmp_path / "new", pad_to_multiple_of=128, output=tmp_path / "wide")
    run(COMBINE, models=[tmp_path / "wide"] * 2, output=tmp_path / "merged")
    expected = tokenizer_of(vocabularies / name).encode(ACCENTED, add_special_tokens=False)
    for output in ("new", "wide", "merged"):
        assert AutoTokenizer.from_pretrained(tmp_path / output).encode(ACCENTED, add_special_tokens=False) == expected


def test_the_recipe_runs_to_its_scores_and_training_helps(base_model, tmp_path):
    text = write(tmp_path / "text.jsonl", documents(100, "other", 3))
    flags = {"vocab_size": 500, "steps": 10, "seq_len": 32, "output": tmp_path / "run"}
    printed = run("tools/benchmarks/transplant", model=base_model, input=text, **flags)
    found = json.loads(printed[printed.rindex('{\n  "tokens"') :])
    assert found["tokens"]["rows_equal_to_the_originals"] == found["tokens"]["shared_tokens"] > 300
    assert found["bits_per_byte"].keys() == {"original", "transplanted", "trained", "random", "random_fitted"}
    assert found["bits_per_byte"]["trained"] < found["bits_per_byte"]["transplanted"]


if __name__ == "__main__":
    main(__file__)
