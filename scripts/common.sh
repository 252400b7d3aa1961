# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the top of the repository.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
export NEUTRON_LAB_CACHE=${NEUTRON_LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/neutron-lab}

say() {
    printf '==> %s\n' "$*" >&2
}

# Runs a command as root, with the caller's toolchain and lab settings.
as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        sudo --preserve-env env "PATH=$PATH:/usr/sbin:/sbin" "HOME=$HOME" "$@"
    fi
}

# Builds the daemons and the lab, and sets `lab` to the path of the latter.
build() {
    say "Building"
    cargo build --locked --workspace --bins
    # shellcheck disable=SC2034 # for the caller
    lab=${CARGO_TARGET_DIR:-target}/debug/lab
}
