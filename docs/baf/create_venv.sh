#!/bin/bash -l
# Build the environment in a GPU job's /jwd, and archive it to $BUDDY: condor_submit create_venv.sub
# A login shell, because the site's /etc/profile sets $BUDDY.
exec bash "${LLM_FOUNDRY_ROOT:-$BUDDY/llm-foundry}/tools/shell/build_venv.sh" baf "$@"
