"""Mixtures of experts and hybrids: the routers' losses, real ranks against one process, and exports."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from llm_foundry.distributed.dataloader.batches import MicroBatch, RankBatch
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.modeling.experts import ExpertLayer, _route
from llm_foundry.distributed.modeling.families import find_expert_layers
from llm_foundry.distributed.modeling.weights import iter_pretrained_weights
from llm_foundry.distributed.ops.grouped_mm import looped_mm
from llm_foundry.distributed.parallel.expert_parallel import ExpertDispatcher, estimate_ranks_per_token
from llm_foundry.distributed.parallel.permutation import Permutation
from llm_foundry.distributed.training.loop import Pretrainer, StepRunner, TrainState
from llm_foundry.distributed.training.optimizer import ShardedOptimizer
from llm_foundry.distributed.training.parallelize import ParallelLayout, check_expert_degree
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model, named_persistent_tensors
from llm_foundry.shared.utils.errors import UserError

from helpers import TRAIN, main, refused, run
from training_helpers import (
    KNOWN,
    LLAMA,
    WORLD,
    assert_same_run,
    build,
    gradients,
    history,
    metrics,
    on_ranks,
    packed,
    random_documents,
    run_flags,
    weights,
)

on_four_ranks = pytest.mark.xdist_group("experts")  # one worker, so that the ranks start only once
FSDP = {"strategy": "fsdp"}
COMPILED = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
FP8 = {"fp8_emulate": True, "fp8_min_features": 16}


def step_gradients(section, micro_rows, **settings):
    """Take one step on four rows with padding, and return the gradients and metrics."""
    objective, training = build(section, **settings), TrainingConfig(**settings)
    ids = torch.stack(random_documents(12, 12, 12, 12))
    real = torch.arange(12) < torch.tensor([[12], [3], [9], [7]])
    targets = ids.roll(-1, 1).masked_fill(~real, -100)
    parts = (tensor.split(micro_rows) for tensor in (ids, torch.arange(12).expand(4, -1), targets, real))
    batch = RankBatch([MicroBatch.from_tensors(*part) for part in zip(*parts, strict=True)], 31, 31)
    layout, found = ParallelLayout(ParallelConfig(), WORLD), []
    optimizer = ShardedOptimizer(objective.model, training, layout)
    optimizer.step = lambda *_: found.extend(weight.grad for weight in objective.parameters())
    values = StepRunner(training, 1, layout, objective, objective, optimizer).train_step(1, batch, TrainState())
    return objective.model, (ids, real, targets), found, values


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granitemoehybrid"])
@pytest.mark.parametrize(("micro_rows", "checkpointing"), [(4, False), (1, False), (3, True)])
def test_the_routers_losses_are_those_of_the_whole_batch(name, micro_rows, checkpointing):
    """The reference is transformers' balance loss, under autograd."""
    section = KNOWN[name] | {"initializer_range": 0.1, "router_aux_loss_coef": 0.5}
    settings = {"router_z_loss_coef": 0.1, "gradient_checkpointing": checkpointing}
    model, (ids, real, targets), found, values = step_gradients(section, micro_rows, **settings)
    ordinary = build_empty_model(build_model_config(section, 100, None), "cpu")
    ordinary.load_state_dict(model.state_dict())
    output = ordinary(input_ids=ids, use_cache=False, output_router_logits=True)
    balance = sum(load_balancing_loss_func((logits,), 8, 2, real) for logits in output.router_logits) / 2
    z = sum(logits[real.flatten()].logsumexp(1).square().mean() for logits in output.router_logits) / 2
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), targets.flatten())
    for key, expected in {"loss": loss, "balance_loss": balance, "router_z_loss": z}.items():
        torch.testing.assert_close(values[key], expected)
    for ours, expected in zip(found, gradients(loss + 0.5 * balance + 0.1 * z, ordinary), strict=True):
        torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)
    loads = [logits[real.flatten()].topk(2).indices.flatten().bincount(minlength=8) for logits in output.router_logits]
    assert values["expert_load"].tolist() == pytest.approx([load.max().item() / (31 * 2 / 8) for load in loads])
    assert values["unused_experts"] == sum((load == 0).sum() for load in loads)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled_experts_give_the_eager_gradients(backend):
    section, settings = KNOWN["qwen3_moe"] | {"initializer_range": 0.1}, {"router_z_loss_coef": 0.1}
    *_, expected, values = step_gradients(section, 2, **settings)
    *_, found, ours = step_gradients(section, 2, **settings, torch_compile=True, torch_compile_backend=backend)
    for key in ("loss", "balance_loss", "router_z_loss"):
        torch.testing.assert_close(ours[key], values[key])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_rows_are_copied_and_summed_for_the_keys_that_have_a_copy(backend):
    torch.compiler.reset()
    torch.manual_seed(0)
    for length in (30, 0, 1, 2, 7):
        keys, rows = torch.randint(5, (length, 3)), torch.randn(length, 16, requires_grad=True)
        sources = torch.cat([(keys == key).nonzero()[:, 0] for key in range(3)])
        permutation, factors = Permutation.from_keys(keys, backend, len(sources)), torch.randn(len(sources), 16)
        found = permutation.sum_copies(permutation.copy_rows(rows, rows.dtype) * factors, rows.dtype)
        expected = torch.zeros_like(rows).index_add(0, sources, rows[sources] * factors)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), rows) for each in (found, expected)))


