//! Gives the library the standard's soname.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmpi_abi.so.1");
    // A program may call `dlclose` while a thread of rmpi's still runs.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
