# shellcheck shell=bash
# The body of every environment builder. Source it, then call `build_venv CLUSTER [OPTION...]`.
# What differs between clusters is in their profiles: torch, kernels, kernel_pins, reinstall, compile_jobs, cuda_architecture.
# shellcheck source=shared/shell/stack.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../../shared/shell/stack.sh"
# shellcheck source=tools/shell/venv.sh
source "$FOUNDRY_ROOT/tools/shell/venv.sh"

BUILD_EXTRAS=data,distributed,evals,merge,synth,tools,tracking,trl # all that the HOWTO and the recipes use
BUILD_USAGE="options: --extras LIST ($BUILD_EXTRAS),
--language LIST (such as ja,cy, or all), --vllm, --no-kernels, --overwrite, --dry-run"
# Exact, since beside other packages an open range resolves to a release that is years old. It must be one that TRL knows.
VLLM_PACKAGE=${LLM_FOUNDRY_VLLM:-vllm==0.34.0}
VLLM_TORCH_VERSION=2.14.0 VLLM_CUDA=13

step() {
    echo "+ $*" >&2
    [[ -n $dry_run ]] || "$@"
}

check_compiler() {
    local build=$1 release
    [[ ! -d ${CUDA_HOME-}/bin || -z ${CUDA_HOME-} ]] || foundry_put_first PATH "$CUDA_HOME/bin"
    release=$(nvcc --version 2>/dev/null | sed -n 's/.*release \([0-9]*\)\..*/\1/p') || true
    [[ -n $release ]] || fail "There is no nvcc to compile kernels with. Load CUDA, or pass --no-kernels."
    [[ $build == cu$release? ]] || fail "nvcc is CUDA $release, and torch would be $build. Set LLM_FOUNDRY_TORCH."
}

# A package that fails is added to `failed`, since the rest of the environment is of use without it.
install_kernel() {
    local package=$1 options=()
    # These import torch while they build.
    [[ ! $package =~ ^(flash-attn([=\<\>]|$)|causal-conv1d) ]] || options=(--no-build-isolation)
    step python -m pip install --constraint "$constraints" "${options[@]}" "$package" || failed+=("$package")
}

hold_versions() { printf '%s\n' "$@" >>"$constraints"; }

module_of() {
    case $1 in
    flash-attn-4*) echo flash_attn.cute ;;
    flash-attn*) echo flash_attn ;;
    flash-linear-attention*) echo fla ;;
    causal-conv1d*) echo causal_conv1d ;;
    torchao*) echo torchao ;;
    esac
}

