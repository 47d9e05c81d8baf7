"""A mixture of experts trains its routers under a balance loss, or keeps them as they are.

TRL adds the loss where the model's config has a coefficient for it, except to a reward model. Families such as
DeepSeek's have none: pretraining balanced them with a bias, which post-training does not update.
"""

import re
from typing import Any

from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ROUTER = re.compile(r"\.(router|gate)\.")


def lacks_balance_loss(config: Any, training: dict[str, Any], is_reward_model: bool) -> bool:
    """Tell whether experts would train unbalanced. A coefficient that the user gives, even 0, is their choice."""
    config = config.get_text_config()
    counts = [getattr(part, key, None) for part in (config, getattr(config, "ffn_config", None)) for key in _COUNTS]
    if all(count in (None, 0, 1) for count in counts) or "router_aux_loss_coef" in training:
        return False
    coefficient = getattr(config, "router_aux_loss_coef", 0)
    return is_reward_model or not (hasattr(config, "output_router_logits") and coefficient)


def freeze_routers(model: Any) -> None:
    weights = dict(model.named_parameters())
    routers = [weight for name, weight in weights.items() if _ROUTER.search(name)]
    if not routers and any("expert" in name for name in weights):
        raise UserError(
            f"The experts of {model.config.model_type} get no balance loss, and their routers are not known, so they "
            "cannot be frozen. Give [lora] target_modules of attention alone, and training.router_aux_loss_coef=0."
        )
    log.info("The experts get no balance loss, so their routers are frozen.")
    for weight in routers:
        weight.requires_grad_(False)
