//! One rank's descriptor of a file, and the system calls on it.

use std::fs::{self, Permissions};
use std::hash::BuildHasher;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};
use nix::libc;
use nix::sys::statfs::{self, FsType};
use rmpi_engine::{FileUse, Span, SpanMut, system};
use rustc_hash::FxBuildHasher;

use crate::error::{Outcome, Step};

/// File systems that only one kernel can mount. The last is ZFS.
const LOCAL: [FsType; 7] = [
    statfs::EXT4_SUPER_MAGIC,
    statfs::XFS_SUPER_MAGIC,
    statfs::BTRFS_SUPER_MAGIC,
    statfs::F2FS_SUPER_MAGIC,
    statfs::TMPFS_MAGIC,
    statfs::OVERLAYFS_SUPER_MAGIC,
    FsType(0x2fc1_2fc1),
];
/// Those whose clients may number the inodes themselves: FUSE, CIFS, SMB 2 and 9P.
const UNNUMBERED: [FsType; 4] = [
    statfs::FUSE_SUPER_MAGIC,
    FsType(0xff53_4d42),
    FsType(0xfe53_4d42),
    FsType(0x0102_1997),
];

/// How a file is opened.
#[derive(Clone, Copy, Default, Hash)]
#[allow(missing_docs, reason = "they are open(2)'s")]
pub struct Mode {
    pub read: bool,
    pub write: bool,
    pub create: bool,
    pub exclusive: bool,
}

/// What tells two ranks' files apart. A field is zero where the file system gives no answer.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Identity {
    inode: u64,
    /// A hash of the kernel and the device. Cloned machines have the same inodes.
    local_disk: u64,
}

impl Identity {
    pub fn may_be(self, other: Self) -> bool {
        let agree = |a, b| a == b || a == 0 || b == 0;
        agree(self.inode, other.inode) && agree(self.local_disk, other.local_disk)
    }
}

pub struct Disk {
    file: fs::File,
    pub identity: Identity,
    /// What the file system likes to be written at a time. On Lustre it is the stripe.
    pub block_bytes: usize,
    is_nfs: bool,
    /// Whether this rank has changed the file since its last sync began.
    is_dirty: AtomicBool,
    /// A lock on the file keeps out other ranks, but not the other threads of this one.
    atomic_turn: Mutex<()>,
}

fn uninterrupted<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

