//! A file that is written under another name, and takes its own only when it is whole.

use std::fs::{self, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use rmpi_engine::Engine;

use crate::disk::{self, Mode};
use crate::error::{Result, Step};
use crate::file::File;
use crate::group::Group;
use crate::hints::Hints;

/// What it takes to put a new file in the place of a path. If it is dropped, the new file is removed.
pub struct Replacement {
    /// Absolute, and with no link at its end.
    target: PathBuf,
    /// The new file's name, on the rank that must remove or rename it.
    temporary: Option<PathBuf>,
    old_permissions: Option<Permissions>,
}

impl Replacement {
    /// Makes an empty file beside `path`. Collective.
    pub fn begin(engine: &mut Engine, group: Group, path: &Path) -> Result<(Self, File)> {
        let mut replacement = group.on_all(engine, "replace", |_| {
            Self::of(path).map_err(|it| Step::Open.failed(it))
        })?;
        let random = group.broadcast(engine, 0, RandomState::new().hash_one(()))?;
        let temporary = replacement
            .target
            .with_file_name(format!(".rmpi-{random:016x}.partial"));
        if group.is_first() {
            engine.note_temporary(&temporary, true);
            replacement.temporary = Some(temporary.clone());
        }
        let mode = Mode {
            read: false,
            write: true,
            create: true,
            exclusive: true,
        };
        let hints = Hints {
            // The old file may be private.
            permissions: replacement.old_permissions.as_ref().map_or(0, |_| 0o600),
            ..Hints::default()
        };
        Ok((
            replacement,
            File::open(engine, group, &temporary, mode, hints)?,
        ))
    }

    fn of(path: &Path) -> io::Result<Self> {
        let target = std::path::absolute(disk::follow_links(path))?;
        let old = match fs::metadata(&target) {
            Ok(old) if old.is_file() => access(&target, AccessFlags::W_OK).map(|()| Some(old))?,
            Ok(old) if old.is_dir() => return Err(Errno::EISDIR.into()),
            // Renaming would destroy a device or a pipe.
            Ok(_) => return Err(Errno::ESPIPE.into()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        Ok(Self {
            target,
            temporary: None,
            old_permissions: old.map(|it| it.permissions()),
        })
    }

    /// Puts `file` on the disk with at least `size` bytes, and then gives it its name. Collective.
    pub fn commit(mut self, engine: &mut Engine, file: File, size: u64) -> Result<()> {
        let group = file.group.clone();
        group.on_first(engine, "commit", |_| {
            if file.disk.size()? < size {
                file.disk.resize(size)?;
            }
            let permitted = self
                .old_permissions
                .take()
                .map_or(Ok(()), |it| file.disk.set_permissions(it));
            permitted.map_err(|it| Step::Rename.failed(it))
        })?;
        file.close(engine)?;
        let renamed = group.on_all(engine, (), |_| {
            let Some(temporary) = &self.temporary else {
                return Ok(());
            };
            fs::rename(temporary, &self.target).map_err(|it| Step::Rename.failed(it))?;
            // A folder that may only be written cannot be opened, and so not be synced.
            disk::open_folder(&self.target).map_or(Ok(()), |folder| disk::sync(&folder))
        });
        if let Some(temporary) = self.temporary.take_if(|_| renamed.is_ok()) {
            engine.note_temporary(&temporary, false);
        }
        renamed
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            // If this fails, the agent tries again.
            let _ = fs::remove_file(temporary);
        }
    }
}
