#!/usr/bin/env bash
# Starts one node's part of a two-node run. Run it on both machines, in either order.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cluster_file=${MTDIST_CLUSTER_FILE:-$root/configs/cluster.env}

usage() {
    cat <<USAGE
usage: $0 node0|node1 [CORPUS...] [mtdist train flags]

Run it with node0 on one machine and with node1 on the other, in either order.
Settings come from $cluster_file (MTDIST_CLUSTER_FILE names another file).
Environment variables of the same names override the file, and flags override both.

  MTDIST_NODE0_ADDRESS  node0's address, as node1 reaches it  --distributed-init-method
  MTDIST_PORT           the port that node0 listens on        --distributed-init-method
  MTDIST_DATA           a data-bin, or corpora as A:B:C       CORPUS... or --data
  MTDIST_SOURCE_LANG    the language to translate from        -s
  MTDIST_TARGET_LANG    the language to translate into        -t
  MTDIST_LANG_PAIRS     several directions, as en-de,en-fr    --lang-pairs
  MTDIST_BASE_MODEL     a model to start from; optional       --finetune-from-model
  MTDIST_RECIPE         a recipe's name, or a YAML file       --config (added on top)
  MTDIST_TOKEN          a secret that admits a node; optional

Example: $0 node0 chat.tsv -s en -t de
Corpora that a YAML file lists, with weights for example, replace MTDIST_DATA.
USAGE
}

fail() {
    echo "$1" >&2
    usage >&2
    exit 2
}

# Sets the array `paths` to the parts of $1 between colons. A path that exists may hold a colon.
split_paths() {
    if [[ -e $1 || -e $root/$1 ]]; then paths=("$1"); else IFS=: read -ra paths <<<"$1"; fi
}

