//! What the engine puts in a frame's header.
//!
//! | Frame | Label | Words | Payload |
//! |---|---|---|---|
//! | `Start` | tag | context and root, length, collective's length | the first piece |
//! | `Offer`, `Direct` | tag | the same | an [`Offer`] |
//! | `More` | | | the next piece of the last `Start` or `Offer` |
//! | `Clear` | the send | the receive, offset, length | perhaps a window |
//! | `Data` | the receive | offset | a piece |
//! | `Placed` | the receive | window, bytes written to it | |
//! | `Taken` | the send | the receive, offset, length | |
//! | `Grant` | a class of messages | how many | |
//! | `Throttle`, `Resume` | | | |

use bytemuck::{Pod, Zeroable};
use rmpi_transport::tuning::WHOLE_BYTES;
use rmpi_transport::{Header, Window};

use crate::matching::Pattern;
use crate::{Element, Operation};

const ROOT_BITS: u32 = 20;
const _: () = assert!(rmpi_control::MAX_RANKS <= 1 << ROOT_BITS);
/// Contexts are even. The odd one after each is for its communicator's collectives.
pub const MAX_CONTEXT: u64 = (1 << (64 - ROOT_BITS)) - 2;

/// The low byte of [`Header::detail`].
pub mod kind {
    use rmpi_transport::Header;

    /// A message that is sent whole, without waiting.
    pub const START: u8 = (Header::OPENS_MESSAGE | Header::CARRIES_DATA) as u8;
    /// A message that waits for a `CLEAR`, though its first part may follow at once.
    pub const OFFER: u8 = Header::OPENS_MESSAGE as u8;
    pub const MORE: u8 = Header::CARRIES_DATA as u8;
    pub const DATA: u8 = 4 | Header::CARRIES_DATA as u8;
    /// The receive is posted, and wants this part.
    pub const CLEAR: u8 = 4;
    /// The sender is done with a window.
    pub const PLACED: u8 = 8;
    /// The receiver's store of unmatched messages is over budget.
    pub const THROTTLE: u8 = 12;
    pub const RESUME: u8 = 16;
    /// An offer within a node with the data's address, which the statistics count apart.
    pub const DIRECT: u8 = 20;
    /// The receiver has copied this part itself.
    pub const TAKEN: u8 = 24;
    /// The sender is to offer this many messages with their address.
    pub const GRANT: u8 = 28;
}

