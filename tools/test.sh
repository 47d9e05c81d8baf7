#!/usr/bin/env bash
# All checks: bash tools/test.sh [--full] [pytest's arguments]. --full adds the full-size forms of the tests.
set -euo pipefail
# shellcheck source=tools/shell/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/shell/venv.sh"

use_venv tests
cd "$FOUNDRY_ROOT"

# mypy and import-linter need the namespace as a real folder.
domains=(alignment data distributed evals merge shared synthetic tokenizer tools)
rm -rf build/typing
mkdir -p build/typing/llm_foundry
cp -R "${domains[@]}" build/typing/llm_foundry/

echo "== ruff"
ruff check .
ruff format --check .
echo "== mypy, beside import-linter and shellcheck"
MYPYPATH=build/typing mypy -p llm_foundry &
mypy=$!
PYTHONPATH=build/typing lint-imports --no-cache
find "${domains[@]}" docs tests .ci .modules.sh -type f \
    \( -name '*.sh' -o -name '*.sbatch' -o -name foundry-job -o -path .ci/run \) -exec shellcheck -x {} +
wait "$mypy"
echo "== pytest"
# One worker more than cores, since many tests wait for Slurm or for a server.
workers=$(($(getconf _NPROCESSORS_ONLN) + 1))
exec python -m pytest --numprocesses "$workers" --maxprocesses 8 --dist loadgroup "$@"
