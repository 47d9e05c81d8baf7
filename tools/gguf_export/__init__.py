"""Exporting a model to GGUF, and checking the file in llama.cpp."""
