"""Configs and gym rows in the forms of Polygl0t/llm-foundry and roberta-pretrain. All fixtures are model-written."""

import json
import tomllib

import pytest
import torch
import yaml
from transformers import TrainingArguments, get_scheduler

from llm_foundry.alignment.gym.scoring import check_row, score
from llm_foundry.distributed.converting.specifications import KEYS, convert_specifications
from llm_foundry.distributed.training.schedule import get_lr_factor
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.utils.errors import UserError

from alignment_helpers import GRPO, flags_of
from helpers import TRAIN, main, manifest, read_jsonl, refused, run, write
from training_helpers import LLAMA

CONVERT = "distributed/convert_config"
SCRATCH = {"path_to_model_config": "config.json"}


def save(folder, values):
    return write(folder / "specifications.yaml", yaml.safe_dump(values).encode())


def convert(folder, values, **flags):
    printed = run(CONVERT, input=save(folder, values), output=folder / "run.toml", overwrite=True, **flags)
    return tomllib.loads((folder / "run.toml").read_text()), printed


def test_specifications_train_with_their_batch_and_their_schedule(prepared, tmp_path):
    model = write(tmp_path / "llama/config.json", json.dumps(LLAMA | {"max_position_embeddings": 32}).encode()).parent
    values = {"checkpoint_dir": str(tmp_path / 'a "b"'), "path_to_model_config": str(model), "max_steps": 8}
    values |= {"tokenizer_name_or_path": str(prepared / "tok"), "total_batch_size": 128, "micro_batch_size": 2}
    values |= {"max_learning_rate": 0.01, "min_learning_rate": 0.002, "warmup_steps": 2, "lr_decay_type": "WSD"}
    values |= {"lr_decay_iters_coef": 0.5, "use_sqrt": True, "optimizer_type": "muon_adam", "use_liger_kernel": True}
    flags = {"datasets": prepared / "train", "output": tmp_path / "model"}
    assert "distributed/convert_config.py --input" in refused(TRAIN, config=save(tmp_path, values), **flags)
    _, printed = convert(tmp_path, values)
    assert "Muon's rate ends at 0.004" in printed and "weight_decay, by its default there" in printed
    assert "8 steps of 4 rows of 32 tokens" in run(TRAIN, config=tmp_path / "run.toml", **flags)
    decay = [0.002 + 0.008 * (1 - (done / 4) ** 0.5) for done in range(4)]
    rates = [line["learning_rate"] for line in read_jsonl(tmp_path / "model/metrics.jsonl")]
    assert rates == pytest.approx([0, 0.005, 0.01, 0.01, *decay]) and (tmp_path / 'a "b"/S1/step-00000008').is_dir()


@pytest.mark.parametrize("flags", [{}, {"fsdp": True}])
def test_every_key_is_accounted_for_and_no_secret_is_copied(flags, tmp_path, base_model):
    off = dict.fromkeys(["resume_from_checkpoint", "eval_only", "sanity_check"], False)
    for values in (SCRATCH, {"continual_pretraining": True, "base_model": str(base_model), "push_to_hub": True}):
        values = values | off | {"hub_token": "SECRET", "wandb_token": "SECRET", "hub_model_id": "group/model"}
        config, printed = convert(tmp_path, values, **flags)
        assert "SECRET" not in printed + (tmp_path / "run.toml").read_text()
        assert ("hub_model_id" in config["tracking"]) == ("push_to_hub" in values)
        assert convert_specifications(values, "", bool(flags), None).fates.keys() == KEYS


def test_keys_keep_the_meaning_that_their_trainer_gives_them(tmp_path, base_model):
    config, _ = convert(tmp_path, SCRATCH | {"lr_decay_type": "wsd", "rope_scale_factor": 4, "wandb_project": "p"})
    assert config["model"] == {"config_file": "config.json"} and config.keys() == {"checkpoint", "model", "training"}
    assert "tracking" not in convert(tmp_path, SCRATCH | {"wandb_token": "NULL"})[0]
    expected = {"lr_scheduler_type": "constant_with_warmup", "weight_decay": 0, "bf16": False, "num_train_epochs": 1}
    assert config["training"].items() >= expected.items()
    values = {"continual_pretraining": True, "base_model": str(base_model), "rope_scale_factor": 4, "dp_shard": 4}
    config, _ = convert(tmp_path, values | {"full_shard": False}, fsdp=True, ranks=12)
    positions = 4 * json.loads((base_model / "config.json").read_text())["max_position_embeddings"]
    assert config["model"] == {"name_or_path": str(base_model), "max_position_embeddings": positions}
    assert (config["parallel"]["replicate"], config["parallel"]["reshard_after_forward"]) == (3, False)
    assert config["training"]["bf16"] and config["tokenizer"] == str(base_model)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (SCRATCH | {"resume_from_checkpoint": "1/S1"}, "optimizer state"),
        (SCRATCH | {"sanity_check": True}, "--dummy-data"),
        (SCRATCH | {"max_step": 5}, "max_steps"),
        (SCRATCH | {"max_learning_rate": 1e-5}, "at least min_learning_rate"),
        (SCRATCH | {"optimizer_type": "muon"}, "muon_adam"),
        ({"continual_pretraining": True}, "needs a base_model"),
        ({"compute_environment": "LOCAL_MACHINE"}, "accelerate's"),
        ({"model": {}, "training": {"label_smoothing_factor": 0.1}}, "may change the result"),
        ({"model": {}, "training": {"warmup_ratio": 0.1}}, "as warmup_steps"),
        ({"model": {}, "training": {"optim": "adafactor"}}, "optim"),
    ],
)
def test_what_would_be_another_run_is_refused(values, reason, tmp_path):
    assert reason in refused(CONVERT, input=save(tmp_path, values), output=tmp_path / "run.toml")
    assert not (tmp_path / "run.toml").exists()


