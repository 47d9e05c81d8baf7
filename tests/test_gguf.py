"""Export to GGUF, in real llama.cpp."""

import json
import shutil

import gguf
import pytest
import torch
from tokenizers import Regex, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from llm_foundry.shared.models.tokenizer import GPT2_PATTERN, QWEN2_PATTERN
from llm_foundry.tools.gguf_export import architecture, vocabulary
from llm_foundry.tools.gguf_export.llama_cpp import LlamaCpp

from helpers import BPE, CORPUS, PIECES, documents, main, needs_corpus, refused, run, write
from model_helpers import change, find_llama_cpp, loaded, saved_model, settings

EXPORT = "tools/export_gguf"
FULL = pytest.mark.full
EXPERTS = {"num_experts_per_tok": 2}
QWEN_MOE = EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 24, "norm_topk_prob": True}
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 256}
LONG = SCALED | {"rope_type": "longrope", "short_factor": [1.5, 2.0], "long_factor": [3.0, 9.0]}
CONFIGS = {
    "llama": {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 4.0, "high_freq_factor": 16.0}},
    "mixtral": EXPERTS | {"model_type": "mixtral", "num_local_experts": 4, "tie_word_embeddings": False},
    "phi3": {
        "model_type": "phi3",
        "rope_parameters": LONG,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 256,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "rope_parameters": SCALED | {"rope_type": "yarn"}},
    "qwen3_moe": QWEN_MOE,
    "qwen2": {"model_type": "qwen2", "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 64},
    "biases": {"attention_bias": True, "mlp_bias": True},
}


def build(folder, tokenizer, **changes):
    usual = {"max_position_embeddings": 1024, "initializer_range": 0.2, "tie_word_embeddings": True}
    return saved_model(folder / "model", tokenizer, **usual | changes)


@pytest.fixture
def flags(tmp_path):
    usual = {"model": tmp_path / "model", "output": tmp_path / "out/a.gguf", "scored_tokens": 200}
    return usual | {"llama_cpp": find_llama_cpp(), "workers": 1}


def result(flags):
    return json.loads(flags["output"].with_name(".a.gguf.manifest.json").read_bytes())


def assert_refused(flags, message, **more):
    assert message in refused(EXPORT, **flags | more)
    assert list(flags["output"].parent.glob("*")) == []


def assert_same_replies(flags, prompt="O rio  nasce"):
    """In ASCII, since a random model writes parts of characters, which the server refuses."""
    model, tokenizer = loaded(flags["model"]).float(), AutoTokenizer.from_pretrained(flags["model"])
    texts = {number: tokenizer.decode(number) for number in range(len(tokenizer))}
    banned = [number for number, text in texts.items() if not text.isascii() or text.startswith("<|")]
    start = torch.tensor([tokenizer.encode(prompt)])
    expected = model.generate(start, do_sample=False, max_new_tokens=16, suppress_tokens=banned)[0, start.numel() :]
    body = {"prompt": prompt, "n_predict": 16, "temperature": 0, "return_tokens": True}
    with LlamaCpp(flags["llama_cpp"], 1).serve(flags["output"], 256, flags["model"].parent) as post:
        reply = post("/completion", body | {"logit_bias": [[number, False] for number in banned]})
    assert (reply["tokens"], reply["content"]) == (expected.tolist(), tokenizer.decode(expected))


@pytest.mark.parametrize("name", [*list(CONFIGS)[:5], *(pytest.param(name, marks=FULL) for name in list(CONFIGS)[5:])])
def test_each_family_has_the_logits_of_transformers(name, prepared, flags, tmp_path):
    build(tmp_path, prepared / "tok", vocab_size=448, **CONFIGS[name])  # with spare rows
    printed = run(EXPORT, **flags, assume_nfc=True)  # beside a qwen2 model, transformers normalises
    figures = result(flags)["figures"]
    assert figures["F32"]["largest_logit_difference"] < 1e-3
    assert figures["F32"]["bits_per_byte"] == pytest.approx(figures["transformers"]["bits_per_byte"], rel=1e-5)
    assert ("one window: 64" in printed) == (name == "mistral")


def test_a_trained_model_has_the_same_replies_and_is_in_the_report(base_model, flags, tmp_path):
    shutil.copytree(base_model, tmp_path / "out/model")
    flags |= {"model": tmp_path / "out/model", "scored_tokens": 16}
    run(EXPORT, **flags)
    assert_same_replies(flags)
    run("tools/report", input=tmp_path / "out", output=tmp_path / "report")
    assert "F32: " in (tmp_path / "report/report.html").read_text().partition("a.gguf")[2]


