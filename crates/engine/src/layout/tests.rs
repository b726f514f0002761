//! Layouts against a model that lists the offset of every byte.

use std::collections::HashSet;

use fastrand::Rng;
use rmpi_transport::{Span, SpanMut};

use super::{Layout, RecvBuffer, SendBuffer};

fn block(size: usize) -> Layout {
    Layout::block(size).unwrap()
}

fn repeat(offsets: &[isize], count: usize, stride: isize) -> Vec<isize> {
    (0..count as isize)
        .flat_map(|index| offsets.iter().map(move |offset| offset + index * stride))
        .collect()
}

/// Often one that makes the copies of `inner` touch or continue each other, since those are the cases that merge.
fn random_stride(rng: &mut Rng, inner: &Layout, offsets: &[isize]) -> isize {
    let step = match offsets {
        [first, second, ..] => second - first,
        _ => 1,
    };
    match rng.u8(0..5) {
        0 => inner.extent(),
        1 => step * offsets.len() as isize,
        2 => -inner.extent() - rng.isize(0..3),
        3 => inner.extent() + rng.isize(0..20),
        _ => rng.isize(-40..40),
    }
}

/// A layout, and the offset of each of its packed bytes.
fn random_layout(rng: &mut Rng, depth: usize) -> (Layout, Vec<isize>) {
    match if depth == 0 { 0 } else { rng.u8(0..5) } {
        0 => {
            let limit = rng.choice([2, 5, 18, 140]).unwrap();
            let size = rng.usize(0..limit);
            (block(size), (0..size as isize).collect())
        }
        1 | 2 => {
            let (inner, offsets) = random_layout(rng, depth - 1);
            let count = rng.usize(0..6);
            let stride = random_stride(rng, &inner, &offsets);
            let layout = Layout::stride(count, stride, &inner).unwrap();
            (layout, repeat(&offsets, count, stride))
        }
        _ => {
            let mut items = Vec::new();
            let mut all = Vec::new();
            let mut end = rng.isize(-50..50);
            for _ in 0..rng.usize(0..5) {
                let (inner, offsets) = random_layout(rng, depth - 1);
                let gap = if rng.bool() { 0 } else { rng.isize(-200..200) };
                let offset = end + gap - inner.bounds().start;
                end = offset + inner.bounds().end;
                all.extend(offsets.iter().map(|within| offset + within));
                items.push((offset, inner));
            }
            (Layout::list(items).unwrap(), all)
        }
    }
}

/// Ranges that cover `len` bytes, in random order.
fn random_fragments(rng: &mut Rng, len: usize) -> Vec<std::ops::Range<usize>> {
    let mut cuts: Vec<_> = (0..rng.usize(0..8)).map(|_| rng.usize(0..=len)).collect();
    cuts.extend([0, len]);
    cuts.sort_unstable();
    let mut fragments: Vec<_> = cuts.windows(2).map(|pair| pair[0]..pair[1]).collect();
    rng.shuffle(&mut fragments);
    fragments
}

fn packed(buffer: SendBuffer, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // SAFETY: the span is gone before the vector is used again.
    buffer.pack(offset, unsafe { SpanMut::of(&mut bytes) });
    bytes
}

fn check_against_model(seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let (layout, offsets) = random_layout(rng, 4);
    let bounds_of = |offsets: &[isize]| {
        let start = offsets.iter().min().map_or(0, |lowest| *lowest);
        start..offsets.iter().max().map_or(0, |highest| highest + 1)
    };
    assert_eq!(layout.size(), offsets.len(), "seed {seed}");
    assert_eq!(layout.bounds(), bounds_of(&offsets), "seed {seed}");

    let extent = random_stride(rng, &layout, &offsets);
    let layout = layout.with_extent(extent);
    let count = rng.usize(0..4);
    let offsets = repeat(&offsets, count, extent);
    let bounds = bounds_of(&offsets);
    let places: Vec<_> = offsets.iter().map(|it| it.abs_diff(bounds.start)).collect();
    let mut memory = vec![0; bounds.len()];
    rng.fill(&mut memory);
    let mut expected = memory.clone();
    let base = memory.as_mut_ptr().wrapping_offset(-bounds.start);
    // SAFETY: the memory covers the elements' bounds, and it and the layout outlive the buffer's use.
    let buffer = unsafe { RecvBuffer::new(base, count, &layout) }.unwrap();
    assert_eq!(buffer.len(), places.len(), "seed {seed}");
    let is_one_block = places.windows(2).all(|pair| pair[0] + 1 == pair[1]);
    assert_eq!(buffer.contiguous().is_some(), is_one_block, "seed {seed}");

    for range in random_fragments(rng, places.len()) {
        let bytes = packed(buffer.readable(), range.start, range.len());
        let wanted = places[range].iter().map(|&place| expected[place]);
        assert!(bytes.into_iter().eq(wanted), "seed {seed}");
    }

    // What a receive leaves in a byte that its layout covers twice is not defined.
    if places.iter().collect::<HashSet<_>>().len() == places.len() {
        let mut message = vec![0; rng.usize(0..=places.len())];
        rng.fill(&mut message);
        for range in random_fragments(rng, message.len()) {
            buffer.unpack(range.start, Span::from(&message[range]));
        }
        for (&place, &byte) in places.iter().zip(&message) {
            expected[place] = byte;
        }
        assert!(memory == expected, "seed {seed}");
    }
}

