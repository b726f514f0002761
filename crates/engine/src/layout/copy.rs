//! Copies a range of a layout's packed bytes, in either direction.
//!
//! A copy costs its bytes, plus one division or binary search for each level on the way to its two ends.
//!
//! Places in the program's memory are integers here, because a layout at `MPI_BOTTOM` spans several allocations and so
//! no one pointer has the right to all of it.

use std::ptr;

use super::tree::{Entry, Layout, Part, Shape};

/// Which way bytes go. It is a type so that each inner loop is compiled for one direction.
pub(super) trait Direction {
    /// # Safety
    /// `len` bytes must be readable at the source and writable at the target.
    unsafe fn copy(spread: *mut u8, packed: *mut u8, len: usize);
}

pub(super) struct Pack;
pub(super) struct Unpack;

impl Direction for Pack {
    #[inline(always)]
    unsafe fn copy(spread: *mut u8, packed: *mut u8, len: usize) {
        // SAFETY: the caller's.
        unsafe { ptr::copy(spread, packed, len) }
    }
}

impl Direction for Unpack {
    #[inline(always)]
    unsafe fn copy(spread: *mut u8, packed: *mut u8, len: usize) {
        // SAFETY: the caller's.
        unsafe { ptr::copy(packed, spread, len) }
    }
}

/// A range of the packed bytes of some part, and the memory that holds them in packed form.
#[derive(Clone, Copy)]
pub(super) struct Fragment {
    /// How many packed bytes of the part come before the range.
    pub skip: usize,
    pub packed: *mut u8,
    pub len: usize,
}

impl Fragment {
    /// Splits off the first `len` bytes, or all if there are fewer. What is left starts with the next part.
    #[inline(always)]
    fn take(&mut self, len: usize) -> Self {
        let taken = Self {
            len: len.min(self.len),
            ..*self
        };
        self.skip = 0;
        self.packed = self.packed.wrapping_add(taken.len);
        self.len -= taken.len;
        taken
    }
}

/// Copies `fragment` of an array of `layout` at `address`.
///
/// # Safety
/// The fragment must not be empty, and the elements that it covers must exist. Both they and its packed memory must allow
/// the access that `D` makes.
pub(super) unsafe fn elements<D: Direction>(layout: &Layout, address: usize, fragment: Fragment) {
    // SAFETY: the caller's.
    unsafe { strided::<D>(&layout.root, layout.extent(), address, fragment) }
}

/// Copies `fragment` of `part`, whose offset counts from `origin`.
///
/// The recursion is shallow however deep the layout is. Each stride at least doubles the size, so fewer than 64 are nested.
/// A list recurses only for at most half of its fragment, and leaves a larger share to this loop.
///
/// # Safety
/// As for [`elements`].
unsafe fn walk<D: Direction>(mut part: &Part, mut origin: usize, mut fragment: Fragment) {
    loop {
        origin = origin.wrapping_add_signed(part.offset);
        // SAFETY: the caller's, since the fragment lies within the part.
        let rest = unsafe {
            match part.node.as_deref().map(|node| &node.shape) {
                None => return block::<D>(origin, fragment),
                Some(Shape::Stride { first, stride }) => {
                    return strided::<D>(first, *stride, origin, fragment);
                }
                Some(Shape::List(entries)) => listed::<D>(entries, origin, fragment),
            }
        };
        let Some(rest) = rest else { return };
        (part, fragment) = rest;
    }
}

/// Copies `fragment` of a list, except for a nested entry that holds more than half of it, which it returns.
///
/// # Safety
/// As for [`elements`].
#[inline(always)]
unsafe fn listed<D: Direction>(
    entries: &[Entry],
    origin: usize,
    mut fragment: Fragment,
) -> Option<(&Part, Fragment)> {
    let first = match fragment.skip {
        0 => 0,
        skip => entries.partition_point(|entry| entry.packed_offset <= skip) - 1,
    };
    fragment.skip -= entries[first].packed_offset;
    let half = fragment.len / 2;
    let mut largest = None;
    for Entry { part, .. } in &entries[first..] {
        let share = fragment.take(part.size - fragment.skip);
        if part.node.is_none() {
            // SAFETY: the caller's, since the share lies within the block.
            unsafe { block::<D>(origin.wrapping_add_signed(part.offset), share) }
        } else if share.len > half {
            largest = Some((part, share));
        } else {
            // SAFETY: the caller's, since the share lies within the part.
            unsafe { walk::<D>(part, origin, share) }
        }
        if fragment.len == 0 {
            break;
        }
    }
    largest
}

