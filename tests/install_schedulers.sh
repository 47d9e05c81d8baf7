#!/usr/bin/env bash
# For the tests, install Slurm and Lmod from Debian, condor_submit and llama.cpp from conda-forge, and Chromium if it
# can. It needs root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if ! PATH=$PATH:/usr/sbin command -v slurmctld >/dev/null || [[ ! -d /usr/share/lmod ]]; then
    # The tests start daemons of their own, so the packages must not.
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy ]]; then
        trap 'rm -f $policy' EXIT
        printf '#!/bin/sh\nexit 101\n' >$policy
        chmod +x $policy
    fi
    export DEBIAN_FRONTEND=noninteractive
    apt-get -qq update
    apt-get -qq install --no-install-recommends iproute2 lmod munge slurm-client slurmctld slurmd >/dev/null
fi
if ! command -v chromium >/dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    (apt-get -qq update && apt-get -qq install --no-install-recommends chromium >/dev/null) ||
        echo "Chromium could not be installed, so the report's tests in a browser will be skipped." >&2
fi
if [[ ! -x build/htcondor/bin/condor_submit ]] && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/build/htcondor" --channel conda-forge htcondor
fi
if [[ ! -x build/llama.cpp/bin/llama-server ]] && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/build/llama.cpp" --channel conda-forge 'llama.cpp=*=cpu*'
fi
