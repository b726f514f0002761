//! Which bytes of a file a call moves, and a cursor that walks them as their layout is stored.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use rmpi_engine::{Layout, RecvBuffer, SendBuffer, Stripe, Stripes};

/// How many stripes of a region decide whether its runs are long.
const SAMPLED_STRIPES: usize = 1024;

/// The program's memory in a call.
#[derive(Clone, Copy)]
pub enum Data {
    /// It goes to the file.
    Write(SendBuffer),
    /// It is filled from the file, as far as that goes.
    Read(RecvBuffer),
    /// The same, but it is an error if the file ends first.
    ReadExact(RecvBuffer),
}

impl Data {
    /// Its length in bytes.
    pub fn bytes(self) -> usize {
        match self {
            Self::Write(data) => data.len(),
            Self::Read(buffer) | Self::ReadExact(buffer) => buffer.len(),
        }
    }

    /// Whether it goes to the file.
    pub fn is_write(self) -> bool {
        matches!(self, Self::Write(_))
    }

    pub(crate) fn is_missed_by(self, moved: usize) -> bool {
        matches!(self, Self::ReadExact(buffer) if moved < buffer.len())
    }
}

/// One rank's part in a read or a write.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    /// Where in the file. It must be as long as the data.
    pub region: Region<'a>,
    /// Where in memory.
    pub data: Data,
}

/// Some of the packed bytes of a layout that is repeated through a file.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    tile: &'a Layout,
    /// Where the first tile lies that has any of the bytes, and how many tiles have.
    origin: isize,
    tiles: usize,
    /// The packed bytes of that tile that come before the region.
    skip: usize,
    len: usize,
}

impl<'a> Region<'a> {
    /// `len` packed bytes from `offset` on, where the first tile lies at `displacement`. There is none if that would reach
    /// outside the largest file.
    pub fn new(displacement: u64, tile: &'a Layout, offset: u64, len: usize) -> Option<Self> {
        if len == 0 {
            return Some(Self {
                tile,
                origin: 0,
                tiles: 0,
                skip: 0,
                len,
            });
        }
        let first = isize::try_from(offset.checked_div(tile.size() as u64)?).ok()?;
        let origin = first
            .checked_mul(tile.extent())?
            .checked_add_unsigned(displacement as usize)?;
        let skip = offset as usize % tile.size();
        let tiles = skip.checked_add(len)?.div_ceil(tile.size());
        let bounds = tile.bounds_of(tiles);
        let fits = bounds.start.checked_add(origin)? >= 0
            && bounds.end.checked_add(origin.max(0))? < isize::MAX;
        fits.then_some(Self {
            tile,
            origin,
            tiles,
            skip,
            len,
        })
    }

    /// Where its first byte lies.
    pub fn start(self) -> Option<u64> {
        self.cursor().offset()
    }

    /// Offsets between which it lies.
    pub(crate) fn bounds(self) -> Range<u64> {
        let Range { start, end } = self.tile.bounds_of(self.tiles);
        (self.origin + start) as u64..(self.origin + end) as u64
    }

    pub(crate) fn cursor(self) -> Cursor<'a> {
        Cursor {
            stripes: self.tile.stripes(self.tiles, self.origin).after(self.skip),
            passed: 0,
            end: self.len,
        }
    }

    /// The mean length of its runs, judged by its start.
    pub(crate) fn run_bytes(self) -> usize {
        let mut cursor = self.cursor();
        let stripes = std::iter::from_fn(|| cursor.next());
        let runs: usize = stripes.take(SAMPLED_STRIPES).map(|it| it.count).sum();
        cursor.passed / runs.max(1)
    }
}

/// Evenly spaced blocks within a window of a file, as they travel between ranks. A window is shorter than 4 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Piece {
    /// From the window's start.
    pub offset: u32,
    pub block_bytes: u32,
    pub count: u32,
    pub stride: u32,
}

