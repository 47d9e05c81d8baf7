"""Cluster profiles, resource requests, job files and Slurm commands."""
