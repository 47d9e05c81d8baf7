"""Finding, identifying, reading and writing models, tokenizers and checkpoints."""
