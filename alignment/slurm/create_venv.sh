#!/usr/bin/env bash
# Build the environment with TRL and vLLM, for GRPO, generation and evaluation. Run it from the repository's root, where
# the cluster's own builder runs. It takes that builder's options.
#   bash alignment/slurm/create_venv.sh
#   sbatch --partition=sgpu_short --account=ACCOUNT alignment/slurm/create_venv.sh
#SBATCH --job-name=create_venv
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=1:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH
exec bash foundry-job build "${LLM_FOUNDRY_CLUSTER-}" --vllm "$@"
