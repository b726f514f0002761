//! Stands in for the launcher's build script, since a target compiles the launcher's `protocol.rs`.

fn main() {
    println!("cargo::rustc-env=RMPI_SOURCE_HASH=0");
}