def test_a_checkpoint_gives_the_weights_of_its_exported_model(base_model, flags, tmp_path):
    shutil.copytree(base_model, tmp_path / "model")
    run(EXPORT, **flags | {"model": max(base_model.with_name("checkpoints").glob("step-*")), "scored_tokens": 16})
    assert_same_replies(flags)


def test_quantising_is_measured_and_a_finished_file_and_its_modelfile_stay(prepared, flags, tmp_path):
    build(tmp_path, prepared / "tok", hidden_size=256, intermediate_size=256, num_hidden_layers=1, dtype=torch.bfloat16)
    text = documents(1, sentences=2)[0]["text"]
    flags |= {"input": write(tmp_path / "a.jsonl", [{"text": text}]), "quantize": "q4_k_m"}
    run(EXPORT, **flags)
    assert "Q4_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(flags["output"]).tensors}
    tokenizer, bits = AutoTokenizer.from_pretrained(flags["model"]), result(flags)["figures"]
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    nats = loaded(flags["model"]).float()(ids, labels=ids).loss.item() * (ids.numel() - 1)
    expected = nats / 0.693147 / len(tokenizer.decode(ids[0, 1:]).encode())
    assert bits["F32"]["bits_per_byte"] == pytest.approx(expected, rel=1e-4)
    assert 1e-5 < abs(bits["Q4_K_M"]["bits_per_byte"] / expected - 1) < 0.2
    modelfile = tmp_path / "out/a.Modelfile"
    assert not modelfile.exists()  # Ollama does not know the default split pattern
    assert "already finished" in run(EXPORT, **flags, force_modelfile=True)
    source, template, *parameters = modelfile.read_text().splitlines()
    assert (source, parameters[0]) == ('FROM "./a.gguf"', 'PARAMETER stop "<|endoftext|>"')
    assert template.startswith('TEMPLATE """{{ if .System }}{{ "<|im_start|>system\\n" }}{{ .System }}')
    write(modelfile, b"Mine")
    assert "already finished" in run(EXPORT, **flags)
    assert "of another job" in refused(EXPORT, **flags | {"quantize": None})
    assert modelfile.read_bytes() == b"Mine"
    run(EXPORT, **flags | {"quantize": None}, overwrite=True)
    assert result(flags)["type"] == "BF16"
    assert sorted(path.name for path in modelfile.parent.iterdir()) == [".a.gguf.manifest.json", "a.gguf"]


@pytest.mark.parametrize("script", [PIECES, pytest.param(BPE, marks=FULL)])
def test_an_extended_tokenizer_gives_the_same_ids(script, prepared, flags, tmp_path):
    run(script, input=prepared / "raw", output=tmp_path / "old", vocab_size=400)
    new = write(tmp_path / "new.jsonl", [{"text": f"{row['text']}  <think>नदी\n"} for row in documents(40, "new")])
    run("tokenizer/extend", tokenizer=tmp_path / "old", input=new, add=40, output=tmp_path / "tok")
    build(tmp_path, tmp_path / "tok")
    run(EXPORT, **flags, input=new)
    assert result(flags)["counts"]["texts"] == 49
    assert_same_replies(flags)


