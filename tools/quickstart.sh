#!/usr/bin/env bash
# From raw text to a small trained model: bash tools/quickstart.sh [INPUT...] [--language L] [--help]
set -euo pipefail
# shellcheck source=tools/shell/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/shell/venv.sh"

use_venv data,tokenizer,distributed
exec python "$FOUNDRY_ROOT/tools/quickstart.py" "$@"
