//! A window's memory as the processor reaches it: its owner's own, or a neighbour's that is mapped.
//!
//! Every update of an element is made here, by its origin or by its target, and under the same lock. So none is lost,
//! whichever way it has come. An adapter's atomics would not respect that lock.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use rmpi_transport::{RawSpanMut, Span};

use super::access::Update;
use super::locks::{Locks, ZONE_BYTES};
use crate::layout::{Layout, RecvBuffer, Stripe};

#[derive(Clone, Copy)]
pub struct Memory {
    /// The address of offset 0. In a dynamic window that is null.
    pub base: usize,
    pub locks: NonNull<Locks>,
    /// Whether it is one `u64` that is only added to and fetched, for which the processor needs no lock.
    pub is_counter: bool,
}

impl Memory {
    /// # Safety
    /// The bytes must lie within the window, and the span may be used only while that is open.
    #[inline(always)]
    pub unsafe fn span(self, offset: isize, bytes: usize) -> RawSpanMut {
        let start = std::ptr::with_exposed_provenance_mut(self.base.wrapping_add_signed(offset));
        // SAFETY: the caller's.
        unsafe { RawSpanMut::new(start, bytes) }
    }

    /// `count` elements of `layout` at `offset`.
    ///
    /// # Safety
    /// As for [`Self::span`], and the layout must stay for as long.
    #[inline(always)]
    pub unsafe fn elements(
        self,
        offset: isize,
        layout: &Layout,
        count: usize,
    ) -> Option<RecvBuffer> {
        // SAFETY: the caller's.
        unsafe { RecvBuffer::new(self.span(offset, 0).as_ptr(), count, layout) }
    }

    /// Updates the elements of `stripe`, and leaves their old values in `result` unless that is empty.
    ///
    /// # Safety
    /// The stripe must lie within the window, which must be open.
    #[inline(always)]
    pub unsafe fn update(self, stripe: Stripe, update: &Update, operand: Span, result: RecvBuffer) {
        if self.is_counter {
            // SAFETY: the caller's.
            return unsafe { self.count(operand, result) };
        }
        // SAFETY: an open window keeps the mapping that its locks lie in.
        let locks = unsafe { self.locks.as_ref() };
        if stripe.count == 1
            && stripe.offset as usize % ZONE_BYTES + stripe.block_bytes <= ZONE_BYTES
        {
            // SAFETY: the caller's.
            let place = unsafe { self.span(stripe.offset, stripe.block_bytes) };
            return locks.in_zone(
                stripe.offset as usize,
                #[inline(always)]
                || apply(update, place, operand, result, 0),
            );
        }
        // SAFETY: the caller's.
        unsafe { self.update_by_zones(locks, stripe, update, operand, result) }
    }

    /// # Safety
    /// As for [`Self::update`].
    #[inline(never)]
    unsafe fn update_by_zones(
        self,
        locks: &Locks,
        stripe: Stripe,
        update: &Update,
        operand: Span,
        result: RecvBuffer,
    ) {
        let mut done = 0;
        for mut offset in stripe.offsets() {
            let end = done + stripe.block_bytes;
            while done < end {
                let bytes = match ZONE_BYTES - offset as usize % ZONE_BYTES {
                    in_zone if end - done <= in_zone => end - done,
                    in_zone => (end - done)
                        .min(in_zone.next_multiple_of(update.element_bytes(stripe.block_bytes))),
                };
                // SAFETY: the caller's.
                let place = unsafe { self.span(offset, bytes) };
                let operand = operand.part(update.operand_of(done..done + bytes));
                locks.in_zone(offset as usize, || {
                    apply(update, place, operand, result, done)
                });
                done += bytes;
                offset += bytes as isize;
            }
        }
    }

    /// # Safety
    /// The window must be open, and be a counter's.
    #[inline(always)]
    unsafe fn count(self, operand: Span, result: RecvBuffer) {
        // SAFETY: a counter is aligned, and only used as this atomic.
        let counter = unsafe { AtomicU64::from_ptr(self.span(0, 0).as_ptr().cast()) };
        let addend = if operand.is_empty() {
            0
        } else {
            operand.read(0)
        };
        // AcqRel: pairs with the same of the other ranks.
        let old = counter.fetch_add(addend, Ordering::AcqRel);
        result.unpack(0, old.to_ne_bytes()[..result.len()].into());
    }
}

/// The old values go to `result` from `offset` on, unless that is empty.
#[inline(always)]
fn apply(update: &Update, place: RawSpanMut, operand: Span, result: RecvBuffer, offset: usize) {
    if !result.is_empty() {
        result.unpack(offset, place.span());
    }
    match update {
        Update::Reduce(_, reducer) => reducer.combine(place, operand, place.span()),
        Update::Replace(_) => place.copy_from(operand),
        Update::CompareSwap => compare_and_swap(place, operand),
        Update::Fetch(_) => {}
    }
}

fn compare_and_swap(place: RawSpanMut, operand: Span) {
    let bytes = place.len();
    if (0..bytes).all(|at| place.span().read::<u8>(at) == operand.read::<u8>(at)) {
        place.copy_from(operand.part(bytes..2 * bytes));
    }
}
