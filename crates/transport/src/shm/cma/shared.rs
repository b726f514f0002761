//! What a sender shares with the ranks that read its memory by CMA: its closed flag, and their requests for help.

use super::super::queue::Padded;
use super::super::sync::{AtomicBool, AtomicU8, AtomicU64, Ordering, fence};

/// The states of a request for help. A reader moves it out of all but `OFFERED` and `WRITING`, and the sender out of
/// `WRITING`. Both race to move it out of `OFFERED`.
const IDLE: u8 = 0;
const FILLING: u8 = 1;
const OFFERED: u8 = 2;
const WRITING: u8 = 3;
const WRITTEN: u8 = 4;
const FAILED: u8 = 5;

/// A part of a message for its sender to write while the receiver reads the rest.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Help {
    /// The receiver.
    pub rank: u64,
    /// An address of the sender.
    pub source: u64,
    /// An address of the receiver.
    pub target: u64,
    pub bytes: u64,
}

/// One sender's. The request has cache lines of its own, since the sender polls it.
#[derive(Default)]
#[repr(C)]
pub struct Shared {
    request: Padded<Request>,
    is_closed: AtomicBool,
    /// What has been read from the sender, for its statistics.
    messages_read: AtomicU64,
    bytes_read: AtomicU64,
}

#[derive(Default)]
#[repr(C)]
struct Request {
    state: AtomicU8,
    /// A [`Help`].
    fields: [AtomicU64; 4],
}

impl Shared {
    /// From now on no read of the sender's memory counts, since the program may have it back.
    pub fn close(&self) {
        // Relaxed: the fence pairs with the one in `is_closed`.
        self.is_closed.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// If false, all that the caller has read of the sender's memory still belonged to a send.
    pub fn is_closed(&self) -> bool {
        fence(Ordering::SeqCst);
        // Relaxed: the fence pairs with the one in `close`.
        self.is_closed.load(Ordering::Relaxed)
    }

    pub fn count_read(&self, bytes: usize) {
        // Relaxed: pairs with nothing. The sender looks only after the FIN, which orders these.
        self.messages_read.fetch_add(1, Ordering::Relaxed);
        self.bytes_read.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// Messages and bytes.
    pub fn reads(&self) -> [u64; 2] {
        // Relaxed: see `count_read`.
        [&self.messages_read, &self.bytes_read].map(|count| count.load(Ordering::Relaxed))
    }

    /// Asks the sender for help, unless another reader has. If this returns true, [`Self::collect`] must follow.
    pub fn ask(
        &self,
        Help {
            rank,
            source,
            target,
            bytes,
        }: Help,
    ) -> bool {
        let Request { state, fields } = &self.request.0;
        // Acquire: pairs with the Releases in `collect`, so the last request is over before its fields change.
        if state
            .compare_exchange(IDLE, FILLING, Ordering::Acquire, Ordering::Relaxed)
            .is_err()
        {
            return false;
        }
        for (field, value) in fields.iter().zip([rank, source, target, bytes]) {
            // Relaxed: published by the next store.
            field.store(value, Ordering::Relaxed);
        }
        // Release: pairs with the Acquire in `serve`.
        state.store(OFFERED, Ordering::Release);
        true
    }

    /// Ends the reader's request, and says whether the sender has written its part. `None` means that it is writing.
    pub fn collect(&self) -> Option<bool> {
        let state = &self.request.0.state;
        // Release, here and below: pairs with the Acquire in `ask`. Acquire: pairs with the Release in `serve`.
        match state.compare_exchange(OFFERED, IDLE, Ordering::AcqRel, Ordering::Acquire) {
            Ok(_) => Some(false),
            Err(WRITING) => None,
            Err(outcome) => {
                state.store(IDLE, Ordering::Release);
                Some(outcome == WRITTEN)
            }
        }
    }

    /// Lets the sender `write` what a reader asks for, if one does. That says whether it worked.
    #[inline]
    pub fn serve(&self, write: impl FnOnce(Help) -> bool) {
        let Request { state, fields } = &self.request.0;
        // Relaxed: pairs with nothing, and only keeps an idle poll from taking the line. Acquire: pairs with the Release
        // in `ask`.
        let is_claimed = state.load(Ordering::Relaxed) == OFFERED
            && state
                .compare_exchange(OFFERED, WRITING, Ordering::Acquire, Ordering::Relaxed)
                .is_ok();
        if is_claimed {
            // Relaxed: ordered by the Acquire above.
            let [rank, source, target, bytes] =
                fields.each_ref().map(|field| field.load(Ordering::Relaxed));
            let outcome = if write(Help {
                rank,
                source,
                target,
                bytes,
            }) {
                WRITTEN
            } else {
                FAILED
            };
            // Release: pairs with the Acquire in `collect`, and publishes what was written.
            state.store(outcome, Ordering::Release);
        }
    }
}
