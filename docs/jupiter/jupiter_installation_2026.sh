#!/usr/bin/env bash
# Build the environment on a JUPITER login node: bash docs/jupiter/jupiter_installation_2026.sh [--help]
exec bash "$(dirname -- "${BASH_SOURCE[0]}")/../../tools/shell/build_venv.sh" jupiter "$@"
