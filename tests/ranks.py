"""What each rank of `on_ranks` runs: several commands, one after another, in one process group.

Each job may name a hook below, which watches or disturbs the real code from the side.
"""

import ctypes
import gc
import json
import os
import signal
import sys
import threading
import weakref
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist

import helpers

helpers.use_this_checkout()
RANK = int(os.environ["RANK"])


def around_step(before):
    from llm_foundry.distributed.training.loop import Pretrainer

    step = Pretrainer.train_step

    def watched(trainer, number, batch, done):
        before(trainer, number, batch)
        return step(trainer, number, batch, done)

    return patch.object(Pretrainer, "train_step", watched)


def rows(notes):
    def note(trainer, number, batch):
        notes.setdefault("rows", []).extend(row for micro in batch.micro_batches for row in micro.input_ids.tolist())
        notes.setdefault("targets", []).append(batch.targets)

    return [around_step(note)]


def first_values(notes):
    """Note this rank's buffers and logits before the first step, and whether its head is tied at the last."""
    from llm_foundry.shared.training.world import reshard

    from training_helpers import packed

    @torch.no_grad()
    def note(trainer, number, batch):
        objective, model = trainer.objective, trainer.objective.model
        notes["tied"] = model.lm_head.weight is model.model.embed_tokens.weight
        if number == 1:
            notes["buffers"] = {name: buffer.tolist() for name, buffer in model.named_buffers()}
            notes["logits"] = objective(packed(torch.arange(8)), objective.compute_logits).tolist()
            reshard(objective)

    return [around_step(note)]


def signal_one_rank(notes):
    def send(trainer, number, batch):
        if number == notes["at"] and dist.get_world_size() - 1 == RANK:
            os.kill(os.getpid(), signal.SIGUSR1)

    return [around_step(send)]


def poison_one_rank(notes):
    from llm_foundry.distributed.modeling.objective import Objective

    loss = Objective.compute_fused_loss

    def poisoned(objective, batch):
        return loss(objective, batch) * (torch.nan if RANK == 1 and notes.get("step") in notes["at"] else 1)

    return [
        around_step(lambda _, number, __: notes.update(step=number)),
        patch.object(Objective, "compute_fused_loss", poisoned),
    ]


def explode_one_rank(notes):
    from llm_foundry.shared.training.world import reshard

    @torch.no_grad()
    def scale(trainer, number, batch):
        reshard(trainer.objective)
        if number == notes["at"] + 1 and RANK == 1:
            trainer.objective.model.model.norm.weight.to_local().mul_(1000)

    return [around_step(scale)]


def damage_newest(notes):
    from training_helpers import flip_bit

    if RANK == 0:
        flip_bit(max(Path(notes["checkpoint"]).glob("step-*")) / f"state/__{notes['at']}_0.distcp")
    dist.barrier()
    return []


def muon_work(notes):
    from llm_foundry.distributed.training import muon

    orthogonalise = muon.orthogonalise

    def noted(update):
        notes.setdefault("shapes", []).extend([list(update.shape[1:])] * len(update))
        return orthogonalise(update)

    return [patch.object(muon, "orthogonalise", noted)]


def collectives(notes):
    from llm_foundry.distributed.training.loop import Pretrainer
    from llm_foundry.tools.benchmarks.simulation import CollectiveCounter, StepCounts

    step, counts = Pretrainer.train_step, StepCounts()

    def counted(*arguments):
        with CollectiveCounter(counts):
            values = step(*arguments)
        notes["all_reduce"] = {"calls": counts.calls["all_reduce"], "bytes": counts.bytes["all_reduce"]}
        notes["calls"] = counts.calls
        return values

    return [patch.object(Pretrainer, "train_step", counted)]


