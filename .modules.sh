# shellcheck shell=bash
# Load this cluster's modules and Python environment, and say which: source .modules.sh
# LLM_FOUNDRY_STACK=amd|intel overrides the stack. See docs/clusters.md.
# shellcheck source=shared/shell/stack.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/shared/shell/stack.sh" && foundry_load