def test_the_estimate_of_a_tokens_ranks_is_the_mean_over_all_choices():
    reached = [len(set(row)) for row in (torch.combinations(torch.arange(12), 4) // 3).tolist()]
    assert estimate_ranks_per_token(12, 4, 4) == pytest.approx(sum(reached) / len(reached))


def test_a_routers_product_is_done_once():
    objective = build(KNOWN["qwen3_moe"], use_grouped_mm=False)
    with FlopCounterMode(display=False) as counter:
        objective.compute_hidden(packed(*random_documents(16)))
    flops = {name.split("layers.0.")[-1]: sum(found.values()) for name, found in counter.get_flop_counts().items()}
    assert flops["mlp.gate"] == 16 * 2 * 32 * 8
    assert flops["mlp.experts"] == 16 * 2 * 2 * 3 * 32 * 24
    assert not any(count for name, count in flops.items() if name.endswith("lm_head"))


def test_a_router_may_return_its_logits_last():
    """As Granite's does in transformers 5.17."""
    logits = torch.randn(3, 8)
    shares, choices = logits.topk(2)

    class Router:
        def forward(self, hidden_states):
            return choices, shares, logits

    first, routed, _ = _route(Router(), None)
    assert first is choices and routed[0] is logits and routed[1] is shares


def test_layers_share_their_graphs_however_many_rows_arrive():
    objective, backend = build(KNOWN["qwen3_moe"]), CompileCounter()
    torch.compiler.reset()
    for arriving, (router, experts) in zip([(5, 1, 9), (40, 2)], find_expert_layers(objective.model), strict=True):
        layer = ExpertLayer(0, router, experts, objective.routing, looped_mm, ExpertDispatcher(None), backend)
        for rows in arriving:
            choices = torch.tensor([[0, 8]] * (rows - 1) + [[1, 2]])
            layer._apply(torch.randn(rows, 32), choices, torch.rand(rows, 2), rows + 1)
    assert backend.frame_count == 2  # the gate and the sum


@pytest.mark.parametrize("balance", ["exact", "previous_step"])
def test_the_balance_loss_evens_out_the_load(prepared, tmp_path, balance):
    """A loss that is logged but never trains the router would not."""
    for coef in (0.0, 0.5):
        model = KNOWN["qwen3_moe"] | {"router_aux_loss_coef": coef}
        run(TRAIN, **run_flags(prepared, tmp_path / str(coef), model, max_steps=30, router_balance=balance))
    without, balanced = (sum(metrics(tmp_path / coef, "balance_loss")[-5:]) / 5 for coef in ("0.0", "0.5"))
    assert balanced - 2 < (without - 2) / 3  # an even load gives the experts per token


def starved_model(prepared, folder):
    """A Mixtral whose routers never choose the last half of the experts, nor the second."""
    model = build_empty_model(build_model_config(KNOWN["mixtral"], 400, None), "cpu")
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1
        for layer in model.model.layers:
            layer.mlp.gate.weight[[1, 4, 5, 6, 7], 0] = -3
    for part in (model, AutoTokenizer.from_pretrained(prepared / "tok")):
        part.save_pretrained(folder)
    return {"name_or_path": str(folder)}


# By name: the run of one process that it must equal, its [parallel], and further [training] keys.
SMALL_FORM = {
    "degree-4-muon": ("qwen-muon", FSDP | {"expert": 4}, {"gradient_checkpointing": True}),
    "starved-4-adamw": ("starved-adamw", FSDP | {"expert": 4, "reshard_after_forward": False}, {}),
    "hybrid-hsdp": ("hybrid-muon", FSDP | {"expert": 2, "replicate": 2}, {}),
    "one-expert-each": ("four-experts", FSDP | {"expert": 4}, {}),
    "five-choices": ("qwen-five", FSDP | {"expert": 2}, {}),
    "cut-experts": ("granite-muon", FSDP, {}),
}
FULL_FORM = {
    "degree-2-adamw": ("qwen-adamw", FSDP | {"expert": 2}, {}),
    "degree-4-adamw": ("qwen-adamw", FSDP | {"expert": 4}, {}),
    "degree-2-muon": ("qwen-muon", FSDP | {"expert": 2}, {}),
    "starved-2-muon": ("starved-muon", FSDP | {"expert": 2}, {}),
    "starved-2-adamw": ("starved-adamw", FSDP | {"expert": 2}, {}),
    "starved-4-muon": ("starved-muon", FSDP | {"expert": 4}, {}),
    "ddp": ("qwen-muon", {}, {}),
    "offload": ("qwen-muon", FSDP | {"expert": 2, "cpu_offload": True, "prefetch_layers": 0}, {}),
    "compile": ("hybrid-muon", FSDP | {"expert": 2}, COMPILED | {"gradient_checkpointing": True}),
    "context-compile": ("qwen-five", FSDP | {"expert": 4, "context": 2}, COMPILED),
    "starved-compile": ("starved-adamw", FSDP | {"expert": 2}, COMPILED | {"gradient_checkpointing": True}),
}


@pytest.fixture(scope="module")
def runs(prepared, tmp_path_factory, full):
    root = tmp_path_factory.mktemp("experts")
    starved, routers = starved_model(prepared, root / "starved"), {"router_z_loss_coef": 1e-3}
    alone = {
        f"{name}-{optim}": {"model": model, "optim": optim, "max_steps": 20 if full else 8} | routers
        for name, model in (("qwen", KNOWN["qwen3_moe"]), ("starved", starved))
        for optim in ("adamw", "muon")
    }
    short = {"optim": "muon", "max_steps": 6} | routers
    alone["hybrid-muon"] = short | {"model": KNOWN["qwen3_5_moe_text"]}
    alone["granite-muon"] = short | {"model": KNOWN["granitemoehybrid"] | {"num_local_experts": 6}}
    alone["four-experts"] = short | {"model": KNOWN["mixtral"] | {"num_local_experts": 4}, "max_steps": 5}
    alone["qwen-five"] = short | {"model": KNOWN["qwen3_moe"] | {"num_experts_per_tok": 5}, "max_steps": 4}
    alone["lagging"] = short | {"model": KNOWN["qwen3_moe"], "router_balance": "previous_step", "max_steps": 10}
    alone["dense"] = {"model": LLAMA, "max_steps": 10, "optim": "muon"}

    def flags(name, like, parallel=None, rows=1, **more):
        settings = alone[like] | {"per_device_train_batch_size": rows, "global_batch_tokens": 8 * 32} | more
        given = run_flags(prepared, root / name, sections={"parallel": parallel or {}}, **settings)
        return given | {"config": given["config"].rename(root / name / f"{len(list((root / name).iterdir()))}.json")}

    for name in alone:
        run(TRAIN, **flags(name, name, rows=8))
    jobs = {
        name: {"flags": flags(name, like, parallel, **more), "hooks": ["expert_rows"]}
        for name, (like, parallel, more) in (SMALL_FORM | (FULL_FORM if full else {})).items()
    }
    for degree, step in ((4, 3), (2, 5), (1, 7)):
        moved = flags("moved", "lagging", FSDP | {"expert": degree})
        jobs[f"moved-{degree}"] = {"flags": moved, "hooks": ["signal_one_rank"], "notes": {"at": step}}
    fp8 = flags("fp8", "dense", FSDP, 2, fp8="tensorwise", **FP8)
    jobs["fp8-stopped"] = {"flags": fp8, "hooks": ["signal_one_rank"], "notes": {"at": 5}}
    jobs["fp8"] = {"flags": fp8, "hooks": ["gathered_types"]}
    outcomes = on_ranks(4, root, jobs)
    assert not {name: ranks[0]["printed"] for name, ranks in outcomes.items() if any(rank["code"] for rank in ranks)}
    assert "step-00000007" in run(TRAIN, **flags("moved", "lagging"))
    return root, outcomes


@on_four_ranks
@pytest.mark.parametrize("name", [*SMALL_FORM, *(pytest.param(name, marks=pytest.mark.full) for name in FULL_FORM)])
def test_spread_experts_give_the_run_of_one_process(runs, name):
    """The one process takes each batch in one pass, and the ranks in two."""
    (root, outcomes), like = runs, (SMALL_FORM | FULL_FORM)[name][0]
    assert_same_run(root / name, root / like)
    for key in ("balance_loss", "router_z_loss", "expert_load_max"):
        assert metrics(root / name, key) == pytest.approx(metrics(root / like, key), rel=1e-4)
    if name.startswith("starved"):
        assert min(metrics(root / name, "unused_experts")) >= 2 * 5
        assert (outcomes[name][0]["rows"] > 0, outcomes[name][3]["rows"]) == (True, 0)


@on_four_ranks
def test_a_run_moves_through_the_degrees_4_2_and_1_to_one_process(runs):
    root, outcomes = runs
    assert "step-00000003" in outcomes["moved-2"][0]["printed"]
    assert "the experts over 2 ranks" in outcomes["moved-2"][0]["printed"]
    assert_same_run(root / "moved", root / "lagging")


@on_four_ranks
def test_weights_are_gathered_in_fp8_and_stored_in_float32(runs):
    root, outcomes = runs
    assert "14 layers" in outcomes["fp8"][0]["printed"]
    assert "step-00000005" in outcomes["fp8"][0]["printed"]
    assert "Float8TrainingTensor" in outcomes["fp8"][0]["gathered"]
    assert metrics(root / "dense") != metrics(root / "fp8") == pytest.approx(metrics(root / "dense"), abs=0.02)
    assert {value.dtype for value in weights(root / "fp8").values()} == {torch.float32}


@pytest.mark.parametrize("name", KNOWN)
def test_the_exported_model_gives_the_trainers_logits_and_loads_back_piece_by_piece(
    prepared, tmp_path, monkeypatch, name
):
    seen, step = [], Pretrainer.train_step
    monkeypatch.setattr(Pretrainer, "train_step", lambda trainer, *rest: seen.append(trainer) or step(trainer, *rest))
    settings = {"max_steps": 2, "warmup_steps": 0, "lr_scheduler_type": "constant", "learning_rate": 0.03}
    run(TRAIN, **run_flags(prepared, tmp_path, KNOWN[name], **settings) | {"validation": None})
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    documents, objective = random_documents(9, 70), seen[0].objective.eval()
    objective.patches.redo()  # the run has put back the stock code
    expected = torch.cat([exported(input_ids=ids[None]).logits for ids in documents], 1)
    torch.testing.assert_close(objective.compute_logits(packed(*documents)), expected, atol=1e-4, rtol=1e-4)
    monkeypatch.setattr(type(exported), "from_pretrained", None)  # it would hold the whole model
    loaded = dict(iter_pretrained_weights(exported.config, str(tmp_path / "model")))
    torch.testing.assert_close(loaded, named_persistent_tensors(objective.model), atol=0, rtol=0)


def test_the_balance_coefficient_may_change_on_a_restart(prepared, tmp_path):
    run(TRAIN, **run_flags(prepared, tmp_path, KNOWN["mixtral"], max_steps=2))
    changed = KNOWN["mixtral"] | {"router_aux_loss_coef": 0.3}
    assert "router_aux_loss_coef" in run(TRAIN, **run_flags(prepared, tmp_path, changed, max_steps=3))
    assert len(history(tmp_path)) == 3


def test_a_step_with_nan_scores_leaves_the_load_that_the_next_is_balanced_against():
    objective = build(KNOWN["mixtral"], router_balance="previous_step")
    routing, batch, loads = objective.routing, packed(*random_documents(16)), []
    for _ in range(2):
        routing.begin_step(16, [batch], objective)
        objective(batch)
        routing.before_backward()
        routing.end_step()
        loads.append(routing.load.clone())
        objective.model.get_input_embeddings().weight.data.fill_(torch.nan)
    assert loads[0].sum(1).tolist() == [2, 2]
    assert torch.equal(*loads)


def test_a_quantised_model_is_refused(prepared, tmp_path):
    config = build_model_config(KNOWN["qwen3_moe"], 400, None)
    config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained(tmp_path / "small")
    flags = run_flags(prepared, tmp_path, {"name_or_path": str(tmp_path / "small")})
    assert "is quantised" in refused(TRAIN, **flags)


def test_degrees_that_do_not_fit_are_refused(prepared, tmp_path):
    assert 'need strategy = "fsdp"' in refused(
        TRAIN, **run_flags(prepared, tmp_path, sections={"parallel": {"strategy": "ddp", "expert": 2}})
    )
    with pytest.raises(UserError, match="must divide a replica's ranks"):
        ParallelConfig("fsdp", replicate=2, expert=4).get_mesh_shape(4)
    for name, shards, degree, message in (
        ("llama", 2, 2, "has no experts"),
        ("mixtral", 3, 3, "must divide the number of experts"),
        ("mixtral", 10, 2, "cannot be shared evenly by 5"),
    ):
        with pytest.raises(UserError, match=message):
            check_expert_degree(build_empty_model(build_model_config(KNOWN[name], 100, None)), shards, degree)


if __name__ == "__main__":
    main(__file__)