impl Piece {
    pub fn end(self) -> usize {
        (self.offset + (self.count - 1) * self.stride + self.block_bytes) as usize
    }

    /// Adds `next` if that is one block that continues this piece, and says whether it has.
    fn absorb(&mut self, next: Self) -> bool {
        let stride = match self.count {
            1 => next.offset.saturating_sub(self.offset),
            _ => self.stride,
        };
        let continues = (next.count, next.block_bytes) == (1, self.block_bytes)
            && stride >= self.block_bytes
            && next.offset == self.offset + self.count * stride;
        if continues {
            self.stride = stride;
            self.count += 1;
        }
        continues
    }
}

/// Where `pieces` lie in a copy of their window from which the first `dropped` bytes are missing.
pub fn layout_of(pieces: &[Piece], dropped: usize) -> Layout {
    let part = |piece: &Piece| {
        let block = Layout::block(piece.block_bytes as usize)?;
        let blocks = Layout::stride(piece.count as usize, piece.stride as isize, &block)?;
        Some((piece.offset as isize - dropped as isize, blocks))
    };
    Layout::list(pieces.iter().map_while(part)).expect("a window's offsets are small")
}

/// What is left of a region.
#[derive(Clone, Default)]
pub struct Cursor<'a> {
    stripes: Stripes<'a>,
    /// The packed bytes that have been taken.
    pub passed: usize,
    /// Nothing is taken beyond this many.
    pub end: usize,
}

impl Cursor<'_> {
    pub fn peek(&mut self) -> Option<Stripe> {
        let left = self.end - self.passed;
        (left > 0).then(|| self.stripes.peek(left))?
    }

    /// Where the next byte lies.
    pub fn offset(&mut self) -> Option<u64> {
        self.peek().map(|stripe| stripe.offset as u64)
    }

    fn take(&mut self, stripe: Stripe) {
        self.stripes.consume(stripe);
        self.passed += stripe.bytes();
    }

    fn next(&mut self) -> Option<Stripe> {
        self.peek().inspect(|&stripe| self.take(stripe))
    }

    /// Takes the blocks that follow each other with no gap, and gives their offset and their packed bytes.
    pub fn take_run(&mut self) -> Option<(u64, Range<usize>)> {
        let (offset, first) = (self.offset()?, self.passed);
        while let Some(stripe) = self.peek()
            && stripe.offset as u64 == offset + (self.passed - first) as u64
        {
            let is_dense = stripe.stride == stripe.block_bytes as isize;
            let count = if is_dense { stripe.count } else { 1 };
            self.take(Stripe { count, ..stripe });
        }
        Some((offset, first..self.passed))
    }

    /// Takes the next bytes for as long as they lie in `window`, and `goes_on` accepts their stripe and the pieces so far.
    pub fn take_pieces(
        &mut self,
        window: Range<u64>,
        goes_on: impl Fn(Stripe, &[Piece]) -> bool,
    ) -> Vec<Piece> {
        let mut pieces: Vec<Piece> = Vec::new();
        while let Some(mut stripe) = self.peek()
            && window.contains(&(stripe.offset as u64))
            && goes_on(stripe, &pieces)
        {
            let room = (window.end - stripe.offset as u64) as usize;
            stripe.count = match room.checked_sub(stripe.block_bytes) {
                Some(spare) if stripe.stride >= stripe.block_bytes as isize => {
                    stripe.count.min(spare / stripe.stride as usize + 1)
                }
                _ => 1,
            };
            stripe.block_bytes = stripe.block_bytes.min(room);
            self.take(stripe);
            let piece = Piece {
                offset: (stripe.offset as u64 - window.start) as u32,
                block_bytes: stripe.block_bytes as u32,
                count: stripe.count as u32,
                stride: if stripe.count > 1 {
                    stripe.stride as u32
                } else {
                    0
                },
            };
            if !pieces.last_mut().is_some_and(|last| last.absorb(piece)) {
                pieces.push(piece);
            }
        }
        pieces
    }
}