def fake_card(notes):
    """Give the ranks cards of so many bytes, two to a node, and note the layout that each of them takes."""
    from llm_foundry.distributed.modeling.gpu_specs import GpuSpec
    from llm_foundry.distributed.planner import hardware

    def note(trainer, number, batch):
        layout = trainer.layout
        notes["layout"] = [
            layout.replicas,
            layout.shards,
            len(batch.micro_batches),
            trainer.training.count_recomputed(99),
        ]

    card = GpuSpec("Fake", 1, notes["at"][RANK] / 2**30, 100)
    return [
        patch.object(hardware, "read_card", lambda device: card),
        patch.object(hardware, "socket", SimpleNamespace(gethostname=lambda: f"node{RANK // 2}")),
        around_step(note),
    ]


def largest_pass(notes):
    from llm_foundry.distributed.modeling.objective import Objective

    forward = Objective.forward

    def noted(objective, batch, *rest):
        notes["rows"] = max(notes.get("rows", 0), len(batch.input_ids))
        return forward(objective, batch, *rest)

    return [patch.object(Objective, "forward", noted)]


def saved_values(notes):
    """Note how many values this rank hands over to be copied to the host."""
    import torch.distributed.checkpoint as dcp

    save = dcp.async_save

    def noted(tensors, **options):
        notes["saved"] = sum(tensor.numel() for tensor in tensors.values())
        return save(tensors, **options)

    return [patch.object(dcp, "async_save", noted)]


def leftovers(notes):
    """Note, as each phase's layout is chosen, how many earlier weights are alive and how many groups there are."""
    from llm_foundry.distributed.runs import driver

    choose, earlier = driver.choose_layout, weakref.WeakSet()

    def note(trainer, number, batch):
        from llm_foundry.distributed.parallel.shards import to_local

        tensors = [*trainer.optimizer._all, *trainer.optimizer.state().values()]
        earlier.update(to_local(tensor).untyped_storage() for tensor in tensors)

    def noted(*arguments):
        notes.setdefault("alive", []).append(len(earlier))
        notes.setdefault("groups", []).append(dist.get_pg_count())
        return choose(*arguments)

    return [around_step(note), patch.object(driver, "choose_layout", noted)]


def expert_rows(notes):
    from llm_foundry.distributed.modeling.experts import ExpertLayer

    apply, notes["rows"] = ExpertLayer._apply, 0

    def counted(layer, rows, *rest):
        notes["rows"] += len(rows)
        return apply(layer, rows, *rest)

    return [patch.object(ExpertLayer, "_apply", counted)]


def gathered_types(notes):
    from torchao.float8.float8_linear import Float8Linear

    forward = Float8Linear.forward

    def noted(layer, inputs):
        notes["gathered"] = sorted({*notes.get("gathered", ()), type(layer.weight).__name__})
        return forward(layer, inputs)

    return [patch.object(Float8Linear, "forward", noted)]


def memory(notes):
    """Note the bytes of training state, and how far resident memory rises while the model is built."""
    from llm_foundry.distributed.parallel.shards import to_local
    from llm_foundry.distributed.training import build
    from llm_foundry.distributed.training.optimizer import ShardedOptimizer
    from llm_foundry.distributed.training.parallelize import ParallelLayout

    build_objective, shard, step = build.build_objective, ParallelLayout.shard, ShardedOptimizer.step

    def status(key):
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0])

    def measured_build(*arguments):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or the model would fit, unseen, into what the last job freed
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = status("VmRSS")
        objective = build_objective(*arguments)
        notes.update(rise=status("VmHWM") - before, model=4 * objective.model.num_parameters())
        return objective

    def checked_shard(layout, objective):
        notes["meta"] = all(weight.is_meta for weight in objective.parameters())
        shard(layout, objective)

    def measured_step(optimizer, *arguments):
        tensors = [*optimizer._all, *(weight.grad for weight in optimizer._all), *optimizer.state().values()]
        notes["state"] = sum(
            to_local(tensor).untyped_storage().nbytes()
            for tensor in {to_local(t).untyped_storage().data_ptr(): t for t in tensors}.values()
        )
        return step(optimizer, *arguments)

    return [
        patch.object(build, "build_objective", measured_build),
        patch.object(ParallelLayout, "shard", checked_shard),
        patch.object(ShardedOptimizer, "step", measured_step),
    ]


