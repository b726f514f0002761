//! What messages and receives are matched by.

/// What a receive wants or, without wildcards, what a message is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
pub struct Pattern {
    pub context: u64,
    /// A world rank.
    pub source: Option<u32>,
    pub tag: Option<u32>,
}

/// The ways in which a pattern can have wildcards: none, the source, the tag, or both.
pub const SHAPES: usize = 4;

impl Pattern {
    #[inline(always)]
    pub fn accepts(&self, message: &Self) -> bool {
        self.context == message.context
            && (self.source.is_none() || self.source == message.source)
            && (self.tag.is_none() || self.tag == message.tag)
    }

    /// Which of the [`SHAPES`] this has.
    pub(super) fn shape(&self) -> usize {
        usize::from(self.source.is_none()) | usize::from(self.tag.is_none()) << 1
    }

    /// The pattern of that shape which accepts this message.
    pub(super) fn widened(&self, shape: usize) -> Self {
        Self {
            source: self.source.filter(|_| shape & 1 == 0),
            tag: self.tag.filter(|_| shape & 2 == 0),
            ..*self
        }
    }
}
