"""What pretraining and post-training share: the driver, the process groups, trackers and divergence detection."""
