"""train.py --limit-epochs: shortens a run that would read its text so often that it overfits."""

import math
from dataclasses import replace

from llm_foundry.distributed.modeling.architecture import build_config_without_tokenizer
from llm_foundry.distributed.modeling.flops import count_active_parameters
from llm_foundry.distributed.planner.rules import get_max_epochs
from llm_foundry.distributed.run_config import PretrainingConfig
from llm_foundry.distributed.training.batch_size import plan_batch_rows
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.tokens.dataset import TokenDataset, get_max_length
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

_SLACK = 1.1  # plan.py's own runs end at the same limit, rounded up
_ADVICE = "plan.py --gpu-hours chooses a model, batch and weight decay that suit so little text."


def limit_epochs(config: PretrainingConfig, datasets: list[TokenDataset], ranks: int) -> PretrainingConfig:
    """Lower training.max_steps to plan.py's most epochs. The warmup and the decay shrink with it."""
    training, seq_len = config.training, get_max_length(datasets)
    if not training.max_steps:
        return config
    architecture = build_config_without_tokenizer(config.model, datasets[0].manifest["tokenizer"]["vocab_size"])
    packed = [len(each) * each.tokens_per_row for each in datasets]
    unique = sum(each.unique_tokens or own for each, own in zip(datasets, packed, strict=True))
    epochs = get_max_epochs(count_active_parameters(build_empty_model(architecture)), unique)
    rows = (training.global_batch_tokens or 0) // seq_len or plan_batch_rows(config, seq_len, ranks, None, False)
    steps = math.ceil(epochs * unique / sum(packed) * sum(map(len, datasets)) / rows)
    if training.max_steps <= _SLACK * steps:
        return config
    found = f"{training.max_steps:,} steps would overfit {unique:,.0f} unique tokens"
    if not training.global_batch_tokens:  # the run's length would change with the number of ranks
        raise UserError(f"{found}. Take at most {steps:,}, or set training.global_batch_tokens. {_ADVICE}")
    log.warning(f"{found}, so the run has {steps:,}, which are {epochs:.3g} epochs. {_ADVICE}")
    share = steps / training.max_steps
    warmup = max(math.ceil(share * training.warmup_steps), min(training.warmup_steps, steps // 10))
    decay = training.decay_steps and math.ceil(share * training.decay_steps)
    return replace(config, training=replace(training, max_steps=steps, warmup_steps=warmup, decay_steps=decay))
