#!/usr/bin/env bash
# nvcc, without the -gencode options for other architectures than $LLM_FOUNDRY_CUDA_ARCHITECTURE.
# causal-conv1d ignores TORCH_CUDA_ARCH_LIST, and compiling for all of its own exhausts a login node's memory.
set -euo pipefail

kept=()
while (($#)); do
    if [[ $1 == -gencode && $2 != *compute_"$LLM_FOUNDRY_CUDA_ARCHITECTURE"* ]]; then
        shift
    elif [[ $1 != -gencode=* || $1 == *compute_"$LLM_FOUNDRY_CUDA_ARCHITECTURE"* ]]; then
        kept+=("$1")
    fi
    shift
done
exec nvcc "${kept[@]}"
