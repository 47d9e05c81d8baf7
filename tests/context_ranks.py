"""What each rank runs to compare a pass under context parallelism with one process."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import helpers

helpers.use_this_checkout()


def compare_with_one_process(world, section):
    """Return the largest differences from one process, and what editing a document changes in it and outside it."""
    from llm_foundry.distributed.modeling.architecture import build_model_config
    from llm_foundry.distributed.modeling.checks import verify_model
    from llm_foundry.distributed.training.build import build_objective
    from llm_foundry.distributed.training.parallelize import ParallelLayout
    from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig

    from training_helpers import build, gradients, packed, random_documents

    section = section | {"initializer_range": 0.2}
    layout = ParallelLayout(ParallelConfig(context=world.size), world)
    shared = build_objective(build_model_config(section, 100, None), TrainingConfig(seed=0), layout, None)
    verify_model(shared, world, 20, packed_data=True)
    # 3 rows of 20. The cuts are at 30, or at 15, 30 and 45, each inside a document.
    documents, alone = list(random_documents(3, 17, 2, 14, 4, 9, 1, 10)), build(section)
    batch = packed(*documents, rows=3)
    edited = packed(*documents[:3], (documents[3] + 1) % 100, *documents[4:], rows=3)
    with torch.no_grad():
        logits, other = (shared.context.gather(shared(each, shared.compute_logits))[0] for each in (batch, edited))
        expected = alone(batch, alone.compute_logits).flatten(0, 1)
    changes = (logits - other).abs().amax(1)
    for objective in (shared, alone):
        if objective.routing:  # whose gradient is scaled for an average over the ranks
            objective.routing.begin_step(60 * (world.size if objective.context else 1), [], None)
    ours, theirs = (torch.cat([grad.flatten() for grad in gradients(each(batch), each)]) for each in (shared, alone))
    dist.all_reduce(ours)
    return {
        "logits": float((logits - expected).norm() / expected.norm()),
        "gradients": float((ours - theirs).norm() / theirs.norm()),
        "inside": float(changes[22:36].min()),
        "outside": float(torch.cat([changes[:22], changes[36:]]).max()),
    }


if __name__ == "__main__":
    from llm_foundry.shared.training.world import init_world

    with init_world(True, 300) as world:
        found = {name: compare_with_one_process(world, model) for name, model in json.loads(sys.argv[2]).items()}
        if world.is_main:
            Path(sys.argv[1]).write_text(json.dumps(found))
