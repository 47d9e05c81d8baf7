"""A library that has lost a private name which the trainers need is refused before any step."""

import inspect

import pytest
import transformers
import trl

from llm_foundry.alignment.methods.dpo import DpoMethod
from llm_foundry.alignment.methods.grpo import GrpoMethod
from llm_foundry.alignment.methods.reward import RewardMethod
from llm_foundry.alignment.methods.sft import SftMethod
from llm_foundry.alignment.training.trainer_mixin import CheckpointingMixin

from alignment_helpers import GRPO, SFT, TRAINERS, flags_of, foreign_model
from helpers import TRAIN, main, refused, run
from training_helpers import metrics, run_flags, saved


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return foreign_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("method", [SftMethod, DpoMethod, RewardMethod, GrpoMethod])
def test_every_overridden_private_method_is_checked(method):
    ours = method.trainer_class
    inherited = {name for name in dir(ours.__bases__[-1]) if name.startswith("_") and not name.endswith("__")}
    overridden = {
        name for name, each in (vars(CheckpointingMixin) | vars(ours)).items() if inspect.isfunction(each)
    } & inherited
    assert {"_maybe_log_save_evaluate"} < overridden <= set(ours.library_methods)


@pytest.mark.parametrize("script", TRAINERS)
def test_a_renamed_method_is_refused_before_the_input_is_read(script, model, tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_maybe_log_save_evaluate")
    assert "_maybe_log_save_evaluate" in refused(script, **flags_of(script, model, tmp_path))
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("script", "kind", "name"),
    [(SFT, "SFTTrainer", "_total_train_tokens"), (GRPO, "GRPOTrainer", "_last_world_entropy")],
)
def test_a_renamed_counter_is_refused_before_the_first_step(script, kind, name, model, tmp_path, monkeypatch):
    construct = getattr(trl, kind).__init__
    monkeypatch.setattr(
        getattr(trl, kind), "__init__", lambda self, **named: construct(self, **named) or delattr(self, name)
    )
    monkeypatch.setattr(CheckpointingMixin, "training_step", None)
    assert f"trl has no {kind}.{name}" in refused(script, **flags_of(script, model, tmp_path))


def test_pretraining_refuses_a_model_without_its_initialiser(prepared, tmp_path, monkeypatch):
    from llm_foundry.distributed.modeling import weights

    build = weights.build_empty_model

    def renamed(*arguments):
        model = build(*arguments)
        for kind in type(model).__mro__:
            if "_init_weights" in vars(kind):
                monkeypatch.delattr(kind, "_init_weights")
        return model

    monkeypatch.setattr(weights, "build_empty_model", renamed)
    assert "_init_weights" in refused(TRAIN, **run_flags(prepared, tmp_path))
    assert saved(tmp_path) == []


def test_a_trackio_that_could_ask_the_hub_for_a_user_name_is_left_out(prepared, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))
    monkeypatch.delattr("trackio.Run._get_username")
    sections = {"tracking": {"report_to": "trackio", "offline": True}}
    assert "has no Run._get_username" in run(TRAIN, **run_flags(prepared, tmp_path, sections=sections, max_steps=2))
    assert len(metrics(tmp_path)) == 2


if __name__ == "__main__":
    main(__file__)