install_kernels() {
    local package module pins
    # Kernels are installed one by one, so without these the last one could replace what an earlier one needs.
    IFS=' ' read -ra pins <<<"${FOUNDRY[kernel_pins]}"
    (($# == 0)) || step hold_versions "${pins[@]}" "${@/\[*\]/}"
    export MAX_JOBS=${FOUNDRY[compile_jobs]}
    if [[ -n ${FOUNDRY[cuda_architecture]} ]]; then
        export LLM_FOUNDRY_CUDA_ARCHITECTURE=${FOUNDRY[cuda_architecture]}
        export PYTORCH_NVCC=$FOUNDRY_ROOT/tools/shell/nvcc_for_one_architecture.sh
    fi
    for package in "$@"; do install_kernel "$package"; done
    for package in "$@"; do
        module=$(module_of "$package")
        [[ -z $module || " ${failed[*]} " == *" $package "* ]] || step python -c "import $module" || failed+=("$package")
    done
}

check_driver_for_vllm() {
    local driver
    driver=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\)\..*/\1/p') || true
    [[ -n ${LLM_FOUNDRY_VLLM-} ]] || ((${driver:-$VLLM_CUDA} >= VLLM_CUDA)) ||
        fail "$VLLM_PACKAGE is built for CUDA $VLLM_CUDA, and this driver stops at $driver." \
            "Name another of vLLM's wheels in LLM_FOUNDRY_VLLM, and its torch build in LLM_FOUNDRY_TORCH."
}

# Jobs look for the environment of their own stack, so one that is built for another would never be found.
check_stack_for_vllm() {
    [[ $1 != cpu || ${FOUNDRY[stacks]} != *' '* ]] ||
        fail "This node has the ${FOUNDRY[chosen_stack]} stack, which has no GPUs. Build it in a GPU job:" \
            "$(foundry_vllm_builder)"
}

check_home() {
    local home
    [[ ${FOUNDRY[small_home]} == yes ]] || return 0
    home=$(realpath -m -- "$HOME")
    [[ $(realpath -m -- "$1") != "$home"/* ]] || fail "$1 would fill your home folder, whose quota is small here." \
        "Clone the repository into a project's folder, or set 'venv' in ${FOUNDRY[personal]}."
    [[ -n ${FOUNDRY[workspace]} && $(realpath -m -- "${FOUNDRY[cache]:-$home}")/ != "$home"/* ]] ||
        fail "Caches would fill your home folder, whose quota is small here. Set 'workspace' in ${FOUNDRY[personal]}."
}

# vLLM's kernels need the torch that they were compiled with, so its pin decides, not the cluster's profile.
install_with_vllm() {
    [[ -z ${LLM_FOUNDRY_TORCH-} ]] || FOUNDRY_TORCH_VERSION=$VLLM_TORCH_VERSION step install_torch
    (cd "$FOUNDRY_ROOT" && step python -m pip install --quiet "$VLLM_PACKAGE" --editable ".[$1]")
    step python -m pip check
    step python -c 'from trl import GRPOTrainer; from vllm import LLM'
}

install_project() {
    step export LLM_FOUNDRY_TORCH="$build"
    step install_torch
    # Otherwise a later package could swap torch for a build that the driver cannot run.
    [[ -n $dry_run ]] || python -c 'import importlib.metadata as m; print("torch==" + m.version("torch"))' >"$constraints"
    (cd "$FOUNDRY_ROOT" && step python -m pip install --quiet --constraint "$constraints" --editable ".[$1]")
}

# Only datatrove's table knows which extras a language needs, so this comes after the project.
install_splitters() {
    local needed="the extras of $1" doctor=(python "$FOUNDRY_ROOT/tools/doctor.py" --language "$1") options=()
    [[ -n $dry_run ]] || needed=$("${doctor[@]}" --list-extras) || return
    [[ ! -f $constraints ]] || options=(--constraint "$constraints")
    [[ -z $needed ]] || step python -m pip install --quiet "${options[@]}" --editable "${FOUNDRY_ROOT}[$needed]" || return
    step "${doctor[@]}" --download-only && checked=(--language "$1")
}

make_fresh_venv() {
    local venv=$1 python
    if [[ -n $(ls -A "$venv" 2>/dev/null) && ! -f $venv/pyvenv.cfg ]]; then
        fail "$venv is in the way, and is no Python environment."
    fi
    python=$(find_python) || exit
    step "$python" -m venv --clear "$venv"
    [[ -n $dry_run ]] || foundry_activate "$venv"
}

build_venv() {
    local cluster=$1 extras='' languages='' variant='' dry_run='' overwrite='' with_kernels=yes
    local venv finished build constraints kernels=() reinstall failed=() checked=()
    shift
    while (($#)); do
        case $1 in
        --extras) extras=${2:?--extras needs a list} && shift ;;
        --language) languages+=${languages:+,}${2:?--language needs a list} && shift ;;
        --vllm) variant=-vllm with_kernels='' extras=${extras:-trl,evals,tracking} ;;
        --no-kernels) with_kernels= ;;
        --overwrite) overwrite=yes ;;
        --dry-run) dry_run=yes ;;
        -h | --help) echo "$BUILD_USAGE" && return ;;
        *) fail "Unknown option '$1'. The $BUILD_USAGE" ;;
        esac
        shift
    done
    extras=${extras:-$BUILD_EXTRAS}
    [[ -z $languages || ,$extras, == *,data,* ]] || extras+=,data

    foundry_read_settings "$cluster" || exit
    [[ ${FOUNDRY[offline]} == no || -z ${SLURM_JOB_ID-} ]] || fail "Compute nodes are offline. Run this on a login node."
    foundry_load_modules || exit
    foundry_deactivate # the new environment must come from the modules' Python
    foundry_report
    venv=$(foundry_venv_path)$variant finished=$venv/$FOUNDRY_STAMP build=$(foundry_of_stack torch)
    [[ -z ${FOUNDRY[venv_archive]} ]] || venv=${FOUNDRY[scratch]}/venv$variant finished=$(foundry_archive "$variant")
    [[ ! -e $finished || -n $overwrite ]] || fail "$finished exists, and jobs may be using it. Pass --overwrite."
    build=${LLM_FOUNDRY_TORCH:-$build} constraints=$venv/constraints.txt
    [[ -z $with_kernels || $build == cpu ]] || IFS=' ' read -ra kernels <<<"${FOUNDRY[kernels]}"
    [[ -n $dry_run ]] || ((${#kernels[@]} == 0)) || check_compiler "$build"
    [[ -z $variant ]] || { check_stack_for_vllm "$(foundry_of_stack torch)" && check_driver_for_vllm; }
    check_home "$venv"
    foundry_caches # pip's own, and those in which jobs will look for models
    ((${#FOUNDRY_CACHES[@]} == 0)) || export "${FOUNDRY_CACHES[@]}"

    make_fresh_venv "$venv"
    step python -m pip install --quiet --upgrade pip setuptools wheel packaging ninja
    IFS=' ' read -ra reinstall <<<"${FOUNDRY[reinstall]}"
    ((${#reinstall[@]} == 0)) || step python -m pip install --quiet --ignore-installed "${reinstall[@]}"
    if [[ -n $variant ]]; then install_with_vllm "$extras"; else install_project "$extras"; fi
    [[ -z $languages ]] || install_splitters "$languages" || failed+=("the word splitters of $languages")
    install_kernels "${kernels[@]}"
    step python -m pip list
    step python "$FOUNDRY_ROOT/tools/doctor.py" --cluster "$cluster" --extras "$extras" "${checked[@]}"

    [[ -n $dry_run ]] || echo "${FOUNDRY[build]}" >"$venv/$FOUNDRY_STAMP"
    if [[ -n ${FOUNDRY[venv_archive]} ]]; then
        step tar -czf "$finished.partial" -C "$venv" .
        step mv "$finished.partial" "$finished"
    fi
    if ((${#failed[@]})); then
        echo "error: $venv is ready, but without: ${failed[*]}. The reasons are above." >&2
        return 1
    fi
    [[ -n $dry_run ]] || echo "Built $venv" >&2
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
    set -eo pipefail
    build_venv "${@:-generic}"
fi
