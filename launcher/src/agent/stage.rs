//! The agent's side of `--stage`: the temporary folder that holds this executable and receives the programs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rmpi_control::system;

/// Stores the next chunk of the program with this `index`. `folder` is absent if this executable was not staged.
pub fn append(folder: Option<&Path>, index: usize, chunk: &[u8]) -> io::Result<()> {
    let append = || {
        let folder = folder.ok_or_else(|| io::Error::other("this agent has no folder for it"))?;
        let mut options = File::options();
        let mut file = options
            .append(true)
            .create(true)
            .mode(0o700)
            .open(incoming(folder, index))?;
        file.write_all(chunk)
    };
    append().map_err(|error| {
        io::Error::other(format!(
            "--stage: cannot store the program: {}\n  Set TMPDIR there to a roomier place.",
            system::explain(&error)
        ))
    })
}

fn incoming(folder: &Path, index: usize) -> PathBuf {
    folder.join(format!("{index}.incoming"))
}

/// The path of a program that has arrived. It gets the file name of `original`, so that it shows as that in `ps`.
pub fn finish(folder: &Path, index: usize, original: &Path) -> io::Result<PathBuf> {
    let own_folder = folder.join(index.to_string());
    fs::create_dir(&own_folder)?;
    let path = own_folder.join(original.file_name().unwrap_or("program".as_ref()));
    fs::rename(incoming(folder, index), &path)?;
    Ok(path)
}

/// Removes `folder`, but only if this executable is in it: a mistyped `--agent FOLDER` must not delete a user's files.
pub fn remove(folder: &Path) {
    if let Ok(own_path) = std::env::current_exe()
        && own_path.parent() == folder.canonicalize().ok().as_deref()
    {
        let _ = fs::remove_dir_all(folder);
    }
}
