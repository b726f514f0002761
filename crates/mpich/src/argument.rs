//! Translated copies of what a pointer argument leads to. Each stores the call's results when it is dropped, so also if a
//! callback throws.

use std::ffi::c_int;

use smallvec::SmallVec;

use crate::abi;
use crate::kind::{Comm, Kind};
use crate::pointer::{Address, Pointer};

/// MPICH's `MPI_IN_PLACE`.
const IN_PLACE: Address = -1;

pub struct Single<'a, K: Kind> {
    original: Pointer<'a, K::Mpich>,
    before: K::Abi,
    value: [K::Abi; 1],
}

impl<'a, K: Kind> Single<'a, K> {
    /// For a value that the function only stores.
    #[inline(always)]
    pub fn output(original: Pointer<'a, K::Mpich>) -> Self {
        Self::new(original, K::UNSET)
    }

    /// For a value that the function reads, and may replace.
    #[inline(always)]
    pub fn changed(original: Pointer<'a, K::Mpich>) -> Self {
        Self::new(original, original.get().map_or(K::UNSET, K::to_abi))
    }

    #[inline(always)]
    fn new(original: Pointer<'a, K::Mpich>, before: K::Abi) -> Self {
        Self {
            original,
            before,
            value: [before],
        }
    }

    #[inline(always)]
    pub fn pointer(&mut self) -> Pointer<'_, K::Abi> {
        self.original.replaced_by(&mut self.value)
    }
}

impl<K: Kind> Drop for Single<'_, K> {
    #[inline(always)]
    fn drop(&mut self) {
        // A thread that cancels a request must not undo what another thread's wait has stored.
        if self.value[0] != self.before {
            self.original.set(K::to_mpich(self.value[0]));
        }
    }
}

pub struct Array<'a, K: Kind> {
    original: Pointer<'a, K::Mpich>,
    values: SmallVec<[K::Abi; 64]>,
    has_results: bool,
}

impl<'a, K: Kind> Array<'a, K> {
    pub fn input(original: Pointer<'a, K::Mpich>, length: impl Into<i64> + Copy) -> Self {
        let mut array = Self::changed(original, length);
        array.has_results = false;
        array
    }

    #[inline(always)]
    pub fn output(original: Pointer<'a, K::Mpich>, length: impl Into<i64>) -> Self {
        Self {
            original,
            values: SmallVec::from_elem(K::UNSET, original.length(length)),
            has_results: true,
        }
    }

    #[inline(always)]
    pub fn changed(original: Pointer<'a, K::Mpich>, length: impl Into<i64> + Copy) -> Self {
        let mut array = Self::output(original, length);
        for (value, given) in array.values.iter_mut().zip(original.all(length)) {
            *value = K::to_abi(given);
        }
        array
    }

    #[inline(always)]
    pub fn pointer(&mut self) -> Pointer<'_, K::Abi> {
        self.original.replaced_by(&mut self.values)
    }
}

impl<K: Kind> Drop for Array<'_, K> {
    fn drop(&mut self) {
        if !self.has_results {
            return;
        }
        for (index, &value) in self.values.iter().enumerate() {
            if value != K::UNSET {
                self.original.at(index).set(K::to_mpich(value));
            }
        }
    }
}

/// How many datatypes an alltoallw has for `buffer`, on `side` 0 to send and 1 to receive.
pub fn parts(buffer: Address, comm: c_int, is_among_neighbors: bool, side: usize) -> i64 {
    match buffer {
        IN_PLACE => 0,
        _ => abi::count_parts(Comm::to_abi(comm), is_among_neighbors, side) as i64,
    }
}
