//! What a message says about itself: what it is matched by, and what its receiver checks.

use rmpi_transport::Header;

use crate::element::Element;
use crate::matching::Pattern;
use crate::reduction::Operation;

/// A rank and a context share 64 bits.
pub const RANK_BITS: u32 = 20;
const _: () = assert!(rmpi_control::MAX_RANKS <= 1 << RANK_BITS);
/// A communicator has this many contexts: its own, that of its collectives, and the same two for its twin.
pub const CONTEXTS_EACH: u64 = 4;
/// Where messages lie that a matched probe has set aside. Every communicator's contexts are lower.
pub const PROBED_CONTEXT: u64 = (1 << (64 - RANK_BITS)) - CONTEXTS_EACH;

/// The kind of packet whose header an envelope is, as it stands. See [`crate::packet`].
pub const EAGER_KIND: u8 = (Header::OPENS_MESSAGE | Header::CARRIES_DATA) as u8;

macro_rules! collectives {
    ($($variant:ident $name:literal $is_rooted:literal,)*) => {
        /// Which collective a message belongs to.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Collective { $($variant),* }

        /// Each one's name, and whether it has a root.
        const COLLECTIVES: &[(&str, bool)] = &[$(($name, $is_rooted)),*];
    };
}

collectives! {
    Barrier "barrier" false,
    Broadcast "broadcast" true,
    Reduce "reduce" true,
    Allreduce "allreduce" false,
    Scan "scan" false,
    ExclusiveScan "exclusive scan" false,
    ReduceScatter "reduce-scatter" false,
    Gather "gather" true,
    Gatherv "gatherv" true,
    Scatter "scatter" true,
    Scatterv "scatterv" true,
    Allgather "allgather" false,
    Allgatherv "allgatherv" false,
    Alltoall "alltoall" false,
    Alltoallv "alltoallv" false,
    Split "split" false,
    Duplicate "duplicate" false,
    SparseAlltoall "sparse alltoall" false,
    GatherAtMost "gatherv" true,
    Window "the making of a window" false,
    Fence "a fence" false,
    FreeWindow "the freeing of a window" false,
}

impl Collective {
    #[inline(always)]
    pub(crate) fn is_rooted(self) -> bool {
        COLLECTIVES[self as usize].1
    }
}

/// It is kept as the header of an eager packet, so that the fast path neither encodes nor decodes. In a collective it
/// repeats the call's arguments, so that no rank is handed data from a call that differs from its own.
///
/// | Field | Holds |
/// |---|---|
/// | `label` | the tag; in a collective, the number of the call on its communicator |
/// | `detail`, from the low byte | the packet's kind, the element, the collective, its operation |
/// | `fields[0]` | the context, above a collective's root |
/// | `fields[1]` | the message's length |
/// | `fields[2]` | a length that a collective's ranks must agree on |
#[derive(Clone, Copy, Default, Debug, PartialEq)]
#[repr(transparent)]
pub struct Envelope(pub Header);

impl Envelope {
    #[inline(always)]
    pub fn new(context: u64, tag: u32, element: Element, bytes: usize) -> Self {
        let detail = u32::from(EAGER_KIND) | (element.0 as u32) << 8;
        Self(Header {
            label: tag,
            detail,
            fields: [context << RANK_BITS, bytes as u64, 0],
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
        self.0.fields[0] |= root as u64;
        self.0.fields[2] = bytes as u64;
        self
    }

    #[inline(always)]
    pub fn with_bytes(mut self, bytes: usize) -> Self {
        self.0.fields[1] = bytes as u64;
        self
    }

    #[inline(always)]
    pub fn context(&self) -> u64 {
        self.0.fields[0] >> RANK_BITS
    }

    #[inline(always)]
    pub fn is_collective(&self) -> bool {
        self.context() & 1 == 1
    }

    #[inline(always)]
    pub fn is_reduction(&self) -> bool {
        self.0.detail >> 24 != 0
    }

    #[inline(always)]
    pub fn tag(&self) -> u32 {
        self.0.label
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.0.fields[1] as usize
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

    /// Equal for collective calls that agree, the element aside.
    #[inline(always)]
    pub fn fingerprint(&self) -> [u64; 2] {
        [
            self.0.fields[0] << (64 - RANK_BITS) | u64::from(self.0.detail >> 16),
            self.0.fields[2],
        ]
    }

    #[inline(always)]
    pub fn is_of(&self, collective: Collective) -> bool {
        (self.0.detail >> 16) as u8 == collective as u8
    }

    /// Whether this message's sender passed the same to a collective as `call` says. Bytes may stand for any type, except
    /// in a reduction. Two ranks that exchange nothing in an alltoallv may pass different types.
    #[inline(always)]
    pub fn is_same_call(&self, call: &Self) -> bool {
        let elements_agree = self.element() == call.element()
            || !self.is_reduction() && self.element().fits(call.element())
            || self.is_of(Collective::Alltoallv) && self.bytes() == 0;
        self.fingerprint() == call.fingerprint() && elements_agree
    }

    /// "allreduce of 4 f64 with Sum".
    pub fn describe_call(&self) -> String {
        let collective = usize::from((self.0.detail >> 16) as u8);
        let &(name, is_rooted) = COLLECTIVES
            .get(collective)
            .unwrap_or(&("a collective", false));
        let mut text = name.to_string();
        match self.0.fields[2] as usize {
            0 if self.element() == Element::OPAQUE => {}
            _ if name.ends_with('v') || name.starts_with("sparse") => {
                text += &format!(" of {}", self.element().name())
            }
            bytes => text += &format!(" of {}", self.element().amount(bytes)),
        }
        let operation = (self.0.detail as usize >> 24).checked_sub(1);
        if let Some(operation) = operation.and_then(|code| Operation::NAMES.get(code)) {
            text += &format!(" with {operation}");
        }
        match self.0.fields[0] & ((1 << RANK_BITS) - 1) {
            root if is_rooted => text += &format!(", root {root}"),
            0 => {}
            digest => text += &format!(", counts hashing to {digest:05x}"),
        }
        text
    }
}
