"""Which keys of [training] make another run."""

from dataclasses import fields

from llm_foundry.distributed.training_config import EXCLUDED_FROM_FINGERPRINT, EXCLUDED_FROM_RUN_NAME, TrainingConfig

from helpers import main

BEAR_ON_THE_WEIGHTS = """
per_device_train_batch_size gradient_accumulation_steps global_batch_tokens max_steps num_train_epochs seed
ignore_token_ids masking_prob router_z_loss_coef router_balance train_only lora optim learning_rate muon_learning_rate
base_width weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm lr_scheduler_type warmup_steps min_lr_rate
decay_ratio decay_steps decay_type bf16 tf32 fp8 fp8_min_features fp8_emulate
"""


def test_a_key_is_marked_unless_it_is_known_to_bear_on_the_weights():
    unmarked = {key.name for key in fields(TrainingConfig)} - {*EXCLUDED_FROM_FINGERPRINT, *EXCLUDED_FROM_RUN_NAME}
    assert unmarked == set(BEAR_ON_THE_WEIGHTS.split()), "Mark a new key in TrainingConfig, or else list it here."


if __name__ == "__main__":
    main(__file__)
