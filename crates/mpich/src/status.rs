//! `MPI_Status` in both layouts. A call may store only some of its fields, and the others must stay as they were.

use std::ffi::c_int;
use std::mem::offset_of;

use smallvec::SmallVec;

use crate::abi;
use crate::kind::{ErrorCode, Kind, Rank, Tag};
use crate::pointer::{Address, Pointer};

/// MPICH's `MPI_STATUS_IGNORE` and `MPI_STATUSES_IGNORE`. The standard's are null.
pub const IGNORE: Address = 1;
const UNSET: c_int = c_int::MIN;

/// MPICH's, which Fortran's two forms share.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Status {
    bytes_low: c_int,
    /// The lowest bit tells whether the request was cancelled.
    bytes_high_and_cancelled: c_int,
    source: c_int,
    tag: c_int,
    error: c_int,
}

/// As `abi` lays out the standard's.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AbiStatus {
    source: c_int,
    tag: c_int,
    error: c_int,
    bytes_low: c_int,
    bytes_high: c_int,
    cancelled: c_int,
    unused: [c_int; 2],
}

impl Status {
    /// With the source, the tag and the error left in MPICH's values.
    fn rearranged(self) -> AbiStatus {
        AbiStatus {
            source: self.source,
            tag: self.tag,
            error: self.error,
            bytes_low: self.bytes_low,
            bytes_high: self.bytes_high_and_cancelled >> 1,
            cancelled: self.bytes_high_and_cancelled & 1,
            unused: [0; 2],
        }
    }

    pub fn to_abi(self) -> AbiStatus {
        AbiStatus {
            source: Rank::to_abi(self.source),
            tag: Tag::to_abi(self.tag),
            error: ErrorCode::to_abi(self.error),
            ..self.rearranged()
        }
    }
}

impl AbiStatus {
    const BLANK: Self = Self {
        source: UNSET,
        tag: UNSET,
        error: UNSET,
        bytes_low: UNSET,
        bytes_high: UNSET,
        cancelled: UNSET,
        unused: [UNSET; 2],
    };

    /// Stores the fields that have been set.
    #[inline(always)]
    pub fn store(&self, status: Pointer<Status>) {
        let field = |offset: usize| Pointer::<c_int>::from(status.address() + offset as Address);
        if self.source != UNSET {
            field(offset_of!(Status, source)).set(Rank::to_mpich(self.source));
        }
        if self.tag != UNSET {
            field(offset_of!(Status, tag)).set(Tag::to_mpich(self.tag));
        }
        if self.error != UNSET {
            field(offset_of!(Status, error)).set(ErrorCode::to_mpich(self.error));
        }
        if self.bytes_high != UNSET {
            field(offset_of!(Status, bytes_low)).set(self.bytes_low);
        }
        let shared = field(offset_of!(Status, bytes_high_and_cancelled));
        let old = || shared.get().unwrap_or(0);
        match (self.bytes_high, self.cancelled) {
            (UNSET, UNSET) => {}
            (UNSET, cancelled) => shared.set(old() & !1 | cancelled),
            (high, UNSET) => shared.set(high << 1 | old() & 1),
            (high, cancelled) => shared.set(high << 1 | cancelled),
        }
    }
}

#[inline(always)]
fn unless_ignored(status: Pointer<Status>) -> Pointer<Status> {
    match status.address() {
        IGNORE => None.into(),
        _ => status,
    }
}

/// A status that the function only reads.
pub fn read(status: Pointer<Status>) -> Option<AbiStatus> {
    unless_ignored(status).get().map(Status::rearranged)
}

/// A status that the function stores to. Dropping this passes the results on.
pub struct OneStatus<'a>(Pointer<'a, Status>, [AbiStatus; 1]);

impl<'a> OneStatus<'a> {
    #[inline(always)]
    pub fn new(original: Pointer<'a, Status>) -> Self {
        Self(unless_ignored(original), [AbiStatus::BLANK])
    }

    #[inline(always)]
    pub fn pointer(&mut self) -> Pointer<'_, AbiStatus> {
        self.0.replaced_by(&mut self.1)
    }
}

impl Drop for OneStatus<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.0.is_null() {
            self.1[0].store(self.0);
        }
    }
}

/// The same for an array.
pub struct Statuses<'a>(Pointer<'a, Status>, SmallVec<[AbiStatus; 16]>);

impl<'a> Statuses<'a> {
    #[inline(always)]
    pub fn new(original: Pointer<'a, Status>, length: c_int) -> Self {
        let original = unless_ignored(original);
        let blanks = SmallVec::from_elem(AbiStatus::BLANK, original.length(length));
        Self(original, blanks)
    }

    #[inline(always)]
    pub fn pointer(&mut self) -> Pointer<'_, AbiStatus> {
        self.0.replaced_by(&mut self.1)
    }
}

impl Drop for Statuses<'_> {
    fn drop(&mut self) {
        for (index, status) in self.1.iter().enumerate() {
            status.store(self.0.at(index));
        }
    }
}

/// The conversions between C and Fortran.
pub fn copy(from: Pointer<Status>, to: Pointer<Status>) -> c_int {
    match unless_ignored(from).get() {
        Some(status) if !unless_ignored(to).is_null() => to.set(status),
        // This raises the error for a missing status.
        _ => return abi::Status_c2f(None.into(), None.into()),
    }
    0
}