/// The header of any frame but the first of a message.
pub fn header(kind: u8, label: usize, words: [usize; 3]) -> Header {
    Header {
        label: label as u32,
        detail: kind.into(),
        words: words.map(|word| word as u64),
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Offer {
    pub send: u32,
    /// How much follows without a `CLEAR`.
    pub eager_bytes: u32,
    /// Unless it is 0, the offer counts only if a posted receive claims this loan before the sender withdraws it.
    pub loan: u64,
    pub source: Source,
}

/// Where the receiver may copy a message from. Zeros mean nowhere.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Source {
    pub address: u64,
    /// The adapter's key, between nodes.
    pub key: u32,
    /// Within a node, whether the sender is free to copy a part itself.
    pub can_help: u32,
}

const _: () = assert!(size_of::<Offer>() <= WHOLE_BYTES && size_of::<Window>() <= WHOLE_BYTES);

macro_rules! collectives {
    ($($variant:ident $name:literal $is_rooted:literal,)*) => {
        /// Which collective a message belongs to.
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Collective { $($variant),* }

        /// Each one's name, and whether it has a root.
        const COLLECTIVES: &[(&str, bool)] = &[$(($name, $is_rooted)),*];
    };
}

collectives! {
    Barrier "barrier" false, Broadcast "broadcast" true, Reduce "reduce" true, Allreduce "allreduce" false,
    Scan "scan" false, ExclusiveScan "exclusive scan" false, ReduceScatter "reduce-scatter" false,
    Gather "gather" true, Gatherv "gatherv" true, Scatter "scatter" true, Scatterv "scatterv" true,
    Allgather "allgather" false, Allgatherv "allgatherv" false, Alltoall "alltoall" false, Alltoallv "alltoallv" false,
    Split "split" false, Duplicate "duplicate" false,
}

impl Collective {
    #[inline(always)]
    pub(crate) fn is_rooted(self) -> bool {
        COLLECTIVES[self as usize].1
    }
}

/// The header of a message's first frame. In a collective it repeats the call's arguments, so that no rank is handed
/// data from a call that differs from its own.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Envelope(pub Header);

impl Envelope {
    #[inline(always)]
    pub fn new(context: u64, tag: u32, element: Element, bytes: usize) -> Self {
        let detail = u32::from(kind::START) | (element.0 as u32) << 8;
        Self(Header {
            label: tag,
            detail,
            words: [context << ROOT_BITS, bytes as u64, 0],
        })
    }

    /// Adds a collective's arguments. `bytes` is a length that all ranks must agree on.
    #[inline(always)]
    pub fn of_call(
        mut self,
        collective: Collective,
        root: usize,
        operation: Option<Operation>,
        bytes: usize,
    ) -> Self {
        self.0.detail |=
            (collective as u32) << 16 | operation.map_or(0, |operation| operation as u32 + 1) << 24;
        self.0.words[0] |= root as u64;
        self.0.words[2] = bytes as u64;
        self
    }

    #[inline(always)]
    pub fn with_bytes(mut self, bytes: usize) -> Self {
        self.0.words[1] = bytes as u64;
        self
    }

    #[inline(always)]
    pub fn with_kind(mut self, kind: u8) -> Self {
        self.0.detail = self.0.detail & !0xff | u32::from(kind);
        self
    }

    #[inline(always)]
    pub fn kind(&self) -> u8 {
        self.0.detail as u8
    }

    #[inline(always)]
    pub fn context(&self) -> u64 {
        self.0.words[0] >> ROOT_BITS
    }

    #[inline(always)]
    pub fn is_collective(&self) -> bool {
        self.context() & 1 == 1
    }

    /// Differs between kinds of collective, and is 0 for other messages.
    #[inline(always)]
    pub fn collective_code(&self) -> usize {
        usize::from((self.0.detail >> 16) as u8) + usize::from(self.is_collective())
    }

    #[inline(always)]
    pub fn is_reduction(&self) -> bool {
        self.0.detail >> 24 != 0
    }

    /// In a collective, whether every rank sends before it receives.
    #[inline(always)]
    pub fn is_exchange(&self) -> bool {
        use Collective::{Allgather, Allgatherv, Allreduce, Alltoall, Alltoallv, ReduceScatter};
        let exchanges = [
            Allreduce,
            ReduceScatter,
            Allgather,
            Allgatherv,
            Alltoall,
            Alltoallv,
        ];
        exchanges
            .iter()
            .any(|&exchange| exchange as u8 == (self.0.detail >> 16) as u8)
    }

    /// In a collective, the number of the call on its communicator.
    #[inline(always)]
    pub fn tag(&self) -> u32 {
        self.0.label
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.0.words[1] as usize
    }

    #[inline(always)]
    pub fn element(&self) -> Element {
        Element(u64::from(self.0.detail >> 8 & 0xff))
    }

    /// What a receive is matched with, if this is from `peer`.
    #[inline(always)]
    pub fn pattern(&self, peer: usize) -> Pattern {
        Pattern {
            context: self.context(),
            source: Some(peer as u32),
            tag: Some(self.tag()),
        }
    }

    /// Equal for calls that agree, the element aside.
    #[inline(always)]
    pub fn fingerprint(&self) -> [u64; 2] {
        [
            self.0.words[0] << (64 - ROOT_BITS) | u64::from(self.0.detail >> 16),
            self.0.words[2],
        ]
    }

    /// Whether two ranks passed the same to a collective. Bytes may stand for any type, except in a reduction.
    #[inline(always)]
    pub fn is_same_call(&self, other: &Self) -> bool {
        let (mine, theirs) = (self.element(), other.element());
        self.fingerprint() == other.fingerprint()
            && (mine == theirs || !self.is_reduction() && mine.fits(theirs))
    }

    /// "allreduce of 4 f64 with Sum".
    pub fn call_words(&self) -> String {
        let (name, is_rooted) = COLLECTIVES
            .get((self.0.detail >> 16) as u8 as usize)
            .unwrap_or(&("a collective", false));
        let mut words = name.to_string();
        match self.0.words[2] as usize {
            0 if self.element() == Element::OPAQUE => {}
            _ if name.ends_with('v') => words += &format!(" of {}", self.element().name()),
            bytes => words += &format!(" of {}", self.element().amount(bytes)),
        }
        if let Some(operation) = (self.0.detail as usize >> 24)
            .checked_sub(1)
            .and_then(|code| Operation::NAMES.get(code))
        {
            words += &format!(" with {operation}");
        }
        match self.0.words[0] & ((1 << ROOT_BITS) - 1) {
            root if *is_rooted => words += &format!(", root {root}"),
            0 => {}
            digest => words += &format!(", counts hashing to {digest:05x}"),
        }
        words
    }
}
