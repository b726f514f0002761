//! Makes the kinds of values from `constants.txt`, and the functions from the table of `abi` and from `own.txt`.

mod arguments;
mod functions;
mod kinds;
#[allow(dead_code, reason = "it is the table of `abi`, which needs more of it")]
mod table;

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    let standard = table::parse(include_str!("../functions.txt"));
    let own = table::parse(include_str!("../own.txt"));
    let kinds = kinds::all(
        include_str!("../constants.txt"),
        include_str!("../mpi.h.in"),
    );
    std::fs::write(out.join("kinds.rs"), kinds)?;
    std::fs::write(out.join("imports.rs"), functions::imports(&standard))?;
    std::fs::write(out.join("exports.rs"), functions::exports(&standard, &own))?;

    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmpi.so.12");
    // The other library keeps pointers to this one's callbacks, also after a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build");
    Ok(())
}
