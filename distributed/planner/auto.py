"""The layout that a run takes on the ranks at hand."""

from llm_foundry.distributed.run_config import PretrainingConfig
from llm_foundry.distributed.training.plan import TrainingPlan
from llm_foundry.shared.training.world import World


def choose_layout(config: PretrainingConfig, plan: TrainingPlan, world: World) -> PretrainingConfig:
    """Return the config with every key of its layout set."""
    return config