@pytest.mark.parametrize(
    ("pattern", "name"), [(GPT2_PATTERN, "gpt-2"), (QWEN2_PATTERN, "qwen35")], ids=["cut", "whole"]
)
def test_a_default_extension_for_vowel_signs_can_be_exported(pattern, name, prepared, flags, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save_pretrained(tmp_path / "old")
    new = write(tmp_path / "new.jsonl", [{"text": f"ஆறு மலையில் தொடங்கி கடலில் கலக்கிறது {n}."} for n in range(20)])
    run("tokenizer/extend", tokenizer=tmp_path / "old", input=new, add=40, output=tmp_path / "tok")
    build(tmp_path, tmp_path / "tok")
    run(EXPORT, **flags, input=new)
    assert gguf.GGUFReader(flags["output"]).fields["tokenizer.ggml.pre"].contents() == name


@FULL
@needs_corpus
@pytest.mark.parametrize("script", [BPE, PIECES])
def test_all_real_text_gets_the_same_ids(script, flags, tmp_path):
    run(script, input=CORPUS / "text", output=tmp_path / "tok", vocab_size=8000, sample_size="2M")
    build(tmp_path, tmp_path / "tok")
    run(EXPORT, **flags, input=CORPUS / "text")
    assert result(flags)["counts"]["texts"] == 6815 + 9


@pytest.mark.parametrize(
    ("script", "how", "message"),
    [
        (BPE, {"split_pattern": "keep-joiners"}, "does not know the split pattern"),
        (PIECES, {"model_type": "unigram"}, "Unigram"),
        (PIECES, {"nfkc": True}, "normalises text (Precompiled)"),
    ],
)
def test_a_tokenizer_with_other_rules_is_refused_by_a_dry_run(script, how, message, prepared, flags, tmp_path):
    run(script, input=prepared / "raw", output=tmp_path / "tok", vocab_size=360, **how)
    build(tmp_path, tmp_path / "tok")
    assert_refused(flags, message, dry_run=True)


def test_a_piece_without_its_merge_is_refused(prepared, flags, tmp_path):
    run(PIECES, input=prepared / "raw", output=tmp_path / "tok", vocab_size=400)
    model = settings(folder := build(tmp_path, tmp_path / "tok"), "tokenizer")["model"]
    change(folder, "tokenizer", model=model | {"merges": model["merges"][1:]})
    assert_refused(flags, "for which it has no merge")


@pytest.mark.parametrize("start", ["{{- bos_token -}}", pytest.param("", marks=FULL)])
def test_bos_follows_the_template_with_a_tokenizer_like_that_of_llama_2(start, prepared, flags, tmp_path):
    run(PIECES, input=prepared / "raw", output=tmp_path / "tok", vocab_size=400, no_standard_tokens=True)
    backend = (tokenizer := AutoTokenizer.from_pretrained(tmp_path / "tok")).backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<|startoftext|> $A", None, [("<|startoftext|>", 1)])
    tokenizer.chat_template = start + tokenizer.chat_template
    build(tmp_path, tokenizer)
    run(EXPORT, **flags, force_modelfile=True)
    assert gguf.GGUFReader(flags["output"]).fields["tokenizer.ggml.add_bos_token"].contents() == bool(start)
    assert "startoftext" not in (tmp_path / "out/a.Modelfile").read_text()


def test_nfc_must_be_promised(prepared, flags, tmp_path):
    (tokenizer := AutoTokenizer.from_pretrained(prepared / "tok")).backend_tokenizer.normalizer = normalizers.NFC()
    build(tmp_path, tokenizer)
    assert_refused(flags, "--assume-nfc")
    texts = write(tmp_path / "a.jsonl", [{"text": "cafe\u0301"}, *documents(1)])
    assert "1 of your 2 texts are not NFC" in run(EXPORT, **flags, input=texts, assume_nfc=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "roberta"}, "only for causal language models"),
        ({"hidden_act": "gelu"}, "hidden_act = gelu"),
        (QWEN_MOE | {"norm_topk_prob": False}, "norm_topk_prob = False"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "no rope_type dynamic"),
        ({"vocab_size": 300}, "more tokens than embeddings"),
    ],
)
def test_a_model_that_llama_cpp_lacks_is_refused(changes, message, prepared, flags, tmp_path):
    build(tmp_path, prepared / "tok", **changes)
    assert_refused(flags, message, dry_run=True)


def test_each_check_can_fail_and_leaves_no_file(prepared, flags, tmp_path, monkeypatch):
    folder = build(tmp_path, prepared / "tok", **CONFIGS["qwen3"])
    assert_refused(flags, "llama-server is not in", llama_cpp=tmp_path)
    assert_refused(flags, "must end in .gguf", output=tmp_path / "out/a")
    with monkeypatch.context() as patch:
        patch.setattr(vocabulary.GgufVocabulary, "_name_pre_tokenizer", lambda *_: "gpt-2")
        assert_refused(flags, "texts get other ids", input=prepared / "raw")
    with monkeypatch.context() as patch:
        patch.setattr(vocabulary.GgufVocabulary, "adds_bos", True)
        assert_refused(flags, "A chat gets other ids")
    with monkeypatch.context() as patch:
        patch.setattr(architecture, "_add_rope", lambda *_: None)
        assert_refused(flags, "logits differ")
    change(folder, "generation_config", eos_token_id=[0, 3, 4, 5])
    assert_refused(flags, "would not stop at <|im_start|>")


@pytest.mark.parametrize("template", ["reasoning", *(pytest.param(name, marks=FULL) for name in ("hybrid", "bare"))])
def test_our_templates_render_alike(template, prepared, flags, tmp_path):
    run(BPE, input=prepared / "raw", output=tmp_path / "tok", vocab_size=320, chat_template=template)
    build(tmp_path, tmp_path / "tok")
    run(EXPORT, **flags, force_modelfile=True)
    assert ('assistant\\n<think>\\n" }}"""' in (tmp_path / "out/a.Modelfile").read_text()) == (template == "reasoning")


if __name__ == "__main__":
    main(__file__)
