"""Post-training: SFT, DPO, reward models and GRPO. preprocessing/ encodes the examples, and training/ runs TRL."""
