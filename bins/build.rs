//! Has the linker gather the code that a daemon seldom runs. `layout.ld` says why.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=layout.ld");
    let variable = |name| env::var(name).unwrap_or_default();
    // mold reads no linker script of this kind.
    if variable("PROFILE") == "release" && !variable("CARGO_ENCODED_RUSTFLAGS").contains("mold") {
        println!("cargo::rustc-link-arg-bins=-T{}/layout.ld", variable("CARGO_MANIFEST_DIR"));
    }
}
