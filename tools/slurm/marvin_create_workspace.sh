#!/usr/bin/env bash
# Allocate a workspace on Marvin, and make it the one that jobs keep their caches in. Run it on a login node:
#   bash tools/slurm/marvin_create_workspace.sh NAME [--filesystem scratch|mlnvme] [--days 90] [--group GROUP]
#                                                    [--mail ADDRESS] [--remind 7] [--dry-run]
set -euo pipefail
# shellcheck source=shared/shell/settings.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../../shared/shell/settings.sh"
foundry_read_settings marvin

name='' filesystem=scratch days=90 group='' mail=${FOUNDRY[mail]} remind=7 dry_run=''
while (($#)); do
    case $1 in
    --filesystem | --days | --group | --mail | --remind)
        (($# > 1)) || foundry_error "$1 needs a value."
        printf -v "${1#--}" %s "$2"
        shift
        ;;
    --dry-run) dry_run=yes ;;
    -h | --help) exec sed -n '2,4s/^# //p' "${BASH_SOURCE[0]}" ;;
    -*) foundry_error "Unknown option '$1'. See --help." ;;
    *)
        [[ -z $name ]] || foundry_error "Give one name, not '$name' and '$1'."
        name=$1
        ;;
    esac
    shift
done
[[ $name =~ ^[A-Za-z0-9][A-Za-z0-9_.-]*$ ]] || foundry_error "Give the workspace a name of letters, digits, _, . and -."
most_days=${LLM_FOUNDRY_WORKSPACE_DAYS:-90}
if [[ ! $days =~ ^[1-9][0-9]*$ ]] || ((days > most_days)); then
    foundry_error "--days is from 1 to $most_days. ws_extend renews a workspace up to three times."
fi

words=(ws_allocate -F "$filesystem" ${group:+-G "$group"} ${mail:+-m "$mail" -r "$remind"} -d "$days" -n "$name")
if [[ -n $dry_run ]]; then
    echo "${words[*]@Q}"
    exit
fi
command -v ws_allocate >/dev/null || foundry_error "There is no ws_allocate. Run this on Marvin."
workspace=$("${words[@]}") # it prints the path alone on standard output
[[ -d $workspace ]] || foundry_error "ws_allocate answered '$workspace', which is no folder."
mkdir -p "$workspace"/{cache,runs}

if [[ ${FOUNDRY[workspace]} != "$workspace" ]]; then
    printf '\nworkspace = %s\n' "$workspace" >>"${FOUNDRY[personal]}" # the last line of a name counts
fi
echo "$workspace"
echo "It is deleted in $days days, so copy out what you keep. It is the workspace in ${FOUNDRY[personal]}." >&2
