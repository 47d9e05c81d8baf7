#!/usr/bin/env bash
# All checks: bash tools/test.sh [--full] [pytest's arguments]. --full adds the full-size forms of the tests.
set -euo pipefail
# shellcheck source=tools/shell/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/shell/venv.sh"

use_venv tests
cd "$FOUNDRY_ROOT"
unset PYTHONDONTWRITEBYTECODE # or each of the tests' processes would compile torch anew

# mypy and import-linter need the namespace as a real folder.
domains=(alignment data distributed evals merge shared synthetic tokenizer tools)
rm -rf build/typing
mkdir -p build/typing/llm_foundry
cp -R "${domains[@]}" build/typing/llm_foundry/

failed=()
check() {
    echo "== $1"
    "${@:2}" || failed+=("$1")
}

lint() {
    check "ruff check" ruff check .
    check "ruff format" ruff format --check .
    check shellcheck find "${domains[@]}" docs tests .ci .modules.sh -type f \
        \( -name '*.sh' -o -name '*.sbatch' -o -name foundry-job -o -path .ci/run \) -exec shellcheck -x {} +
    check import-linter env PYTHONPATH=build/typing lint-imports --no-cache
    check mypy env MYPYPATH=build/typing mypy -p llm_foundry
    ((${#failed[@]} == 0)) || { echo "== FAILED: ${failed[*]}" && return 1; }
}

# The linters run beside pytest. Their report follows pytest's, and can be read in build/lint.log before that.
lint >build/lint.log 2>&1 &
linters=$!
# The first time, compile the libraries in one process, and not in all workers at once. The real run reports errors.
[[ -d tests/__pycache__ ]] || python -m pytest --collect-only >/dev/null 2>&1 || true
# More workers than cores, since many tests wait for Slurm or for a server. tests/conftest.py sets the order.
workers=$(($(getconf _NPROCESSORS_ONLN) + 2))
check pytest python -m pytest --numprocesses "$workers" --maxprocesses 8 --dist loadgroup --no-loadscope-reorder \
    --durations 25 "$@"
wait "$linters" || failed+=(linters)
cat build/lint.log
((${#failed[@]} == 0)) || { echo "== FAILED: ${failed[*]}" && exit 1; }
echo "== All checks passed"
