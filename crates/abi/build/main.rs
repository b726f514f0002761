//! Makes the exports, the header and the manual's list from `functions.txt`, compiles `native.c`,
//! and gives the library the standard's soname.

mod exports;
mod table;
mod texts;

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    let areas = table::parse(include_str!("../functions.txt"));
    let header = include_str!("../mpi.h.in").replace("@FUNCTIONS@", &texts::declarations(&areas));
    std::fs::write(out.join("mpi.h"), header)?;
    std::fs::write(out.join("functions.md"), texts::manual(&areas))?;
    std::fs::write(out.join("exports.rs"), exports::all(&areas))?;

    cc::Build::new()
        .file("src/native.c")
        .include(&out)
        .compile("native");
    println!("cargo::rerun-if-changed=src/native.c");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmpi_abi.so.1");
    // A program may call `dlclose` while a thread of rmpi's still runs.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    Ok(())
}