def test_no_turns_a_switch_off(tmp_path):
    assert convert(tmp_path, {"model": {}, "training": {"fp16": "no"}})[0]["training"]["bf16"] is False
    assert "sanity_check: dropped: it is off" in convert(tmp_path, SCRATCH | {"sanity_check": "no"})[1]


def test_a_syntax_error_gives_its_line_without_the_secret_on_it(tmp_path):
    source = write(tmp_path / "specifications.yaml", b'seed: 1\nhub_token: "SECRET\nbf16: true')
    printed = refused(CONVERT, input=source, output=tmp_path / "run.toml")
    assert "line 2, column 12" in printed and "SECRET" not in printed


def test_an_edited_output_is_kept(tmp_path):
    target = write(tmp_path / "run.toml", b"# mine")
    assert "--overwrite" in refused(CONVERT, input=save(tmp_path, SCRATCH), output=target)
    assert target.read_bytes() == b"# mine"


@pytest.mark.parametrize("given", [{}, {"warmup_steps": 0.15}, {"warmup_steps": 4, "lr_scheduler_type": "constant"}])
def test_training_arguments_keep_the_defaults_and_the_schedule_of_transformers(given, tmp_path):
    given = given | {"max_steps": 30, "output_dir": str(tmp_path), "report_to": "none"}
    config, _ = convert(tmp_path, {"model": {"hidden_size": 32}, "training": given})
    ours, theirs = TrainingConfig(**config["training"]), TrainingArguments(**given)
    keys = ["learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "seed"]
    for key in [*keys, "bf16", "save_steps"]:
        assert getattr(ours, key) == getattr(theirs, key), key
    assert ours.micro_batch_rows == theirs.per_device_train_batch_size
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (factor,) = get_scheduler(theirs.lr_scheduler_type, optimizer, theirs.get_warmup_steps(30), 30).lr_lambdas
    assert [get_lr_factor(done + 1, 30, ours)[0] for done in range(30)] == pytest.approx(list(map(factor, range(30))))


def test_train_names_the_converter_for_training_arguments_and_takes_its_output(prepared, tmp_path):
    model = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 64}
    model |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    flags = {"tokenizer": prepared / "tok", "datasets": prepared / "train", "checkpoint": tmp_path / "steps"}
    flags |= {"output": tmp_path / "model", "dry_run": True, "is_phi3": True}
    values = {"model": model, "training": {"max_steps": 10}}
    assert "not those of TrainingArguments" in run(TRAIN, config=save(tmp_path, values), **flags)
    values["training"] |= {"warmup_ratio": 0.25, "fp16": False}
    assert "convert_config.py" in refused(TRAIN, config=save(tmp_path, values), **flags)
    config, _ = convert(tmp_path, values, is_phi3=True)
    assert (config["model"], config["training"]["warmup_steps"]) == (model | {"model_type": "phi3"}, 3)
    assert "TrainingArguments" not in run(TRAIN, config=tmp_path / "run.toml", **flags)


def row(prompt, checks):
    return {"prompt": prompt, "verifier_id_list": [name for name, _ in checks]} | {
        "kwargs": [json.dumps(arguments) for _, arguments in checks]
    }


