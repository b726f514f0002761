//! Sets `RMPI_SOURCE_HASH` to a hash of the crate's source, for `rmpi_control::framing::identifier`. Each crate that has
//! a part in a protocol links to this file.
//!
//! It covers all of `src`, so that no change to a layout or to an algorithm can be forgotten. It covers nothing else, since
//! `cargo package` rewrites the manifest.

use std::io;
use std::path::Path;

/// FNV-1a. The standard library's hasher may change with the compiler.
fn mix(hash: u32, bytes: &[u8]) -> u32 {
    // A checkout may have Windows line ends.
    let bytes = bytes.iter().filter(|&&byte| byte != b'\r');
    bytes.fold(hash, |hash, &byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    })
}

fn mix_folder(mut hash: u32, folder: &Path) -> io::Result<u32> {
    let paths = folder.read_dir()?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        if path.is_dir() {
            hash = mix_folder(hash, &path)?;
        } else if path.is_file() && path.extension().is_some_and(|it| it == "rs") {
            hash = mix(hash, &std::fs::read(path)?);
        }
    }
    Ok(hash)
}

fn main() -> io::Result<()> {
    let hash = mix_folder(0x811c_9dc5, Path::new("src"))?;
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=RMPI_SOURCE_HASH={hash:08x}");
    Ok(())
}
