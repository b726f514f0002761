//! The agent's side of `--stage`: the temporary folder that holds this executable and receives the program.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// The program's name in the folder while it arrives.
const INCOMING: &str = "program";

pub struct Stage {
    /// Absent if this executable was not staged, and so no program is expected.
    folder: Option<PathBuf>,
    program: Option<File>,
}

impl Stage {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self {
            folder,
            program: None,
        }
    }

    /// Stores the next chunk of the program.
    pub fn append(&mut self, chunk: &[u8]) -> io::Result<()> {
        let written = self.open().and_then(|file| file.write_all(chunk));
        written.map_err(|error| {
            io::Error::other(format!(
                "--stage: cannot store the program: {error}\n  Set TMPDIR there to a roomier place."
            ))
        })
    }

    fn open(&mut self) -> io::Result<&mut File> {
        let file = match (self.program.take(), &self.folder) {
            (Some(file), _) => file,
            (None, Some(folder)) => File::options()
                .write(true)
                .create_new(true)
                .mode(0o700)
                .open(folder.join(INCOMING))?,
            (None, None) => return Err(io::Error::other("this agent has no folder for it")),
        };
        Ok(self.program.insert(file))
    }

    /// The program's path, if one has arrived. It gets the file name of `original`, so that it shows as that in `ps`.
    pub fn finish(&mut self, original: &Path) -> io::Result<Option<PathBuf>> {
        let (Some(file), Some(folder)) = (self.program.take(), &self.folder) else {
            return Ok(None);
        };
        // A file that is open for writing cannot be run.
        drop(file);
        let incoming = folder.join(INCOMING);
        // The name `rmpirun` is taken by this executable.
        let Some(name) = original.file_name().filter(|name| *name != "rmpirun") else {
            return Ok(Some(incoming));
        };
        let path = folder.join(name);
        fs::rename(incoming, &path)?;
        Ok(Some(path))
    }
}

/// Removes `folder`, but only if this executable is in it: a mistyped `--agent FOLDER` must not delete a user's files.
pub fn remove(folder: &Path) {
    if let Ok(own_path) = std::env::current_exe()
        && own_path.parent() == folder.canonicalize().ok().as_deref()
    {
        let _ = fs::remove_dir_all(folder);
    }
}
