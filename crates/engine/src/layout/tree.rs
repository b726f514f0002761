//! The description of a layout, and the constructors that keep it in normal form.
//!
//! In normal form no part of a layout is empty, every stride and list has at least two parts, and whatever is one block
//! in memory is stored as one. So a walk visits fewer inner nodes than blocks.

use std::ops::Range;
use std::rc::Rc;

/// Where the bytes of one element lie, as offsets from the element's address. Cloning takes constant time.
///
/// A constructor gives `None` if the size, or the offset of any byte, does not fit in an `isize`.
#[derive(Clone, Default)]
pub struct Layout {
    pub(super) root: Part,
    extent: isize,
}

/// A block, a stride or a list at an offset.
#[derive(Clone, Default)]
pub(super) struct Part {
    /// Of the lowest byte.
    pub offset: isize,
    /// The number of packed bytes.
    pub size: usize,
    /// `None` for a block.
    pub node: Option<Rc<Node>>,
}

/// A stride or a list. Its offsets count from its lowest byte.
pub(super) struct Node {
    /// The distance from its lowest byte to the end of its highest.
    width: isize,
    pub shape: Shape,
}

pub(super) enum Shape {
    /// Copies of `first`, each `stride` bytes after the one before. The size of the whole gives their number.
    Stride {
        first: Part,
        stride: isize,
    },
    List(Vec<Entry>),
}

pub(super) struct Entry {
    /// How many packed bytes of the list come before this entry.
    pub packed_offset: usize,
    pub part: Part,
}

impl Layout {
    /// `size` bytes at offset 0.
    pub fn block(size: usize) -> Option<Self> {
        isize::try_from(size).ok()?;
        Some(Self::of(Part {
            offset: 0,
            size,
            node: None,
        }))
    }

    /// `count` copies of `inner`, the first at offset 0 and each `stride` bytes after the one before.
    pub fn stride(count: usize, stride: isize, inner: &Self) -> Option<Self> {
        inner.root.repeated(count, stride).map(Self::of)
    }

    /// Each inner layout at its offset, packed in the order given.
    pub fn list(items: impl IntoIterator<Item = (isize, Self)>) -> Option<Self> {
        let mut entries: Vec<Entry> = Vec::new();
        let mut size = 0;
        for (offset, inner) in items {
            if inner.size() == 0 {
                continue;
            }
            let part = inner.root.moved(offset)?;
            let packed_offset = size;
            size = checked_size(part.size.checked_add(size))?;
            match entries.last_mut() {
                Some(last) if last.part.is_continued_by(&part) => last.part.size += part.size,
                _ => entries.push(Entry {
                    packed_offset,
                    part,
                }),
            }
        }
        if entries.len() < 2 {
            let only = entries.pop().map(|entry| entry.part);
            return Some(Self::of(only.unwrap_or_default()));
        }
        let start = entries.iter().map(|entry| entry.part.offset).min()?;
        let end = entries.iter().map(|entry| entry.part.end()).max()?;
        let width = end.checked_sub(start)?;
        for entry in &mut entries {
            entry.part.offset -= start;
        }
        entries.shrink_to_fit();
        let shape = Shape::List(entries);
        Some(Self::of(Part {
            offset: start,
            size,
            node: Some(Rc::new(Node { width, shape })),
        }))
    }

    fn of(root: Part) -> Self {
        let extent = root.width();
        Self { root, extent }
    }

    /// The same bytes, with another [`Self::extent`].
    #[must_use]
    pub fn with_extent(self, extent: isize) -> Self {
        Self { extent, ..self }
    }

    /// The number of packed bytes in one element.
    #[inline]
    pub fn size(&self) -> usize {
        self.root.size
    }

    /// The distance from one element of a buffer to the next. Unless it was set, it is the length of [`Self::bounds`].
    #[inline]
    pub fn extent(&self) -> isize {
        self.extent
    }

    /// From the offset of an element's lowest byte to the end of its highest.
    pub fn bounds(&self) -> Range<isize> {
        self.root.offset..self.root.end()
    }

    /// The same for `count` elements. It saturates.
    pub fn bounds_of(&self, count: usize) -> Range<isize> {
        let Range { start, end } = self.bounds();
        let to_last = self.extent.saturating_mul(count.saturating_sub(1) as isize);
        start.saturating_add(to_last.min(0))..end.saturating_add(to_last.max(0))
    }

    /// Whether `count` elements are one block, which then starts at the start of [`Self::bounds`].
    #[inline]
    pub fn is_contiguous(&self, count: usize) -> bool {
        let has_no_gap = count == 1 || self.extent == self.size() as isize;
        count == 0 || self.size() == 0 || self.root.node.is_none() && has_no_gap
    }
}

fn checked_size(size: Option<usize>) -> Option<usize> {
    size.filter(|&size| isize::try_from(size).is_ok())
}

impl Part {
    fn width(&self) -> isize {
        self.node
            .as_ref()
            .map_or(self.size as isize, |node| node.width)
    }

    /// The constructors have checked that this does not overflow.
    fn end(&self) -> isize {
        self.offset + self.width()
    }

    fn moved(self, distance: isize) -> Option<Self> {
        let offset = self.offset.checked_add(distance)?;
        offset.checked_add(self.width())?;
        Some(Self { offset, ..self })
    }

    /// Whether both are blocks, and `next` starts where this one ends.
    fn is_continued_by(&self, next: &Self) -> bool {
        self.node.is_none() && next.node.is_none() && self.end() == next.offset
    }

    fn repeated(&self, count: usize, stride: isize) -> Option<Self> {
        let size = checked_size(self.size.checked_mul(count))?;
        if size == 0 {
            return Some(Self::default());
        }
        if count == 1 {
            return Some(self.clone());
        }
        let to_last = stride.checked_mul(count as isize - 1)?;
        let width = self.width().checked_add(to_last.checked_abs()?)?;
        let offset = self.offset.checked_add(to_last.min(0))?;
        offset.checked_add(width)?;
        let shape = match self.node.as_deref().map(|node| &node.shape) {
            None if stride == self.size as isize => None,
            // Strides that continue each other are one longer stride, which the inner loop packs faster.
            Some(Shape::Stride {
                first,
                stride: inner_stride,
            }) if inner_stride.checked_mul((self.size / first.size) as isize) == Some(stride) => {
                Some(Shape::Stride {
                    first: first.clone().moved(-to_last.min(0))?,
                    stride: *inner_stride,
                })
            }
            _ => Some(Shape::Stride {
                first: Self {
                    offset: -to_last.min(0),
                    ..self.clone()
                },
                stride,
            }),
        };
        Some(Self {
            offset,
            size,
            node: shape.map(|shape| Rc::new(Node { width, shape })),
        })
    }
}

impl Node {
    /// Moves the nodes that nothing else refers to out of this one, and into `orphans`.
    fn release_children(&mut self, orphans: &mut Vec<Self>) {
        let mut release =
            |part: &mut Part| orphans.extend(part.node.take().and_then(Rc::into_inner));
        match &mut self.shape {
            Shape::Stride { first, .. } => release(first),
            Shape::List(entries) => entries
                .iter_mut()
                .for_each(|entry| release(&mut entry.part)),
        }
    }
}

impl Drop for Node {
    /// A loop, because a program can nest lists more deeply than the stack allows recursion.
    fn drop(&mut self) {
        let mut orphans = Vec::new();
        self.release_children(&mut orphans);
        while let Some(mut orphan) = orphans.pop() {
            orphan.release_children(&mut orphans);
        }
    }
}
