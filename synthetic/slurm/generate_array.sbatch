#!/usr/bin/env bash
# Generation as a job array. This small job checks the input, and submits tasks that each start a server on a free port.
#   sbatch synthetic/slurm/generate_array.sbatch --tasks 16 --gpus 4 --time 8h --input texts --output OUT --model M ...
# The flags after the template are for one task. The other scripts do the same with --executor slurm.
#SBATCH --job-name=generate_array
#SBATCH --nodes=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=8G
#SBATCH --time=4:00:00
#SBATCH --output=slurm-%x-%j.out

PATH=$PWD/shared/shell/bin:$PATH # outside the repository's root, first: source .modules.sh
exec bash foundry-job task synthetic/generate.py --executor slurm --no-wait --tasks 4 "$@"
