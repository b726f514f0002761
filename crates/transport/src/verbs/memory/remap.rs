//! `mremap` for memory that the kernel keeps as several mappings.
//!
//! The kernel merges neighbouring anonymous mappings, but not a watched one with one that is not. So the edge of a watch
//! can lie within what the program has mapped as one, and the kernel's `mremap` refuses that with EFAULT. Lifting the
//! watch would not do: parts that have been written to apart never merge again. So the parts are moved one by one.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance_mut};

use nix::errno::Errno;
use nix::libc::{self, MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rmpi_control::system;

use super::mappings;

/// The arguments of `mremap`.
#[derive(Clone, Copy)]
pub struct Remap {
    pub start: usize,
    pub old_bytes: usize,
    pub new_bytes: usize,
    pub flags: i32,
    pub target: usize,
}

/// The `mremap` that is wrapped.
type Mremap<'a> = &'a dyn Fn(Remap) -> nix::Result<usize>;

impl Remap {
    /// # Safety
    /// As for `mremap`.
    pub unsafe fn run(self, mremap: Mremap) -> nix::Result<usize> {
        // Some kernels unmap a fixed target before they refuse, and another thread could then get its addresses.
        if self.flags & MREMAP_FIXED == 0 || !self.is_split(mremap) {
            match mremap(self) {
                Err(Errno::EFAULT) => {}
                outcome => return outcome,
            }
        }
        match self.in_whole_pages() {
            // SAFETY: the caller's.
            Some(whole) if last_part(&whole.kept()).is_some() => unsafe { whole.in_parts(mremap) },
            _ => mremap(self),
        }
    }

    /// The addresses whose contents last.
    fn kept(self) -> Range<usize> {
        self.start..(self.start).saturating_add(self.old_bytes.min(self.new_bytes))
    }

    /// Nothing, if the kernel would refuse the arguments for any memory.
    fn in_whole_pages(self) -> Option<Self> {
        let page = system::page_bytes();
        let whole = Self {
            old_bytes: self.old_bytes.checked_next_multiple_of(page)?,
            new_bytes: self.new_bytes.checked_next_multiple_of(page)?,
            ..self
        };
        let old_end = whole.start.checked_add(whole.old_bytes)?;
        let overlaps = whole.flags & MREMAP_FIXED != 0
            && whole.target < old_end
            && whole.start < whole.target.checked_add(whole.new_bytes)?;
        let may_move = whole.flags & MREMAP_MAYMOVE != 0;
        let may_resize = whole.flags & MREMAP_DONTUNMAP == 0;
        let is_valid = !overlaps
            && !whole.kept().is_empty()
            && (may_move || whole.flags == 0)
            && (may_resize || whole.old_bytes == whole.new_bytes);
        is_valid.then_some(whole)
    }

    /// Asks to grow in place through the main thread's stack, which always fails, and with EFAULT for several mappings.
    fn is_split(self, mremap: Mremap) -> bool {
        // SAFETY: the call takes only a number.
        let in_stack = unsafe { libc::getauxval(libc::AT_EXECFN) } as usize;
        let kept = self.kept();
        let impossible = Self {
            old_bytes: kept.len(),
            new_bytes: in_stack.wrapping_sub(kept.start),
            flags: 0,
            ..self
        };
        !kept.is_empty()
            && kept.end.saturating_add(system::page_bytes()) < in_stack
            && mremap(impossible) == Err(Errno::EFAULT)
    }

    /// # Safety
    /// As for `mremap`.
    unsafe fn in_parts(self, mremap: Mremap) -> nix::Result<usize> {
        let kept = self.kept();
        if self.flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) == 0 {
            let page = system::page_bytes();
            let grown = mremap(Self {
                start: kept.end - page,
                old_bytes: page,
                new_bytes: page + self.new_bytes - kept.len(),
                flags: 0,
                target: 0,
            });
            if grown.is_ok() || self.flags == 0 {
                return grown.map(|_| self.start);
            }
        }
        let is_fixed = self.flags & MREMAP_FIXED != 0;
        let target = if is_fixed {
            self.target
        } else {
            reserve(self.new_bytes)?
        };
        let fixed = Self {
            flags: self.flags | MREMAP_FIXED,
            target,
            ..self
        };
        if let Err((errno, unmoved_bytes)) = fixed.move_parts(mremap) {
            // Only a lack of memory gets here. What has moved goes back, and loses what it has grown by.
            let back = Self {
                start: target + unmoved_bytes,
                old_bytes: self.new_bytes - unmoved_bytes,
                new_bytes: kept.len() - unmoved_bytes,
                flags: MREMAP_MAYMOVE | MREMAP_FIXED,
                target: self.start + unmoved_bytes,
            };
            let _ = back.move_parts(mremap);
            if !is_fixed {
                // SAFETY: nothing has replaced this much of the reservation.
                unsafe { unmap(target, unmoved_bytes) };
            }
            return Err(errno);
        }
        // SAFETY: the caller gives up what lies beyond the new length.
        unsafe { unmap(kept.end, self.old_bytes - kept.len()) };
        Ok(target)
    }

    /// The last part goes first, since it is the one that grows, and so may fail. An error comes with the bytes that have
    /// not moved.
    fn move_parts(self, mremap: Mremap) -> Result<(), (Errno, usize)> {
        let mut rest = self.kept();
        let mut growth = self.new_bytes - rest.len();
        while !rest.is_empty() {
            let start = last_part(&rest).ok_or((Errno::EFAULT, rest.len()))?;
            let moved = mremap(Self {
                start,
                old_bytes: rest.end - start,
                new_bytes: rest.end - start + growth,
                flags: self.flags,
                target: self.target + (start - self.start),
            });
            match moved {
                Ok(_) => {
                    rest.end = start;
                    growth = 0;
                }
                // The watch has split the part meanwhile.
                Err(Errno::EFAULT) if last_part(&rest) != Some(start) => {}
                Err(errno) => return Err((errno, rest.len())),
            }
        }
        Ok(())
    }
}

/// Where the last mapping within `pages` starts, if they are all so alike that they could be one.
fn last_part(pages: &Range<usize>) -> Option<usize> {
    let mut start = pages.start;
    let mut rights = None;
    let mut are_alike = true;
    let is_anonymous = mappings::anonymous(pages, |mapping| {
        start = start.max(mapping.pages.start);
        are_alike &= *rights.get_or_insert(mapping.rights) == mapping.rights;
    });
    (is_anonymous && are_alike).then_some(start)
}

fn reserve(bytes: usize) -> nix::Result<usize> {
    let bytes = NonZeroUsize::new(bytes).ok_or(Errno::EINVAL)?;
    // SAFETY: the kernel chooses free addresses.
    let start = unsafe { mmap_anonymous(None, bytes, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE) };
    Ok(start?.as_ptr().expose_provenance())
}

/// # Safety
/// Nothing may use the memory.
unsafe fn unmap(start: usize, bytes: usize) {
    if let Some(start) = NonNull::new(with_exposed_provenance_mut(start))
        && bytes > 0
    {
        // SAFETY: the caller's.
        let _ = unsafe { munmap(start, bytes) };
    }
}