impl Disk {
    pub fn open(path: &Path, mode: Mode, permissions: u32) -> io::Result<Self> {
        let file = fs::File::options()
            .read(mode.read)
            .write(mode.write)
            .create_new(mode.create)
            .mode(permissions)
            .open(path)?;
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(Errno::EISDIR.into());
        }
        let kind = uninterrupted(|| statfs::fstatfs(&file))?.filesystem_type();
        let local_disk = LOCAL
            .contains(&kind)
            .then(|| FxBuildHasher.hash_one((system::kernel_identity(), metadata.dev())));
        Ok(Self {
            file,
            identity: Identity {
                inode: if UNNUMBERED.contains(&kind) {
                    0
                } else {
                    metadata.ino()
                },
                local_disk: local_disk.unwrap_or(0),
            },
            block_bytes: metadata.blksize() as usize,
            is_nfs: kind == statfs::NFS_SUPER_MAGIC,
            is_dirty: AtomicBool::new(false),
            atomic_turn: Mutex::default(),
        })
    }

    /// Makes this rank see the writes of other nodes, and leave their bytes alone.
    ///
    /// Linux's NFS client serves reads and the size from its cache, and widens a write to the whole page if it has that
    /// (`nfs_can_extend_write`). `O_DIRECT` ends both, and on NFS it needs no alignment.
    pub fn share_with_other_nodes(&self) -> nix::Result<()> {
        if self.is_nfs {
            fcntl(&self.file, FcntlArg::F_SETFL(OFlag::O_DIRECT))?;
        }
        Ok(())
    }

    /// Fills `buffer` as far as the file goes, and says how far that is.
    pub fn read(&self, offset: u64, buffer: SpanMut, used: &mut FileUse) -> Outcome<usize> {
        let mut done = 0;
        while done < buffer.len() {
            let rest = buffer.part(done..buffer.len());
            let at = (offset + done as u64) as i64;
            let read = || {
                // SAFETY: the span's bytes are writable.
                Errno::result(unsafe {
                    libc::pread(self.file.as_raw_fd(), rest.as_ptr().cast(), rest.len(), at)
                })
            };
            match uninterrupted(read).map_err(|it| Step::Read.failed(it))? {
                0 => break,
                count => done += count as usize,
            }
        }
        used.read_bytes += done as u64;
        Ok(done)
    }

    /// The mark follows the change, since another thread's sync could clear an earlier one too soon.
    fn changing(&self, change: impl FnOnce() -> Outcome) -> Outcome {
        let outcome = change();
        // Release pairs with the Acquire in `sync`.
        self.is_dirty.store(true, Ordering::Release);
        outcome
    }

    pub fn write(&self, offset: u64, data: Span, used: &mut FileUse) -> Outcome {
        self.changing(|| self.write_all(offset, data, used))
    }

    fn write_all(&self, mut offset: u64, mut data: Span, used: &mut FileUse) -> Outcome {
        while !data.is_empty() {
            let write = || {
                // SAFETY: the span's bytes are readable.
                Errno::result(unsafe {
                    libc::pwrite(
                        self.file.as_raw_fd(),
                        data.as_ptr().cast(),
                        data.len(),
                        offset as i64,
                    )
                })
            };
            let count = match uninterrupted(write) {
                Ok(0) => return Err(Step::Write.failed(Errno::ENOSPC)),
                result => result.map_err(|it| Step::Write.failed(it))? as usize,
            };
            used.written_bytes += count as u64;
            offset += count as u64;
            data = data.part(count..data.len());
        }
        Ok(())
    }

    /// Runs `body` while nobody else writes `bytes` in atomic mode, or reads them if it `is_write`.
    pub fn with_lock<T>(
        &self,
        bytes: Range<u64>,
        is_write: bool,
        body: impl FnOnce() -> Outcome<T>,
    ) -> Outcome<T> {
        let set = |kind: libc::c_int| {
            let lock = libc::flock {
                l_type: kind as _,
                l_whence: libc::SEEK_SET as _,
                l_start: bytes.start as i64,
                l_len: (bytes.end - bytes.start) as i64,
                l_pid: 0,
            };
            uninterrupted(|| fcntl(&self.file, FcntlArg::F_OFD_SETLKW(&lock)))
                .map_err(|it| Step::Lock.failed(it))
        };
        let _turn = self
            .atomic_turn
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        set(if is_write {
            libc::F_WRLCK
        } else {
            libc::F_RDLCK
        })?;
        let result = body();
        set(libc::F_UNLCK).and(result)
    }

    pub fn size(&self) -> Outcome<u64> {
        // Under O_DIRECT this asks an NFS server, where fstat would trust its cache.
        (&self.file)
            .seek(SeekFrom::End(0))
            .map_err(|it| Step::Measure.failed(it))
    }

    pub fn resize(&self, size: u64) -> Outcome {
        self.changing(|| {
            self.file
                .set_len(size)
                .map_err(|it| Step::Resize.failed(it))
        })
    }

    /// Nobody may write meanwhile.
    pub fn allocate(&self, size: u64, used: &mut FileUse) -> Outcome {
        match uninterrupted(|| fallocate(&self.file, FallocateFlags::empty(), 0, size as i64)) {
            _ if size == 0 => Ok(()),
            Err(Errno::EOPNOTSUPP) => {
                let zeros = vec![0; 1 << 20];
                (self.size()?..size)
                    .step_by(zeros.len())
                    .try_for_each(|offset| {
                        self.write(
                            offset,
                            Span::from(&zeros[..]).first((size - offset) as usize),
                            used,
                        )
                    })
            }
            result => self.changing(|| result.map_err(|it| Step::Resize.failed(it))),
        }
    }

    pub fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        self.file.set_permissions(permissions)
    }

    pub fn sync(&self) -> Outcome {
        // Acquire pairs with the Release in `changing`.
        if self.is_dirty.swap(false, Ordering::Acquire) {
            sync(&self.file)?;
        }
        Ok(())
    }

    /// NFS and Lustre may tell of a failed write only now.
    pub fn close(self) -> Outcome {
        match nix::unistd::close(self.file) {
            // The descriptor is gone all the same.
            Err(Errno::EINTR) => Ok(()),
            result => result.map_err(|it| Step::Close.failed(it)),
        }
    }
}

/// Syncs a file or a folder, if it is of a kind that can be.
pub fn sync(file: &fs::File) -> Outcome {
    match file.sync_all() {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        result => result.map_err(|it| Step::Sync.failed(it)),
    }
}

/// Opens the folder that `path` is in. That also makes an NFS client forget which names it has not found there.
pub fn open_folder(path: &Path) -> io::Result<fs::File> {
    fs::File::open(Path::new(".").join(path.parent().unwrap_or(path)))
}

/// What `path` leads to if it is a link, even where no file is there yet.
pub fn follow_links(path: &Path) -> PathBuf {
    /// Linux's own limit. Opening what is left of a circle gives its error.
    const MAX_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let chain = std::iter::successors(Some(path.into()), follow);
    chain.take(MAX_LINKS).last().unwrap_or_default()
}