def signal_aligning_rank(notes):
    from alignment_helpers import signalled

    return [signalled(notes["at"] if RANK == 1 else [])]


def signal_classifying_rank(notes):
    from llm_foundry.data.filters.classifier.fine_tuning import FineTuning

    def send(run, arguments, state, control, **_):
        if RANK == 1 and state.global_step == 2:
            os.kill(os.getpid(), signal.SIGUSR1)

    return [patch.object(FineTuning, "on_step_begin", send)]


def closed_groups(notes):
    """Destroy the job's process groups after it. Their threads poll, so dozens of jobs would starve the machine."""
    stack, new_group = ExitStack(), dist.new_group

    def closed_later(**options):
        stack.callback(dist.destroy_process_group, group := new_group(**options))
        return group

    return [stack, patch.object(dist, "new_group", closed_later)]


def aligning_shards(notes):
    """Note the share of the trained model's weights that this rank holds."""
    from llm_foundry.alignment.training.trainer_mixin import CheckpointingMixin

    save = CheckpointingMixin._save_step

    def noted(trainer, last):
        save(trainer, last)
        weights = list(trainer.model.parameters())
        held = sum(getattr(weight, "_local_tensor", weight).numel() for weight in weights)
        notes["share"] = held / sum(weight.numel() for weight in weights)

    return [patch.object(CheckpointingMixin, "_save_step", noted)]


def aligning_memory(notes):
    """Note how far this rank's private memory rises until the models are sharded, and stop there."""
    from llm_foundry.alignment.training import method, trainer_mixin
    from llm_foundry.shared.utils.errors import StoppedEarly

    build, shard, sharded = method.TrainingMethod.build_trainer, trainer_mixin.apply_fsdp, threading.Event()

    def resident():
        return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])

    def watch(before):
        while not sharded.wait(0.002):
            notes["rise"] = max(notes.get("rise", 0), resident() - before)

    def watched_build(own, *arguments):
        ctypes.CDLL(None).mallopt(-3, 1 << 15)  # M_MMAP_THRESHOLD: freed tensors go back, as a large model's do
        own.base.load(torch.bfloat16)  # for its imports
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        threading.Thread(target=watch, args=[resident()], daemon=True).start()
        return build(own, *arguments)

    def last_shard(*arguments):
        shard(*arguments)
        sharded.set()
        raise StoppedEarly("Sharded.")

    return [
        patch.object(method.TrainingMethod, "build_trainer", watched_build),
        patch.object(trainer_mixin, "apply_fsdp", last_shard),
    ]


def fake_meter(notes):
    from llm_foundry.shared.training import energy

    class Meter:
        reading = (2.0, 0.5)

        def __init__(self, tracking, gpus):
            notes["gpus"] = gpus

        def stop(self):
            pass

    return [
        patch.object(energy, "EnergyMeter", Meter),
        patch.object(energy, "get_gpu_uuid", lambda device: f"GPU-{RANK + 4}"),
    ]


if __name__ == "__main__":
    plan = Path(sys.argv[1])
    dist.init_process_group("gloo")
    outcomes = {}
    for name, job in json.loads(plan.read_text()).items():
        notes = job.get("notes", {})
        with ExitStack() as stack:
            for hook in ["closed_groups", *job.get("hooks", [])]:
                for change in globals()[hook](notes):
                    stack.enter_context(change)
            code, printed = helpers.call(job.get("script", helpers.TRAIN), **job["flags"])
        outcomes[name] = notes | {"code": code, "printed": printed}
        dist.barrier()
    plan.with_suffix(f".{RANK}").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
