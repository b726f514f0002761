//! Makes the exports, the header and the manual's list from `functions.txt`, and compiles `native.c`.

mod exports;
mod table;
mod texts;

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    let areas = table::parse(include_str!("../functions.txt"));
    let header = texts::header(include_str!("../mpi.h.in"), &areas);
    std::fs::write(out.join("mpi.h"), header)?;
    std::fs::write(out.join("functions.md"), texts::manual(&areas))?;
    std::fs::write(out.join("exports.rs"), exports::all(&areas))?;

    cc::Build::new()
        .file("src/native.c")
        .include(&out)
        .compile("native");
    println!("cargo::rerun-if-changed=src/native.c");
    Ok(())
}
