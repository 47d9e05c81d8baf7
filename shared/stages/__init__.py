"""The life of a stage's output: fingerprint, lock, status, manifest."""
