"""transplant.py --input, which learns the new tokens' rows from text."""

import pytest
import torch
from transformers import AutoTokenizer

from llm_foundry.merge.vocab_transfer.learning import RowLearner
from llm_foundry.shared.models.new_tokens import read_new_tokens
from llm_foundry.shared.models.token_bytes import ByteVocabulary

from helpers import PIECES, documents, main, manifest, prose, refused, results, run, write
from model_helpers import TRANSPLANT, loaded, saved_model, tensors
from training_helpers import KNOWN

pytestmark = pytest.mark.xdist_group("learned_rows")
IN_CI = ("llama", "untied", "phi")
FAMILIES = [*IN_CI, *(pytest.param(kind, marks=pytest.mark.full) for kind in ["gpt2", *KNOWN] if kind not in IN_CI)]


@pytest.fixture(scope="module")
def extended(prepared, tmp_path_factory):
    root = tmp_path_factory.mktemp("extended")
    text = write(root / "text.jsonl", documents(300))
    run("tokenizer/extend", tokenizer=prepared / "tok", input=text, add=60, output=root / "tok")
    return {"tokenizer": root / "tok", "input": text, "passages": 320}


@torch.no_grad()
def measure_error(folder, original):
    """In plain transformers: how far the last state of unseen text is from the original's."""
    states = []
    for each in (folder, original):
        model, tokenizer = loaded(each), AutoTokenizer.from_pretrained(each)
        texts = (tokenizer(" ".join(prose(seed).split()[:8]), return_tensors="pt") for seed in range(9000, 9020))
        outputs = (model(text.input_ids, output_hidden_states=True, use_cache=False) for text in texts)
        states.append(torch.stack([output.hidden_states[-1][0, -1] for output in outputs]))
    return (states[0] - states[1]).square().sum()


@pytest.mark.parametrize("kind", FAMILIES)
def test_learned_rows_give_the_old_states_and_change_nothing_else(prepared, extended, tmp_path, kind):
    model = saved_model(tmp_path / "model", prepared / "tok", kind, max_position_embeddings=256)
    mean, learned = tmp_path / "mean", tmp_path / "learned"
    run(TRANSPLANT, model=model, tokenizer=extended["tokenizer"], output=mean)
    run(TRANSPLANT, model=model, output=learned, **extended)
    assert measure_error(learned, model) < 0.9 * measure_error(mean, model)
    before, after, size = tensors(model), tensors(learned), len(AutoTokenizer.from_pretrained(model))
    assert before.keys() == after.keys()
    assert all(torch.equal(after[name][: len(tensor)], tensor) for name, tensor in before.items())
    assert read_new_tokens(learned) == read_new_tokens(mean) == list(range(size, size + 60))
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        ours, theirs = (getattr(loaded(folder), layer)().weight[size:] for folder in (learned, mean))
        assert (ours != theirs).any(1).all()
    counts = manifest(learned)["counts"]
    assert counts["state_error_after"] < counts["state_error_before"]
    assert (counts["read"], counts["new_tokens_seen"]) == (300, 60)


def test_a_token_that_becomes_an_attention_sink_does_not_spoil_the_rows(prepared, extended, tmp_path, monkeypatch):
    model, compare = saved_model(tmp_path / "model", prepared / "tok"), RowLearner._compare_states
    run(TRANSPLANT, model=model, output=tmp_path / "plain", **extended)

    def compare_with_a_sink(learner, states, batch):
        factors = torch.ones(*batch.ids.shape, 1)
        factors[0, 5] = 100
        return compare(learner, [each * factors for each in states], batch)

    monkeypatch.setattr(RowLearner, "_compare_states", compare_with_a_sink)
    run(TRANSPLANT, model=model, output=tmp_path / "sink", **extended)
    assert measure_error(tmp_path / "sink", model) < 1.1 * measure_error(tmp_path / "plain", model)


def test_a_replaced_tokenizer_of_another_kind_learns_too_and_keeps_the_dtype(prepared, extended, tmp_path):
    run(PIECES, input=extended["input"], output=tmp_path / "pieces", vocab_size=500)
    model, out = saved_model(tmp_path / "model", prepared / "tok", dtype=torch.bfloat16), tmp_path / "out"
    run(TRANSPLANT, model=model, output=out, dtype="bfloat16", **extended | {"tokenizer": tmp_path / "pieces"})
    assert (counts := manifest(out)["counts"])["state_error_after"] < counts["state_error_before"]
    assert {tensor.dtype for tensor in tensors(out).values()} == {torch.bfloat16}
    old, new = (ByteVocabulary(AutoTokenizer.from_pretrained(folder)) for folder in (model, out))
    before, after = (loaded(folder).get_input_embeddings().weight for folder in (model, out))
    rows = {content: before[number] for number, content in old.bytes.items()}
    shared = [(after[number], rows[content]) for number, content in new.bytes.items() if content in rows]
    assert len(shared) > 256 and all(torch.equal(*pair) for pair in shared)


def test_the_text_the_model_and_the_seed_decide_the_result(prepared, extended, tmp_path):
    flags = extended | {"model": saved_model(tmp_path / "model", prepared / "tok"), "passages": 64}
    for name in ("one", "two"):
        run(TRANSPLANT, output=tmp_path / name, **flags)
    assert results(tmp_path / "one") == results(tmp_path / "two")
    other_text = write(tmp_path / "other.jsonl", documents(100))
    other_model = saved_model(tmp_path / "other", prepared / "tok", seed=1)
    for change in ({"seed": 1}, {"input": other_text}, {"model": other_model}, {"passages": 65}):
        assert "another job" in refused(TRANSPLANT, output=tmp_path / "one", **flags | change)


def test_rows_that_are_no_better_are_not_used(prepared, extended, tmp_path, monkeypatch):
    monkeypatch.setattr("llm_foundry.merge.vocab_transfer.learning.LEARNING_RATE", 1e3)
    model = saved_model(tmp_path / "model", prepared / "tok")
    run(TRANSPLANT, model=model, tokenizer=extended["tokenizer"], output=tmp_path / "mean")
    assert "are not used" in run(TRANSPLANT, model=model, output=tmp_path / "out", **extended)
    mean = tensors(tmp_path / "mean")
    assert all(torch.equal(tensor, mean[name]) for name, tensor in tensors(tmp_path / "out").items())


def test_an_encoder_and_too_little_text_are_refused(prepared, extended, tmp_path):
    encoder, out = saved_model(tmp_path / "encoder", prepared / "tok", "roberta"), tmp_path / "out"
    assert "needs a causal language model" in refused(TRANSPLANT, model=encoder, output=out, **extended)
    model, short = saved_model(tmp_path / "model", prepared / "tok"), write(tmp_path / "short.jsonl", documents(2))
    assert "Give more text" in refused(TRANSPLANT, model=model, output=out, **extended | {"input": short})


if __name__ == "__main__":
    main(__file__)
