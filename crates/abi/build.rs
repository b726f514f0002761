//! Compiles the reductions that need C's types, and gives the library the standard's soname.

fn main() {
    cc::Build::new()
        .file("src/native.c")
        .include("include")
        .compile("native");
    println!("cargo::rerun-if-changed=src/native.c");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmpi_abi.so.1");
    // The thread of the registration cache never ends, so its code must outlast a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
