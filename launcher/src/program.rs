//! Finds the file of the user's program: on each node, and for `--stage` where the launcher runs.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

/// Whether `name` is a path, and not a bare name to search for.
pub fn has_slash(name: &Path) -> bool {
    name.as_os_str().as_bytes().contains(&b'/')
}

/// Looks for a bare name in the folders of `search_paths` (each a value of `PATH`), then in the working directory,
/// then beside rmpirun.
pub fn find<'a>(
    name: &Path,
    search_paths: impl IntoIterator<Item = &'a OsStr>,
    wdir: &Path,
) -> Option<PathBuf> {
    if has_slash(name) {
        return Some(wdir.join(name)).filter(|file| file.exists());
    }
    let own_folder = std::env::current_exe()
        .ok()
        .and_then(|own| own.parent().map(PathBuf::from));
    search_paths
        .into_iter()
        .flat_map(std::env::split_paths)
        .chain([wdir.into()])
        .chain(own_folder)
        .map(|folder| wdir.join(folder).join(name))
        .find(|file| file.is_file() && access(file, AccessFlags::X_OK).is_ok())
}
