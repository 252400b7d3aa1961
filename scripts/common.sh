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

# Builds with these cargo arguments, and sets `lab` to the path of the lab's program.
build() {
    say "Building"
    cargo build --locked --workspace "$@"
    # shellcheck disable=SC2034 # for the caller
    lab=${CARGO_TARGET_DIR:-target}/debug/lab
}

# Packs the programs that were just built, for the tests that install them.
package_for_tests() {
    local folder=${lab%/*}
    rm -rf "$folder/packages"
    scripts/package --prebuilt "$folder" --output "$folder/packages" "$@" >/dev/null
}

cargo_test=(cargo test --locked --workspace --features neutron-lab/lab)

# Builds the tests and runs them beside one controller. Arguments go to `cargo test`.
test_in_lab() {
    # Some tests run the examples.
    build --bins --examples --features neutron-lab/lab
    # Cargo refuses `--no-run` for documentation tests.
    [[ " $* " == *" --doc "* ]] || "${cargo_test[@]}" --no-run "$@"
    if [[ " $* " != *" --test"[\ =]* || $* == *packaging* ]]; then package_for_tests; fi

    # Lab tests mostly wait, so more of them run at once than there are cores. Past a few, though,
    # they only queue for the one Neutron server.
    say "Testing"
    as_root env "RUST_TEST_THREADS=${RUST_TEST_THREADS:-4}" \
        "$lab" run -- "${cargo_test[@]}" --no-fail-fast "$@"
}

# As `test_in_lab`, on the kernel datapath. Unless the arguments name suites, it runs those that
# send packets, and the one that needs systemd. It uses the controller of `lab up`, if there is one.
test_on_kernel() {
    local runner controller=()
    [[ " $* " == *" --test"[\ =]* ]] || set -- --test={kernel,firewall,l2,features,log,cloud,systemd} "$@"
    build --bin={lab,ovs-agent,ovs-cleanup,dhcp-agent,write-manuals} --examples \
        --features neutron-lab/lab
    if [[ $* == *systemd* ]]; then package_for_tests --format deb; fi
    runner="target.'cfg(all())'.runner = ['$(realpath "$lab")', 'kernel', '--']"
    # This crate has a `firewall` suite too, which sends no packet.
    set -- --exclude agent-pipeline "$@"
    "${cargo_test[@]}" --no-run "$@"
    [[ -n ${NEUTRON_LAB:-} ]] || controller=("$lab" run --)

    # Under emulation a test mostly computes, on one processor, so few run at once.
    say "Testing on the kernel datapath"
    as_root env "RUST_TEST_THREADS=${RUST_TEST_THREADS:-2}" \
        "${controller[@]}" "${cargo_test[@]}" --config "$runner" --no-fail-fast "$@"
}
