//! The process's mappings, from `/proc/self/maps`.
//!
//! Reading them allocates nothing, since the wrapper of `mremap` may be called by an allocator.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;

use nix::sys::mman::ProtFlags;

pub struct Mapping {
    pub pages: Range<usize>,
    pub rights: ProtFlags,
    /// Whether it is private, and of no file.
    pub is_anonymous: bool,
}

impl Mapping {
    /// A line reads `7f00-7f10 rw-p 00000000 00:00 0 [heap]`: addresses, rights, offset, device, inode and name.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.utf8_chunks().next()?.valid().split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
        let letters = fields.next()?;
        let mut rights = ProtFlags::empty();
        rights.set(ProtFlags::PROT_READ, letters.contains('r'));
        rights.set(ProtFlags::PROT_WRITE, letters.contains('w'));
        rights.set(ProtFlags::PROT_EXEC, letters.contains('x'));
        Some(Self {
            pages: start?..end?,
            rights,
            is_anonymous: letters.contains('p') && fields.nth(2)? == "0",
        })
    }
}

/// The mappings, in the order of their addresses. It ends early if the kernel refuses a read.
pub fn all() -> io::Result<impl Iterator<Item = Mapping>> {
    let mut file = File::open("/proc/self/maps")?;
    let mut buffer = [0; 4096];
    let mut unread = 0..0;
    Ok(std::iter::from_fn(move || {
        // Room for all fields but the name.
        let mut line = [0; 96];
        let mut length = 0;
        loop {
            if unread.is_empty() {
                unread = 0..file.read(&mut buffer).ok()?;
            }
            let byte = buffer[unread.next()?];
            if byte == b'\n' {
                return Mapping::parse(&line[..length]);
            } else if length < line.len() {
                line[length] = byte;
                length += 1;
            }
        }
    }))
}

/// Shows `each` the mappings that hold `pages`, and says whether they are all anonymous and leave no hole.
pub fn anonymous(pages: &Range<usize>, mut each: impl FnMut(Mapping)) -> bool {
    let mut covered = pages.start;
    for mapping in all().into_iter().flatten() {
        if mapping.pages.end <= covered {
            continue;
        } else if mapping.pages.start > covered || !mapping.is_anonymous {
            break;
        }
        covered = mapping.pages.end;
        each(mapping);
        if covered >= pages.end {
            return true;
        }
    }
    false
}
