"""Models and tokenizers in Hugging Face's format, for every domain.

`names` and `files` find a model and hash it. `loading` opens one and `saving` writes one, a tensor at a time, on
`weights` and `tensor_layout`. `checkpoints` has the trainers' checkpoints, and `hub` uploads.
"""
