#!/bin/bash -l
# What the submit files run: job.sh JOB_ID task|ranks SCRIPT [ARGUMENT...]. Relative paths start at the checkout.
# A login shell, because the site's /etc/profile sets $BUDDY.
export LLM_FOUNDRY_CLUSTER=baf
cd "${LLM_FOUNDRY_ROOT:-$BUDDY/llm-foundry}" || exit
exec bash shared/shell/condor-job.sh "$@"
