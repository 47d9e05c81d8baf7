"""The model of pretraining: its config, initial weights, kernels and loss."""