#[test]
fn random_layouts_agree_with_the_model() {
    for seed in 0..20_000 {
        let outcome = std::panic::catch_unwind(|| check_against_model(seed));
        assert!(outcome.is_ok(), "seed {seed}");
    }
}

#[test]
fn a_fragment_of_a_vast_layout_costs_only_its_bytes() {
    let memory = [1, 2, 3];
    let pair = Layout::stride(2, 2, &block(1)).unwrap();
    let layout = Layout::stride(1 << 40, 0, &pair).unwrap().with_extent(0);
    // SAFETY: every element lies in the same three bytes, which outlive the buffer, as the layout does.
    let buffer = unsafe { SendBuffer::new(memory.as_ptr(), 1 << 20, &layout) }.unwrap();
    assert_eq!(buffer.len(), 1 << 61);
    assert_eq!(packed(buffer, (1 << 61) - 3, 3), [3, 1, 3]);
}

#[test]
fn deep_nesting_needs_no_deep_stack() {
    const LEVELS: usize = 100_000;
    let mut layout = block(1);
    for level in 1..=LEVELS {
        let items = [(0, layout), (2 * level as isize, block(1))];
        layout = Layout::list(items).unwrap();
    }
    let memory: Vec<u8> = (0..=2 * LEVELS).map(|index| (index % 251) as u8).collect();
    // SAFETY: the memory covers the layout, and both outlive the buffer.
    let buffer = unsafe { SendBuffer::new(memory.as_ptr(), 1, &layout) }.unwrap();
    let bytes = packed(buffer, 0, LEVELS + 1);
    assert!(bytes.iter().eq(memory.iter().step_by(2)));
    assert_eq!(packed(buffer, 1, 1), [2]);
}

#[test]
fn offsets_from_a_null_base_are_addresses() {
    let first = [1_u8, 2];
    let second = Box::new([3_u8, 4]);
    let at = |bytes: &[u8; 2]| (bytes.as_ptr().expose_provenance() as isize, block(2));
    for (items, expected) in [
        (vec![at(&second)], &[3, 4][..]),
        (vec![at(&second), at(&first)], &[3, 4, 1, 2]),
    ] {
        let layout = Layout::list(items).unwrap();
        // SAFETY: the arrays and the layout outlive the buffer.
        let buffer = unsafe { SendBuffer::new(std::ptr::null(), 1, &layout) }.unwrap();
        assert_eq!(packed(buffer, 0, buffer.len()), expected);
    }
}

#[test]
fn overflow_is_refused() {
    let huge = block(1 << 62);
    assert!(Layout::block(usize::MAX).is_none());
    assert!(Layout::stride(2, 0, &huge).is_none());
    assert!(Layout::stride(3, isize::MIN / 2, &block(1)).is_none());
    assert!(Layout::list([(isize::MAX, block(1))]).is_none());
    assert!(Layout::list([(isize::MIN, block(1)), (0, block(1))]).is_none());
    assert!(Layout::list([(0, huge.clone()), (0, huge.clone())]).is_none());
    // SAFETY: no buffer is made.
    assert!(unsafe { SendBuffer::new(std::ptr::null(), 2, &huge) }.is_none());
}

#[test]
#[should_panic(expected = "a fragment lies within its buffer")]
fn a_fragment_past_the_end_panics() {
    let memory = [0; 3];
    let layout = Layout::stride(2, 2, &block(1)).unwrap();
    // SAFETY: the memory covers the layout, and both outlive the buffer.
    let buffer = unsafe { SendBuffer::new(memory.as_ptr(), 1, &layout) }.unwrap();
    packed(buffer, 1, 2);
}
