# shellcheck shell=bash
# What the rigs share: hosts that are sets of namespaces, and keys for ssh between them.

state=${RMPI_RIG_STATE:-/var/tmp/rmpi-rig}/$(basename "$0")

# until_true COMMAND...: waits up to three minutes for it to succeed.
until_true() {
    for _ in {1..1800}; do
        "$@" && return
        sleep 0.1
    done
    echo "gave up waiting for: $* (the logs are in $state)" >&2
    return 1
}

# make_keys USER: a client key, a host key, and an ssh configuration that logs in as USER with them.
make_keys() {
    for key in key host_key; do ssh-keygen -q -t ed25519 -N '' -f "$state/$key"; done
    echo "* $(<"$state/host_key.pub")" >"$state/known_hosts"
    printf '%s\n' "User $1" "IdentityFile $state/key" "UserKnownHostsFile $state/known_hosts" \
        "KexAlgorithms curve25519-sha256" >"$state/ssh_config"
}

# make_host NAME SETUP: a host with its own network, name and mounts. SETUP is run in it, by bash.
make_host() {
    local namespace=rmpi-$1
    ip netns add "$namespace"
    echo "$namespace" >>"$state/namespaces"
    ip -n "$namespace" link set lo up
    printf '%s: files\n' passwd group shadow hosts services >"$state/nsswitch.conf"
    ip netns exec "$namespace" setsid -f unshare --uts bash -ec "
        hostname $1
        mount --bind '$state/nsswitch.conf' /etc/nsswitch.conf
        mount --bind '$state/ssh_config' /etc/ssh/ssh_config
        $2
        echo \$\$ >'$state/$1.pid'
        exec sleep infinity" </dev/null >"$state/$1.log" 2>&1
    until_true test -s "$state/$1.pid"
}

# on HOST COMMAND...: becomes COMMAND on that host.
on() {
    exec nsenter --target "$(<"$state/$1.pid")" --net --uts --mount --wdns="$PWD" "${@:2}"
}

# Ends every process in the namespaces that this rig made, and removes them.
down() {
    local namespace pids
    if [[ -f $state/namespaces ]]; then
        while read -r namespace; do
            while mapfile -t pids < <(ip netns pids "$namespace" 2>/dev/null) && ((${#pids[@]})); do
                kill -KILL "${pids[@]}" 2>/dev/null || true
                sleep 0.05
            done
            ip netns delete "$namespace" 2>/dev/null || true
        done <"$state/namespaces"
    fi
    rm -rf "$state"
}

# Runs the rig's `up`, `down` or `on`.
dispatch() {
    case ${1:-} in
        up) down && mkdir -p "$state" && cd "$state" && up "$2" ;;
        down) down ;;
        on) on "${@:2}" ;;
        *) sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2 && exit 2 ;;
    esac
}