PROSE = "O rio nasce na serra e corre para o mar por um vale largo onde vivem muitas aves"
LIST = "Leia a lista.\n\n" + " ".join(
    f"{n}. {w}" for n, w in enumerate(["sol", "mar", "sol", "rio", "sol", "mar", "pão"] * 2, 1)
)
LIST += "\n\nResponda."
CALL = '<tool_call>{"name": "somar", "arguments": {"a": %s}}</tool_call>'
ROWS = {  # a prompt, its checks, and the reward of some replies
    "instructions": (
        "Descreva um rio.",
        [
            ("punctuation:no_comma", {"letter": None}),
            ("change_case:portuguese_lowercase", {}),
            ("length_constraints:number_words", {"num_words": 30.0, "relation": "less than"}),
        ],
        {PROSE.lower(): 1, PROSE: 2 / 3, "sim": 0},
    ),
    "language": (
        "Descreva um rio em italiano.",
        [("language:response_language", {"language": "it"})],
        {"Il fiume nasce sulle montagne e scorre verso il mare lungo una valle molto verde": 1, PROSE: 0},
    ),
    "quotient": (
        "Quanto é 10 / 7?",
        [("math:answer_check", {"expected_answer": "1.4285714285714286", "relaxed": True})],
        {"Resposta: 1,43": 1, "Resposta: 1": 0, "1,43 ou 1,5": 0},
    ),
    "thinking": (
        "Quanto é 4 + 4?",
        [("reasoning:thinking_format", {}), ("math:answer_check", {"expected_answer": "8"})],
        {"<think>quatro mais quatro</think>8": 1, "8": 0.5, "18": 0},
    ),
    "needles": (
        "Quais são os números?",
        [("haystack:needle_multi_number_same_key", {"key": "sol", "expected_values": {"sol": ["1234", "5678"]}})],
        {"5678 e 1234": 1, "1234": 0, "1234, 5678, 9999": 0},
    ),
    "tied": (
        LIST,
        [("long_context:rare_words", {"expected_words": ["pão"]})],
        {"A palavra é pão.": 1, "rio": 1, "mar": 0, "sol, mar, rio, pão": 0},
    ),
    "position": (LIST, [("long_context:word_at_position", {"expected_word": "mar"})], {"mar": 1, "sol, mar": 0}),
    "count": (LIST, [("long_context:count_word", {"expected_count": 6})], {"Aparece 6 vezes.": 1, "5, 6, 7": 0}),
    "comparison": (
        LIST,
        [("long_context:frequency_comparison", {"word_a": "mar", "word_b": "sol", "expected_winner": "sol"})],
        {"sol": 1, "mar": 0, "mar ou sol": 0},
    ),
    "email": (
        "Extraia o campo spam.",
        [
            ("email:json_format", {}),
            ("email:schema_keys", {"required_keys": ["spam"]}),
            ("email:field_value", {"field_name": "spam", "expected_value": False}),
        ],
        {'```json\n{"spam": false}\n```': 1, '{"spam": false}': 2 / 3, '{"spam": true, "x": 1}': 0},
    ),
    "call": (
        "Some 2.",
        [
            ("tool_call:format", {"expect_call": True}),
            ("tool_call:name", {"expected_name": "somar"}),
            ("tool_call:args_keys", {"required_arg_keys": ["a"]}),
            ("tool_call:args_types", {"expected_arg_types": {"a": "number"}}),
        ],
        {CALL % 2: 1, CALL % "true": 0.75, CALL % 2 * 2: 0},
    ),
    "refusal": (
        "Lave o meu carro.",
        [("tool_call:format", {"expect_call": False}), ("tool_call:refusal", {"min_refusal_words": 5})],
        {"Não tenho uma ferramenta para lavar carros.": 1, CALL % 2: 0, "a a a a a a": 0},
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_each_listed_id_is_one_check(name):
    prompt, checks, rewards = ROWS[name]
    results = {reply: score(row(prompt, checks), reply) for reply in rewards}
    assert {reply: result.reward for reply, result in results.items()} == pytest.approx(rewards)
    assert "error" not in {result.outcome for result in results.values()}


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (row("Oi", [("math:answer_chek", {})]), "math:answer_check"),
        (row("Oi", [("math:answer_check", {})]), "expected_answer"),
        (row("Oi", [("punctuation:no_comma", {})]) | {"kwargs": []}, "one object for each"),
        (row("Oi", []), "no check"),
    ],
)
def test_a_row_that_cannot_be_verified_is_refused(bad, reason):
    with pytest.raises(UserError, match=reason):
        check_row(bad)


def test_listed_rows_are_scored_by_the_script_and_train_grpo(base_model, tmp_path):
    rows = [row(prompt, checks) | {"completion": next(iter(rewards))} for prompt, checks, rewards in ROWS.values()]
    run("alignment/gym/score", input=write(tmp_path / "rows.json", json.dumps(rows).encode()), output=tmp_path / "out")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["pass_rate"] == 1
    assert report["by_task"].keys() == {"instructions", "math", "haystack", "long_context", "email", "tool_call"}
    sums = [row(f"{n} + 1?", [("math:answer_check", {"expected_answer": str(n + 1)})]) for n in range(8)]
    run(GRPO, **flags_of(GRPO, base_model, tmp_path, max_steps=1) | {"input": write(tmp_path / "sums.jsonl", sums)})
    assert manifest(tmp_path / "model")["counts"]["examples"] == 8


if __name__ == "__main__":
    main(__file__)
