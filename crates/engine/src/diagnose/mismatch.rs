//! Finds collective calls that differ between ranks, and counts messages that were never received.

use rmpi_control::diagnosis;
use rmpi_transport::Header;

use crate::envelope::Envelope;
use crate::error::{Error, ErrorKind};
use crate::tuning::REMEMBERED_CALLS;

/// A call's envelope, in an order that keeps the compiler from copying two fields with one load. They have just been
/// stored one by one, and such a load would wait for every earlier store, that of the call's first message included.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Remembered {
    label: u32,
    context: u64,
    detail: u32,
    bytes: u64,
}

impl Remembered {
    fn envelope(self) -> Envelope {
        Envelope(Header {
            label: self.label,
            detail: self.detail,
            fields: [self.context, 0, self.bytes],
        })
    }
}

/// This rank's latest collective calls, to hold other ranks' messages against.
pub struct Mismatches {
    rank: usize,
    /// A ring.
    calls: Box<[Remembered; REMEMBERED_CALLS]>,
    count: usize,
}

impl Mismatches {
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            calls: Box::new([Remembered::default(); REMEMBERED_CALLS]),
            count: 0,
        }
    }

    #[inline(always)]
    pub fn remember(&mut self, call: &Envelope) {
        let Header {
            label,
            detail,
            fields: [context, _, bytes],
        } = call.0;
        self.calls[self.count % REMEMBERED_CALLS] = Remembered {
            label,
            context,
            detail,
            bytes,
        };
        self.count += 1;
    }

    /// The call that was remembered last.
    pub fn latest(&self) -> Envelope {
        self.calls[self.count.wrapping_sub(1) % REMEMBERED_CALLS].envelope()
    }

    /// This rank's own arguments to the collective that `message` belongs to, if it has begun that and still knows them.
    fn own_call(&self, message: &Envelope) -> Option<Envelope> {
        (self.count.saturating_sub(REMEMBERED_CALLS)..self.count)
            .rev()
            .map(|number| self.calls[number % REMEMBERED_CALLS].envelope())
            .filter(|call| call.context() == message.context())
            .take_while(|call| call.tag().wrapping_sub(message.tag()) as i32 >= 0)
            .find(|call| call.tag() == message.tag())
    }

    /// Fails if this rank has passed something else to the collective that a message of `peer` belongs to.
    pub fn check_message(&self, peer: usize, message: &Envelope) -> Result<(), Error> {
        match self.own_call(message) {
            Some(mine) if !message.is_same_call(&mine) => {
                Err(self.error(peer, message, Some(mine)))
            }
            _ => Ok(()),
        }
    }

    /// The error for a collective's message that this rank's call has not asked for.
    pub fn stray_error(&self, peer: usize, message: &Envelope) -> Error {
        // With equal arguments, only the counts of a variable-count call can have differed.
        self.error(
            peer,
            message,
            self.own_call(message).map(|mine| mine.with_bytes(0)),
        )
    }

    /// The error for a message that does not fit `mine`, which is the envelope that this rank expected, if it knows.
    #[cold]
    pub fn error(&self, peer: usize, message: &Envelope, mine: Option<Envelope>) -> Error {
        let mut theirs = message.describe_call();
        let mine = match mine {
            Some(mine) if message.is_same_call(&mine) => {
                theirs += &format!(" and sent {}", message.element().amount(message.bytes()));
                format!(
                    "{} and expected {}",
                    mine.describe_call(),
                    mine.element().amount(mine.bytes())
                )
            }
            Some(mine) => mine.describe_call(),
            None => "nothing that matches it".into(),
        };
        Error::new(
            ErrorKind::CollectiveMismatch,
            diagnosis::mismatched((self.rank, &mine), (peer, &theirs)),
        )
    }
}

/// The messages that were never received.
pub struct Strays {
    rank: usize,
    /// Their number, and a description of the first.
    found: Option<(u64, String)>,
}

impl Strays {
    pub fn new(rank: usize) -> Self {
        Self { rank, found: None }
    }

    pub fn count(&mut self, peer: usize, message: &Envelope) {
        let describe = || {
            let amount = message.element().amount(message.bytes());
            format!(
                "{amount} from rank {peer} to rank {}, tag {}",
                self.rank,
                message.tag()
            )
        };
        self.found.get_or_insert_with(|| (0, describe())).0 += 1;
    }

    pub fn take(&mut self) -> Option<(u64, String)> {
        self.found.take()
    }
}
