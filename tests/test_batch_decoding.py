"""The transformers server's decoding, against `generate` on one prompt at a time."""

import pytest
import torch

from llm_foundry.shared.serving.batch_decoder import DecodingRow, decode_batch
from llm_foundry.shared.serving.dialects import Dialect
from llm_foundry.shared.serving.options import SamplingParams
from llm_foundry.shared.serving.protocol import ChatRequest, parse_reply
from llm_foundry.shared.serving.transformers_server import BatchingServer, parse_args

from chat_helpers import STOCK, make_tokenizer
from helpers import main
from model_helpers import KINDS, loaded, saved_model

TOKENIZER = make_tokenizer(STOCK["qwen3"].read_text())
PROMPTS = [[7, 60, 99, 120, 33, 250, 8], [5], [9, 10, 11], [200, 3, 3, 3, 14]]
QUICK = ("llama", "gemma3_text", "gpt2", "qwen3_next")


def decoded(model, rows):
    assert {*decode_batch(model, TOKENIZER, rows)} == {*rows}
    return [row.generated for row in rows]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.full] * (kind not in QUICK)) for kind in KINDS if "bert" not in kind]
)
def test_rows_that_end_at_different_times_are_those_of_generate(kind, tmp_path):
    model, lengths = loaded(saved_model(tmp_path, TOKENIZER, kind)), [3, 20, 1, 12]
    settings = [SamplingParams(0, repetition_penalty=1.5, max_new_tokens=length) for length in lengths]
    rows = [DecodingRow(prompt, each, set(), []) for prompt, each in zip(PROMPTS, settings, strict=True)]
    model.generation_config.eos_token_id = None
    for prompt, length, ours in zip(PROMPTS, lengths, decoded(model, rows), strict=True):
        theirs = model.generate(torch.tensor([prompt]), max_new_tokens=length, repetition_penalty=1.5)
        assert ours == theirs[0, len(prompt) :].tolist()


def test_samples_follow_the_models_distribution(tmp_path):
    model, count = loaded(saved_model(tmp_path, TOKENIZER)), 2000
    rows = [DecodingRow([5], SamplingParams(0.1, 4, max_new_tokens=1, seed=seed), set(), []) for seed in range(count)]
    shares = torch.tensor(decoded(model, rows)).flatten().bincount(minlength=len(TOKENIZER)) / count
    best = model(torch.tensor([[5]])).logits[0, -1].topk(4)
    assert shares[best.indices].tolist() == pytest.approx((best.values / 0.1).softmax(0).tolist(), abs=0.04)
    assert shares.count_nonzero() == 4


def test_a_row_depends_on_its_own_seed_alone_and_ends_at_its_own_stops(tmp_path):
    model = loaded(saved_model(tmp_path, TOKENIZER))

    def row(seed, prompt=PROMPTS[1], ids=(), strings=()):
        return DecodingRow(prompt, SamplingParams(max_new_tokens=30, seed=seed), set(ids), list(strings))

    (alone,) = decoded(model, [row(1)])
    letter = next(token for token in alone if TOKENIZER.decode(token).isalpha())
    rows = [row(1, PROMPTS[0]), row(2), row(1), row(1, ids=[letter]), row(1, strings=[TOKENIZER.decode(letter)])]
    _, other, same, by_id, by_string = decoded(model, rows)
    assert other != same == alone and by_id == by_string == alone[: alone.index(letter) + 1]
    assert [each.finish_reason for each in rows] == ["length"] * 3 + ["stop"] * 2


def make_server(folder, *words, template="qwen3", **changes):
    tokenizer = make_tokenizer(STOCK[template].read_text())
    vars(tokenizer).update(changes)
    return BatchingServer(parse_args([str(saved_model(folder, tokenizer)), "--port", "0", *words]))


HARMONY = {"reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", "content": "text"}}
HARMONY |= {"content": {"open": "<|start|>assistant<|channel|>final<|message|>", "close": "<eos>", "content": "text"}}


@pytest.mark.parametrize(
    "template, written, fields",
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes.", None),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes.", None),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            HARMONY,
        ),
    ],
)
def test_a_thought_stays_out_of_the_answer(template, written, fields, tmp_path):
    parsing = fields and {"start_anchor": "<bos>", "fields": fields}
    server = make_server(tmp_path, template=template, response_template=parsing)
    ids = server.tokenizer.encode(f"{written}<eos>")
    row = DecodingRow(server.tokenizer.encode("<bos>"), SamplingParams(), server.stop_ids, [], ids, "stop")
    response = {"choices": [server._format_choice(row, is_chat=True)]}
    reply = parse_reply(response, ChatRequest([], row.sampling), Dialect("transformers"), None)
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


def test_a_batch_has_the_oldest_request_and_fits_its_limits(tmp_path):
    server = make_server(tmp_path, "--batch-size", "3", "--batch-tokens", "100", "--max-model-len", "200")

    def choose(*lengths):
        server.waiting = {server._read_request({"prompt": [5] * length, "max_tokens": 10}): None for length in lengths}
        return [len(row.prompt) for row in server._choose_batch()]

    assert (choose(5, 20, 4, 7, 1), choose(35, 2, 40), choose(150, 149)) == ([5, 4, 7], [35, 40], [150])
    assert server._read_request({"prompt": [5] * 196, "max_tokens": 10}).sampling.max_new_tokens == 4
    with pytest.raises(ValueError, match="longer than the context"):
        choose(200)


if __name__ == "__main__":
    main(__file__)
