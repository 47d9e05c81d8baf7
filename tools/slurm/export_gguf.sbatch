#!/usr/bin/env bash
# A model as GGUF, checked in llama.cpp. It takes about 6 bytes of memory for each parameter.
#   sbatch tools/slurm/export_gguf.sbatch --model assistant --quantize Q4_K_M --output assistant.gguf
#SBATCH --job-name=export_gguf
#SBATCH --nodes=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=2:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task tools/export_gguf.py "$@"
