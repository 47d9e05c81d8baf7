# shellcheck shell=bash
# Which cluster this is, and its settings. Source this file and call `foundry_read_settings [CLUSTER]`, which fills
# the array FOUNDRY. Run as a program, it prints them for Python, so that both see the same.
#
# It is bash because it runs before any Python is loaded. Settings are parsed and never executed.

FOUNDRY_ROOT=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)
declare -gA FOUNDRY=()

foundry_error() {
    echo "error: $*" >&2
    return 2
}

foundry_warn() { echo "warning: $*" >&2; }

# Replace ~ and the variables that are set, into REPLY.
_foundry_expand() {
    local rest=$1 name
    REPLY=
    if [[ $rest == \~ || $rest == \~/* ]]; then REPLY=${HOME-} rest=${rest:1}; fi
    while [[ $rest =~ ^([^$]*)(\$\{([A-Za-z_][A-Za-z0-9_]*)\}|\$([A-Za-z_][A-Za-z0-9_]*))(.*)$ ]]; do
        name=${BASH_REMATCH[3]}${BASH_REMATCH[4]}
        REPLY+=${BASH_REMATCH[1]}${!name-${BASH_REMATCH[2]}}
        rest=${BASH_REMATCH[5]}
    done
    REPLY+=$rest
}

_foundry_as_utf8() {
    local LC_ALL=C mark
    IFS= read -r -n 2 mark <"$1" || true
    case $mark in
    $'\xff\xfe' | $'\xfe\xff') iconv -f UTF-16 -t UTF-8 <"$1" ;;
    *) cat <"$1" ;;
    esac
}

# Add a file's `key = value` lines to FOUNDRY. Only the first file may bring new keys.
_foundry_read_file() {
    # As bytes: in a UTF-8 locale, a Windows-1252 letter at a line's end would swallow the next line.
    local LC_ALL=C file=$1 known=${#FOUNDRY[@]} number=0 text line key value REPLY
    local assignment='^[[:space:]]*([A-Za-z0-9_.-]+)[[:space:]]*=[[:space:]]*(.*)$'
    local quoted="^(\"([^\"]*)\"|'([^']*)')[[:space:]]*(#.*)?$"
    [[ -f $file && -r $file ]] || foundry_error "$file: no such file." || return
    text=$(_foundry_as_utf8 "$file") || foundry_error "$file cannot be read. Save it in UTF-8." || return
    while IFS= read -r line || [[ -n $line ]]; do
        number=$((number + 1)) line=${line#$'\xef\xbb\xbf'} line=${line%$'\r'} line=${line//$'\xc2\xa0'/ }
        [[ $line == *$'\r'* || ! $line =~ ^[[:space:]]*(#|$) ]] || continue
        [[ $line != *$'\r'* && $line =~ $assignment ]] ||
            foundry_error "$file, line $number: write 'key = value', one to a line, in UTF-8." || return
        key=${BASH_REMATCH[1]} value=${BASH_REMATCH[2]}
        if [[ $value =~ $quoted ]]; then
            value=${BASH_REMATCH[2]}${BASH_REMATCH[3]}
        else
            value=" $value" value=${value%%[[:space:]]#*} value=${value# }
            value=${value%"${value##*[![:space:]]}"}
        fi
        [[ $value != *[![:ascii:]]* ]] || iconv -f UTF-8 -t UTF-8 <<<"$value" &>/dev/null ||
            foundry_error "$file, line $number: this is not UTF-8. Save the file as UTF-8." || return
        if [[ ${key,,} == partition.* ]]; then
            key=partition.${key#*.}
        else
            key=${key,,} key=${key//-/_}
            ((known == 0)) || [[ -n ${FOUNDRY[$key]+set} ]] ||
                foundry_error "$file, line $number: unknown setting '$key'. shared/clusters/generic.conf lists them." ||
                return
        fi
        _foundry_expand "$value"
        FOUNDRY[$key]=$REPLY
    done < <(printf %s "$text")
}

_foundry_layers() {
    local personal=${LLM_FOUNDRY_PERSONAL:-$FOUNDRY_ROOT/personal.conf} key name
    FOUNDRY=()
    _foundry_read_file "$FOUNDRY_ROOT/shared/clusters/generic.conf" || return
    [[ -z $1 ]] || _foundry_read_file "$1" || return
    [[ ! -f $personal ]] || _foundry_read_file "$personal" || return
    for key in "${!FOUNDRY[@]}"; do
        name=LLM_FOUNDRY_${key^^}
        if [[ $key != *.* && -n ${!name-} ]]; then FOUNDRY[$key]=${!name}; fi
    done
    for key in needs_account needs_container offline requeue whole_nodes small_home venv_first_on_pythonpath; do
        case ${FOUNDRY[$key],,} in
        yes | true | on | 1) FOUNDRY[$key]=yes ;;
        no | false | off | 0) FOUNDRY[$key]=no ;;
        *) foundry_error "The setting $key is yes or no, not '${FOUNDRY[$key]}'." || return ;;
        esac
    done
    for key in max_array_size max_requeues save_minutes threads compile_jobs test_gpus; do
        [[ ${FOUNDRY[$key]} =~ ^(0|[1-9][0-9]*)?$ ]] ||
            foundry_error "The setting $key is a whole number, not '${FOUNDRY[$key]}'." || return
    done
    FOUNDRY[personal]=$personal
}

# Tell whether TEXT holds one of the WORDS, in any letter case.
foundry_holds_word() {
    local text=${1,,} word words
    IFS=' ' read -ra words <<<"${2,,}"
    for word in "${words[@]}"; do
        if [[ $text == *"$word"* ]]; then return 0; fi
    done
    return 1
}

# Set `cluster` and `reason`, or leave them for an unknown cluster.
_foundry_detect() {
    local file name host names=() partition=${SLURM_JOB_PARTITION-} slurm_name=${SLURM_CLUSTER_NAME-}
    local -A partitions hosts lists_partition
    while IFS= read -r file; do
        name=${file##*/} name=${name%.conf}
        FOUNDRY=()
        _foundry_read_file "$file" || return
        partitions[$name]=${FOUNDRY[match_partition]-} hosts[$name]=${FOUNDRY[match_host]-}
        lists_partition[$name]=${FOUNDRY[partition.$partition]+yes}
        names+=("${FOUNDRY[match_order]:-50} $name")
    done < <(find "$FOUNDRY_ROOT/shared/clusters/" -name '[!.]*.conf' ! -name generic.conf)
    mapfile -t names < <(printf '%s\n' "${names[@]}" | sort -n | cut -d ' ' -f 2-)

    # Many sites have "gpu" in a partition's name, so one with a profile under its own name comes first.
    name=${slurm_name,,}
    if [[ -n $name && -z ${partitions[$name]-none} ]]; then
        cluster=$name reason="SLURM_CLUSTER_NAME is $slurm_name"
        return
    fi
    host=$(hostname -f 2>/dev/null) || host=$HOSTNAME
    for name in "${names[@]}"; do
        foundry_holds_word "$partition" "${partitions[$name]}" || continue
        # Where Slurm has another name for the site, a word of the partition's name is not enough.
        if [[ -z $slurm_name || -n ${lists_partition[$name]} ]] ||
            foundry_holds_word "$slurm_name $host" "$name ${hosts[$name]}"; then
            cluster=$name reason="the partition is $partition"
            return
        fi
    done
    for name in "${names[@]}"; do
        if foundry_holds_word "$slurm_name" "$name"; then
            cluster=$name reason="SLURM_CLUSTER_NAME is $slurm_name"
            return
        elif [[ -z $slurm_name ]] && foundry_holds_word "$host" "${hosts[$name]}"; then
            cluster=$name reason="the host is $host"
            return
        fi
    done
}

# The choice is not exported: jobs inherit the environment, and each must choose for its own nodes.
_foundry_choose_stack() {
    local forced=${FOUNDRY[stack],,} stacks=${FOUNDRY[stacks]} partition=${SLURM_JOB_PARTITION-} stack reason
    [[ $forced =~ ^(amd|intel|)$ ]] ||
        foundry_error "LLM_FOUNDRY_STACK is amd or intel, not '${FOUNDRY[stack]}'." || return
    if [[ -z $stacks ]]; then
        stack=single reason="this cluster has only one"
    elif [[ -n $forced ]]; then
        foundry_holds_word "$stacks" "$forced" ||
            foundry_error "No $forced stack is known here (${FOUNDRY[reason]}). Set LLM_FOUNDRY_CLUSTER." || return
        stack=$forced reason="LLM_FOUNDRY_STACK forces it"
    elif foundry_holds_word "$partition" "${FOUNDRY[amd_partitions]}"; then
        stack=amd reason="the partition is $partition"
    elif [[ -z $partition && $stacks == *amd* && $(lscpu 2>/dev/null) == *AuthenticAMD* ]]; then
        stack=amd reason="this node's CPUs are AMD's" # on which the Intel stack's programs die of SIGILL
    else
        stack=${stacks%% *} reason="the default${partition:+ for the partition $partition}"
    fi
    FOUNDRY[chosen_stack]=$stack FOUNDRY[stack_reason]=$reason FOUNDRY[build]=${FOUNDRY[name]}-$stack
}

# FOUNDRY also gets `name`, `reason`, `known`, `personal`, `chosen_stack`, `stack_reason` and `build`.
foundry_read_settings() {
    local cluster=${1-} reason="it was named" profile known=yes names
    if [[ -z $cluster ]]; then
        _foundry_layers "" || return
        cluster=${FOUNDRY[cluster]} reason="the setting 'cluster' names it"
    fi
    [[ -n $cluster ]] || _foundry_detect || return
    [[ -n $cluster ]] || cluster=generic reason="no profile matches this machine" known=no
    if [[ $cluster == */* || ${cluster,,} == *.conf ]]; then
        cluster=$(realpath -m -- "$cluster") profile=$cluster
    else
        cluster=${cluster,,} profile=$FOUNDRY_ROOT/shared/clusters/$cluster.conf
        names=$(find "$FOUNDRY_ROOT/shared/clusters/" -name '*.conf' -exec basename -s .conf {} + | sort | xargs)
        [[ -f $profile ]] || foundry_error "There is no cluster '$cluster'. Choose from: $names." || return
    fi
    _foundry_layers "$profile" || return
    FOUNDRY[cluster]=$cluster FOUNDRY[reason]=$reason FOUNDRY[known]=$known
    FOUNDRY[name]=$(basename -- "${profile%.[cC][oO][nN][fF]}")
    if [[ -z ${FOUNDRY[cache]} && ${FOUNDRY[workspace]} == /* ]]; then FOUNDRY[cache]=${FOUNDRY[workspace]}/cache; fi
    _foundry_choose_stack
}

# Fill FOUNDRY_CACHES with NAME=VALUE. Login nodes and jobs must agree on these, or a download is not found.
foundry_caches() {
    local cache=${FOUNDRY[cache]} pair name
    FOUNDRY_CACHES=()
    [[ -n $cache ]] || return 0
    FOUNDRY_CACHES+=("LLM_FOUNDRY_CACHE=$cache")
    [[ -n ${FOUNDRY[workspace]} ]] || return 0
    # Each by its own variable: XDG_CACHE_HOME and HF_HOME would move the user's login to the Hub too.
    # TRITON_CACHE_DIR stays unset, so that each rank of a job can take a folder of its own.
    for pair in PIP_CACHE_DIR=pip UV_CACHE_DIR=uv CUDA_CACHE_PATH=cuda TRITON_HOME=triton VLLM_CACHE_ROOT=vllm \
        FLASHINFER_WORKSPACE_BASE=flashinfer TORCH_EXTENSIONS_DIR=torch_extensions WANDB_CACHE_DIR=wandb; do
        name=${pair%=*}
        FOUNDRY_CACHES+=("$name=${!name:-$cache/${pair#*=}}")
    done
    if [[ -z ${HF_HOME-} ]]; then
        FOUNDRY_CACHES+=("HF_HUB_CACHE=${HF_HUB_CACHE:-$cache/hub}" "HF_XET_CACHE=${HF_XET_CACHE:-$cache/xet}")
        FOUNDRY_CACHES+=("HF_DATASETS_CACHE=${HF_DATASETS_CACHE:-$cache/datasets}")
        FOUNDRY_CACHES+=("HF_ASSETS_CACHE=${HF_ASSETS_CACHE:-$cache/assets}")
    fi
}

# Print the command that builds vLLM's environment. With two stacks, only a job is sure to get that of the GPU nodes.
foundry_vllm_builder() {
    local start=bash account=${FOUNDRY[account]}
    local partition=${FOUNDRY[gpu_partitions]%% *}
    [[ -z ${SLURM_JOB_GPUS-} ]] || partition=${SLURM_JOB_PARTITION:-$partition} # both of Bender's stacks have GPUs
    [[ ${FOUNDRY[needs_account]} == no ]] || account=${account:-ACCOUNT}
    if [[ ${FOUNDRY[stacks]} == *' '* && -n ${FOUNDRY[gpu_partitions]} ]]; then
        start="sbatch --partition=$partition${account:+ --account=$account}"
    fi
    echo "$start alignment/slurm/create_venv.sh"
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
    foundry_read_settings "${1-}" || exit
    foundry_caches
    FOUNDRY[vllm_builder]=$(foundry_vllm_builder)
    for key in "${!FOUNDRY[@]}"; do printf '%s=%s\0' "$key" "${FOUNDRY[$key]}"; done
    for pair in "${FOUNDRY_CACHES[@]}"; do printf 'export.%s\0' "$pair"; done
fi
