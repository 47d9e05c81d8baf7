#!/usr/bin/env bash
# Check the kernels and the speed on one card. With more, also the scaling over 1, 2, 4 and more of the job's nodes.
#   sbatch tools/slurm/gpu_check.sbatch --output gpu-report
#   sbatch --nodes=8 --gres=gpu:4 --cpus-per-task=64 --mem=256G --time=2:00:00 tools/slurm/gpu_check.sbatch --parts scaling
#SBATCH --job-name=gpu_check
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=0:45:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job ranks tools/benchmarks/gpu_check.py "$@"