/// Copies `fragment` of the copies of `first` that lie `stride` bytes apart.
///
/// # Safety
/// As for [`elements`].
unsafe fn strided<D: Direction>(
    first: &Part,
    stride: isize,
    origin: usize,
    mut fragment: Fragment,
) {
    let advance =
        |origin: usize, copies: usize| origin.wrapping_add(copies.wrapping_mul(stride as usize));
    let mut origin = advance(origin, fragment.skip / first.size);
    fragment.skip %= first.size;
    while fragment.len > 0 {
        if first.node.is_none() && fragment.skip == 0 && fragment.len >= first.size {
            let count = fragment.len / first.size;
            let run = Blocks {
                address: origin.wrapping_add_signed(first.offset),
                stride,
                packed: fragment.take(count * first.size).packed,
                count,
            };
            // SAFETY: the caller's, since the fragment covers these blocks.
            unsafe { run.copy::<D>(first.size) };
            origin = advance(origin, count);
        } else {
            let share = fragment.take(first.size - fragment.skip);
            // SAFETY: the caller's, since the share lies within this copy.
            unsafe { walk::<D>(first, origin, share) };
            origin = advance(origin, 1);
        }
    }
}

/// Copies `fragment` of the block at `address`.
///
/// # Safety
/// As for [`elements`].
#[inline(always)]
unsafe fn block<D: Direction>(address: usize, fragment: Fragment) {
    let spread = ptr::with_exposed_provenance_mut(address.wrapping_add(fragment.skip));
    let Fragment { packed, len, .. } = fragment;
    // SAFETY: the caller's. Each length is at least that of the ends.
    unsafe {
        match len {
            4..8 => copy_ends::<D, 4>(spread, packed, len),
            8..16 => copy_ends::<D, 8>(spread, packed, len),
            16..=32 => copy_ends::<D, 16>(spread, packed, len),
            _ => D::copy(spread, packed, len),
        }
    }
}

/// Copies the first and the last `END` of `len` bytes. Two moves of a fixed size are cheaper than a call of `memmove`.
///
/// # Safety
/// As for [`Direction::copy`], and `len` must be at least `END`.
#[inline(always)]
unsafe fn copy_ends<D: Direction, const END: usize>(spread: *mut u8, packed: *mut u8, len: usize) {
    // SAFETY: the caller's.
    unsafe {
        D::copy(spread, packed, END);
        D::copy(spread.add(len - END), packed.add(len - END), END);
    }
}

/// Whole blocks of one size, evenly spaced.
struct Blocks {
    address: usize,
    stride: isize,
    packed: *mut u8,
    count: usize,
}

impl Blocks {
    /// Picks the loop for blocks of `size` bytes.
    ///
    /// # Safety
    /// The blocks and their packed memory must allow the access that `D` makes.
    unsafe fn copy<D: Direction>(self, size: usize) {
        // SAFETY: the caller's. Each size is at least that of the ends.
        unsafe {
            match size {
                1 => self.each(1, D::copy),
                2 => self.each(2, D::copy),
                4 => self.each(4, D::copy),
                8 => self.each(8, D::copy),
                16 => self.each(16, D::copy),
                32 => self.each(32, D::copy),
                3 => self.each(3, D::copy),
                5..8 => self.each(size, copy_ends::<D, 4>),
                9..16 => self.each(size, copy_ends::<D, 8>),
                17..32 => self.each(size, copy_ends::<D, 16>),
                33..=64 => self.each(size, copy_ends::<D, 32>),
                65..=128 => self.each(size, copy_ends::<D, 64>),
                _ => self.each(size, D::copy),
            }
        }
    }

    /// Inlined, so that `copy` is a direct call and a constant `size` makes it a load and a store.
    ///
    /// # Safety
    /// As for [`Self::copy`], and `copy` must be safe to call on each block.
    #[inline(always)]
    unsafe fn each(self, size: usize, copy: unsafe fn(*mut u8, *mut u8, usize)) {
        let mut address = self.address;
        for index in 0..self.count {
            let spread = ptr::with_exposed_provenance_mut(address);
            // SAFETY: the caller's.
            unsafe { copy(spread, self.packed.add(index * size), size) };
            address = address.wrapping_add_signed(self.stride);
        }
    }
}
