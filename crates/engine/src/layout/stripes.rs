//! Walks the blocks of a layout in their packed order, as they are stored: evenly spaced ones come as one stripe.

use smallvec::SmallVec;

use super::tree::{Entry, Layout, Part, Shape};

/// Blocks of one length, evenly spaced.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stripe {
    /// That of the first block.
    pub offset: isize,
    /// The length of each.
    pub block_bytes: usize,
    /// How many there are.
    pub count: usize,
    /// From the start of one to the start of the next.
    pub stride: isize,
}

impl Stripe {
    /// A single block.
    #[inline(always)]
    pub fn block(offset: isize, block_bytes: usize) -> Self {
        Self {
            offset,
            block_bytes,
            count: 1,
            stride: 0,
        }
    }

    /// The bytes of all its blocks.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.block_bytes * self.count
    }

    /// Where each block starts.
    #[inline(always)]
    pub fn offsets(self) -> impl Iterator<Item = isize> {
        (0..self.count).map(move |index| self.offset + index as isize * self.stride)
    }
}

/// What is left of some elements. See [`Layout::stripes`].
#[derive(Clone, Default)]
pub struct Stripes<'a> {
    /// The next stripe, unless it has no blocks left, and how much of its first block has been taken.
    next: Stripe,
    taken: usize,
    /// The innermost is last.
    levels: SmallVec<[Level<'a>; 2]>,
}

#[derive(Clone, Copy)]
enum Level<'a> {
    Copies {
        part: &'a Part,
        origin: isize,
        stride: isize,
        left: usize,
    },
    Entries {
        entries: &'a [Entry],
        origin: isize,
    },
}

impl Layout {
    /// Those of `count` elements, of which the first is at `origin`. No offset of theirs may overflow.
    pub fn stripes(&self, count: usize, origin: isize) -> Stripes<'_> {
        if self.is_contiguous(count) {
            return Stripes::block(origin + self.bounds().start, count * self.size());
        }
        let (part, stride) = (&self.root, self.extent());
        Stripes {
            levels: [Level::Copies {
                part,
                origin,
                stride,
                left: count,
            }]
            .into_iter()
            .collect(),
            ..Stripes::default()
        }
    }
}

impl<'a> Stripes<'a> {
    /// Those of one block.
    #[inline(always)]
    pub fn block(offset: isize, bytes: usize) -> Self {
        Self {
            next: Stripe {
                count: bytes.min(1),
                ..Stripe::block(offset, bytes)
            },
            ..Self::default()
        }
    }

    /// The next blocks that have at most `bytes` together, or else so much of the next block. It takes nothing.
    #[inline]
    pub fn peek(&mut self, bytes: usize) -> Option<Stripe> {
        if self.next.count == 0 {
            self.next = self.walk()?;
        }
        let Stripe {
            offset,
            block_bytes,
            ..
        } = self.next;
        Some(match self.next {
            whole if self.taken == 0 && whole.bytes() <= bytes => whole,
            whole if self.taken == 0 && block_bytes <= bytes => Stripe {
                count: bytes / block_bytes,
                ..whole
            },
            _ => Stripe::block(
                offset + self.taken as isize,
                bytes.min(block_bytes - self.taken),
            ),
        })
    }

    /// Takes what [`Self::peek`] has just given.
    #[inline]
    pub fn consume(&mut self, stripe: Stripe) {
        self.taken += stripe.block_bytes;
        if self.taken == self.next.block_bytes {
            self.taken = 0;
            self.next.count -= stripe.count;
            self.next.offset = self
                .next
                .offset
                .wrapping_add(self.next.stride.wrapping_mul(stripe.count as isize));
        }
    }

    /// Passes over the first `bytes`, which must be fewer than all. It costs one step for each level of the layout.
    #[must_use]
    pub fn after(mut self, mut bytes: usize) -> Self {
        while self.next.count == 0 {
            match self.levels.last_mut() {
                None => return self,
                Some(Level::Copies {
                    part,
                    origin,
                    stride,
                    left,
                }) => {
                    let copies = bytes / part.size;
                    *origin += copies as isize * *stride;
                    *left -= copies;
                    bytes %= part.size;
                }
                Some(Level::Entries { entries, .. }) => {
                    let passed = entries.partition_point(|it| it.packed_offset <= bytes) - 1;
                    *entries = &entries[passed..];
                    bytes -= entries[0].packed_offset;
                }
            }
            self.next = self.descend().unwrap_or_default();
        }
        self.taken = bytes;
        self
    }

    fn walk(&mut self) -> Option<Stripe> {
        while !self.levels.is_empty() {
            if let Some(stripe) = self.descend() {
                return Some(stripe);
            }
        }
        None
    }

    /// Takes the next part of the innermost level. That is a stripe, or else becomes the innermost level.
    #[inline]
    fn descend(&mut self) -> Option<Stripe> {
        let (part, origin) = match self.levels.pop()? {
            Level::Copies {
                part,
                origin,
                stride,
                left,
            } if part.node.is_none() => {
                return Some(Stripe {
                    offset: origin + part.offset,
                    block_bytes: part.size,
                    count: left,
                    stride,
                });
            }
            Level::Copies {
                part,
                origin,
                stride,
                left,
            } => {
                let rest = Level::Copies {
                    part,
                    origin: origin.wrapping_add(stride),
                    stride,
                    left: left - 1,
                };
                self.levels.extend((left > 1).then_some(rest));
                (part, origin)
            }
            Level::Entries { entries, origin } => {
                let (first, entries) = entries.split_first()?;
                self.levels
                    .extend((!entries.is_empty()).then_some(Level::Entries { entries, origin }));
                (&first.part, origin)
            }
        };
        let origin = origin + part.offset;
        self.levels
            .push(match part.node.as_deref().map(|node| &node.shape) {
                None => return Some(Stripe::block(origin, part.size)),
                Some(Shape::Stride { first, stride }) => Level::Copies {
                    part: first,
                    origin,
                    stride: *stride,
                    left: part.size / first.size,
                },
                Some(Shape::List(entries)) => Level::Entries { entries, origin },
            });
        None
    }
}

impl Iterator for Stripes<'_> {
    type Item = Stripe;

    fn next(&mut self) -> Option<Stripe> {
        self.peek(usize::MAX)
            .inspect(|&stripe| self.consume(stripe))
    }
}
