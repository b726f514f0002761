//! The constructors of derived datatypes. Each costs what its arguments are long, whatever the size
//! of the types that it is given.

use std::ops::Range;
use std::rc::Rc;

use rmpi_engine::{Element, Layout};

use super::definition::{Signature, Type};
use super::stripes::{self, Stripes};
use crate::failure::{Class, Failure, Outcome};

/// Elements of one type in a row.
pub struct Block {
    pub datatype: Rc<Type>,
    pub length: usize,
    /// In bytes. It is wide enough for any displacement times any extent.
    pub offset: i128,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Padding {
    None,
    /// Rounds the extent up to the alignment, as the compiler does for a struct.
    ToAlignment,
}

/// `count` blocks of `length` elements of `old`, each `stride` bytes after the one before.
pub fn strided(count: usize, length: usize, stride: i128, old: &Rc<Type>) -> Outcome<Type> {
    if count == 0 || length == 0 {
        return Ok(Type::default());
    }
    let build = || {
        let stride = if count > 1 {
            stride.try_into().ok()?
        } else {
            0
        };
        // The first and the last block decide the bounds.
        let mut summary = Summary::default();
        summary.include(old, length, 0)?;
        summary.include(old, length, (count as isize - 1).checked_mul(stride)?)?;
        summary.signature.push(count.checked_mul(length)?, old)?;
        let block = Layout::stride(length, old.extent(), &old.layout)?;
        summary.stripes =
            stripes::repeat(old.stripes_of(length), block.bounds(), count, stride).collect();
        summary.finish(Layout::stride(count, stride, &block)?, Padding::None)
    };
    build().ok_or_else(too_large)
}

/// The type that consists of `blocks`.
pub fn listed(blocks: impl Iterator<Item = Outcome<Block>>, padding: Padding) -> Outcome<Type> {
    let mut summary = Summary::default();
    let mut items = Vec::new();
    for block in blocks {
        let block = block?;
        if block.length == 0 {
            continue;
        }
        let old = &block.datatype;
        let offset = block.offset.try_into().map_err(|_| too_large())?;
        summary
            .include(old, block.length, offset)
            .and(summary.signature.push(block.length, old))
            .ok_or_else(too_large)?;
        summary.stripes.clear();
        if items.is_empty() {
            summary
                .stripes
                .extend(old.stripes_of(block.length).map(|it| it.moved(offset)));
        }
        let layout = Layout::stride(block.length, old.extent(), &old.layout);
        items.push((offset, layout.ok_or_else(too_large)?));
    }
    Layout::list(items)
        .and_then(|layout| summary.finish(layout, padding))
        .ok_or_else(too_large)
}

/// The data of `old`, with other bounds.
pub fn resized(old: &Rc<Type>, lower_bound: isize, extent: isize) -> Type {
    let mut signature = Signature::default();
    signature.push(1, old);
    Type {
        layout: old.layout.clone().with_extent(extent),
        lower_bound,
        stripes: old.stripes.clone(),
        element: old.element,
        basic: old.basic,
        alignment: old.alignment,
        is_resized: true,
        signature,
        ..Type::default()
    }
}

/// A type that behaves as `old` does.
pub fn duplicate(old: &Rc<Type>) -> Type {
    Type {
        reducers: old.reducers.clone(),
        is_resized: old.is_resized,
        is_committed: old.is_committed.clone(),
        basis: old.basis,
        ..resized(old, old.lower_bound, old.extent())
    }
}

/// What a part of an array has of one dimension: `block` indices in every `period`, from `first` on.
pub struct Dimension {
    pub size: usize,
    pub first: usize,
    pub block: usize,
    pub period: usize,
}

/// A part of an array of `old`, with the extent of the whole. The dimension that varies fastest comes first.
pub fn array(dimensions: impl Iterator<Item = Dimension>, old: &Rc<Type>) -> Outcome<Type> {
    let mut array = duplicate(old);
    for dimension in dimensions {
        let Dimension {
            size,
            first,
            block,
            period,
        } = dimension;
        let row = Rc::new(array);
        let bytes = |rows: usize| rows as i128 * row.extent() as i128;
        let remaining = size.saturating_sub(first);
        let periods = remaining.checked_div(period).unwrap_or(0);
        let last = periods * period;
        let blocks = [
            Block {
                datatype: strided(periods, block, bytes(period), &row)?.into(),
                length: periods.min(1),
                offset: bytes(first),
            },
            Block {
                datatype: row.clone(),
                length: block.min(remaining - last),
                offset: bytes(first + last),
            },
        ];
        let extent = bytes(size).try_into().map_err(|_| too_large())?;
        let part = listed(blocks.into_iter().map(Ok), Padding::None)?;
        array = resized(&part.into(), 0, extent);
    }
    Ok(array)
}

fn too_large() -> Failure {
    Class::Arg.because("the datatype is too large")
}

/// What a new type inherits from its blocks, apart from their layouts.
#[derive(Default)]
struct Summary {
    /// Of the blocks that have data.
    data_bounds: Option<Range<isize>>,
    /// Of the blocks whose types were resized. If there is one, the others do not count.
    resized_bounds: Option<Range<isize>>,
    element: Option<Element>,
    basic: Option<usize>,
    alignment: usize,
    stripes: Vec<Stripes>,
    signature: Signature,
}

impl Summary {
    /// Takes in `length` elements of `old` at `offset`, at least one. `None` means overflow.
    fn include(&mut self, old: &Type, length: usize, offset: isize) -> Option<()> {
        let last = offset.checked_add(old.extent().checked_mul(length as isize - 1)?)?;
        let lower = offset.min(last).checked_add(old.lower_bound)?;
        let upper = offset
            .max(last)
            .checked_add(old.lower_bound)?
            .checked_add(old.extent())?;
        let widen = |bounds: &mut Option<Range<isize>>| {
            // The compiler would compare before it tests for `None`, and Valgrind would report that.
            let so_far = std::hint::black_box(bounds.get_or_insert(lower..upper));
            *so_far = so_far.start.min(lower)..so_far.end.max(upper);
        };
        if old.size() > 0 {
            let is_first = self.data_bounds.is_none();
            self.element = old
                .element
                .filter(|_| is_first || self.element == old.element);
            self.basic = old.basic.filter(|_| is_first || self.basic == old.basic);
            self.alignment = self.alignment.max(old.alignment);
            widen(&mut self.data_bounds);
        }
        if old.is_resized {
            widen(&mut self.resized_bounds);
        }
        Some(())
    }

    fn finish(self, layout: Layout, padding: Padding) -> Option<Type> {
        let is_resized = self.resized_bounds.is_some();
        let bounds = self.resized_bounds.or(self.data_bounds).unwrap_or_default();
        let mut extent = bounds.end.checked_sub(bounds.start)?;
        if padding == Padding::ToAlignment && !is_resized {
            let alignment = self.alignment.max(1) as isize;
            extent = extent.saturating_add(extent.wrapping_neg().rem_euclid(alignment));
        }
        Some(Type {
            layout: layout.with_extent(extent),
            lower_bound: bounds.start,
            stripes: self.stripes,
            element: self.element,
            basic: self.basic,
            alignment: self.alignment,
            is_resized,
            signature: self.signature,
            ..Type::default()
        })
    }
}