# Prints the list of paths $1 as the cluster file means it: from home, or from the repository's root.
make_absolute() {
    local path paths list=
    split_paths "$1"
    for path in "${paths[@]}"; do
        [[ $path =~ ^(~|\$HOME|\$\{HOME\})(/.*) ]] && path=$HOME${BASH_REMATCH[2]}
        [[ -z $path || $path == /* ]] || path=$root/$path
        list+=${path:+:$path}
    done
    echo "${list#:}"
}

# Prints its arguments as a list in JSON.
format_json_list() {
    local item list=
    for item; do
        item=${item//\\/\\\\}
        list+=,\"${item//\"/\\\"}\"
    done
    echo "[${list#,}]"
}

# Succeeds if the config that the other arguments describe has a true value in the attribute $1.
# Only mtdist's own parser can tell a corpus from the value of a flag.
config_has() {
    local python
    python=$(dirname "$(realpath "$mtdist")")/python
    [[ -x $python ]] || python=python3
    "$python" -P -c 'import operator, sys
from mtdist.config.commands.train import TrainConfig
from mtdist.config.parsing.flags import parse_flags
config = parse_flags(TrainConfig, "mtdist train", sys.argv[2:])
sys.exit(not operator.attrgetter(sys.argv[1])(config))' "$@" &>/dev/null
}

# The file is read, not sourced, so that the environment wins and a typo is caught.
# No message quotes a line, since any of them may hold the token.
read_cluster_file() {
    [[ -f $cluster_file ]] || fail "There is no file $cluster_file."
    local line name value where number=0
    local -A settings=()
    local names='NODE0_ADDRESS|PORT|DATA|SOURCE_LANG|TARGET_LANG|LANG_PAIRS|BASE_MODEL|RECIPE|TOKEN'
    local setting="^(export[[:blank:]]+)?(MTDIST_($names))[[:blank:]]*=(.*)\$"
    local quoted=$'^[[:blank:]]*("([^"]*)"|\'([^\']*)\')([[:blank:]]+#.*)?$'
    local expansion='^[[:blank:]]*"?(\$[({]|`)'
    while IFS=$' \t\r' read -r line || [[ -n $line ]]; do
        where="$cluster_file, line $((++number))"
        line=${line#$'\xef\xbb\xbf'}
        [[ -z $line || $line == \#* ]] && continue
        [[ $line != $'\xff\xfe'* ]] || fail "$cluster_file is UTF-16 text. Save it as UTF-8."
        [[ $line =~ $setting ]] || fail "$where: that is none of the settings below."
        name=${BASH_REMATCH[2]}
        value=${BASH_REMATCH[4]}
        [[ $value =~ ^(\ *\"?)\$(HOME|\{HOME\})(/.*) ]] && value=${BASH_REMATCH[1]}$HOME${BASH_REMATCH[3]}
        # Taken as text, $(openssl rand -hex 32) would be a token that anyone can guess.
        [[ ! $value =~ $expansion ]] || fail "$where: no shell reads this file. Write the value itself."
        if [[ $value =~ $quoted ]]; then
            value=${BASH_REMATCH[2]}${BASH_REMATCH[3]}
        else
            read -r value <<<"${value%%[[:space:]]#*}"
        fi
        if [[ $name == MTDIST_DATA || ($name == MTDIST_RECIPE && $value == *[./]*) ]]; then
            value=$(make_absolute "$value")
        fi
        settings[$name]=$value # as in a shell, a later line replaces an earlier one
    done <"$cluster_file"
    for name in "${!settings[@]}"; do
        [[ -n ${!name+set} ]] || printf -v "$name" %s "${settings[$name]}"
    done
}

case ${1:-} in
    node0 | node1) rank=${1#node} ;;
    -h | --help) usage && exit ;;
    "") fail "Say which node this is." ;;
    *) fail "'$1' is neither node0 nor node1." ;;
esac
shift

# Compose and the like pass an empty token for none, and that must not switch off the file's.
[[ -n ${MTDIST_TOKEN:-} ]] || unset MTDIST_TOKEN
recipe_in_environment=${MTDIST_RECIPE+yes}
read_cluster_file
export MTDIST_TOKEN
host=${MTDIST_NODE0_ADDRESS:-}
[[ -n $host && -n ${MTDIST_PORT:-} ]] || fail "Set MTDIST_NODE0_ADDRESS and MTDIST_PORT."
[[ $host != *://* && ! $host =~ ^([^:]*|\[.*\]):[0-9]+$ ]] ||
    fail "MTDIST_NODE0_ADDRESS is a name or an IP address alone. The port goes in MTDIST_PORT."
[[ $host == *:* && $host != \[* ]] && host=[$host]
if [[ ($host == 127.* || $host == localhost) && $* != *--distributed-init-method* ]]; then
    echo "node0's address is $host, so both nodes must be on this machine." \
        "For two machines, set MTDIST_NODE0_ADDRESS in $cluster_file." >&2
fi

mtdist=$root/.venv/bin/mtdist
[[ -x $mtdist ]] || mtdist=$(command -v mtdist) || fail "mtdist is not installed: run scripts/install.sh."

flags=(
    --distributed-init-method "tcp://$host:$MTDIST_PORT"
    --distributed-world-size 2 --distributed-rank "$rank" --nprocs-per-node 1
)
# --lang-pairs would beat -s and -t, wherever they stand.
[[ ! " $*" =~ \ (-s|-t|--source-lang|--target-lang)[\ =] ]] || MTDIST_LANG_PAIRS=
flags+=(
    ${MTDIST_SOURCE_LANG:+--source-lang "$MTDIST_SOURCE_LANG"}
    ${MTDIST_TARGET_LANG:+--target-lang "$MTDIST_TARGET_LANG"}
    ${MTDIST_LANG_PAIRS:+--lang-pairs "$MTDIST_LANG_PAIRS"}
    ${MTDIST_BASE_MODEL:+--finetune-from-model "$MTDIST_BASE_MODEL"}
)

if [[ ${MTDIST_RECIPE:-multi30k} != multi30k || " $*" =~ \ --(config|corpora)[\ =] ]] &&
    config_has text.corpora ${MTDIST_RECIPE:+--config "$MTDIST_RECIPE"} "${flags[@]}" "$@"; then
    MTDIST_DATA=
fi
split_paths "${MTDIST_DATA:-}"
if ((${#paths[@]} > 1)) && [[ ! -d ${paths[0]/#\~/$HOME} && " $*" != *" --data"[\ =]* ]]; then
    flags+=(--corpora "$(format_json_list "${paths[@]}")")
elif [[ -n ${MTDIST_DATA:-} ]]; then
    flags+=(--data "$MTDIST_DATA") # colons between folders separate a data-bin's shards
fi

# The recipe that the file comes with would override everything that mtdist chooses for text.
if [[ ${MTDIST_RECIPE:-} == multi30k && -z $recipe_in_environment ]] && config_has is_from_text "${flags[@]}" "$@"; then
    echo "mtdist chooses the options for text. To use the file's recipe, add --config multi30k." >&2
    MTDIST_RECIPE=
fi
if [[ -n ${MTDIST_RECIPE:-} && " $*" =~ \ (--config|--arch|-a)[\ =] ]]; then
    echo "${BASH_REMATCH[1]} goes on top of the recipe $MTDIST_RECIPE." \
        "To replace that, set MTDIST_RECIPE to another, or to nothing." >&2
fi

exec "$mtdist" train ${MTDIST_RECIPE:+--config "$MTDIST_RECIPE"} "${flags[@]}" "$@"
