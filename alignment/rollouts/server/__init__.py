"""Code for the process of vLLM's server. It has this folder on its path, and may lack the project."""
