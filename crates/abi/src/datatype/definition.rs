//! What the library knows about a datatype.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Range;
use std::rc::Rc;

use rmpi_engine::{Element, Layout, Reducer};

use super::stripes::{self, Stripes};

#[derive(Default)]
pub struct Type {
    /// Where one element's data lies. Its extent is the datatype's.
    pub layout: Layout,
    pub lower_bound: isize,
    /// Each covers all the data of one element. An irregular type has none.
    pub(super) stripes: Vec<Stripes>,
    /// What it is made of, if that is all one primitive type.
    pub element: Option<Element>,
    /// The handle of what it is made of, if that is all one predefined type.
    pub basic: Option<usize>,
    /// The vectorised reductions that the standard allows on a predefined type, by operation.
    pub reducers: Vec<Option<Reducer>>,
    pub(super) alignment: usize,
    /// Whether its bounds were set, and so override those of the data in any type made from it.
    pub(super) is_resized: bool,
    pub is_committed: Cell<bool>,
    pub signature: Signature,
    pub contents: Contents,
    /// Set if the program cannot free it.
    pub handle: Cell<Option<usize>>,
    /// The handle and the name of the predefined type that it is, or is a duplicate of.
    pub basis: Option<(usize, &'static str)>,
    /// Each reduction that passes its handle to a function of the program holds a clone.
    pub borrowers: Rc<()>,
}

/// The sequence of basic elements that a type consists of.
#[derive(Default)]
pub struct Signature {
    /// Set in a basic type. A complex number is one element of two words.
    pub word: Option<Word>,
    /// In any other type, how many of which types follow each other. Each of those is basic or has
    /// several parts, so a walk visits fewer types than elements.
    pub(super) parts: Vec<(usize, Rc<Type>)>,
    pub elements: usize,
    /// The size in the representation `external32`.
    pub external_bytes: usize,
}

/// A number that is converted to `external32` as one.
#[derive(Clone, Copy)]
pub enum Word {
    /// It has this many bytes in both representations.
    Plain(usize),
    Long,
    UnsignedLong,
    WideChar,
    LongDouble,
}

/// Which constructor has made a type.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Combiner {
    #[default]
    Named = 101,
    Dup,
    Contiguous,
    Vector,
    Hvector,
    Indexed,
    Hindexed,
    IndexedBlock,
    HindexedBlock,
    Struct,
    Subarray,
    Darray,
    F90Real,
    F90Complex,
    F90Integer,
    Resized,
}

/// The arguments of a type's constructor, as `MPI_Type_get_contents` gives them back.
#[derive(Default)]
pub struct Contents {
    pub combiner: Combiner,
    pub integers: Vec<c_int>,
    pub addresses: Vec<i64>,
    pub large_counts: Vec<i64>,
    pub types: Children,
}

/// The types that another was made from.
#[derive(Default)]
pub struct Children(pub Vec<Rc<Type>>);

impl Drop for Children {
    /// A loop, because a program can nest types more deeply than the stack allows recursion.
    fn drop(&mut self) {
        while let Some(child) = self.0.pop() {
            if let Some(mut orphan) = Rc::into_inner(child) {
                self.0.append(&mut orphan.contents.types.0);
                let parts = orphan.signature.parts.into_iter();
                self.0.extend(parts.map(|(_, part)| part));
            }
        }
    }
}

impl Type {
    /// What the ranks of a collective compare about it.
    pub fn checked_element(&self) -> Element {
        self.element.unwrap_or(Element::OPAQUE)
    }

    pub fn size(&self) -> usize {
        self.layout.size()
    }

    pub fn extent(&self) -> isize {
        self.layout.extent()
    }

    /// Whether any number of elements are one block that starts at their address.
    pub fn is_dense(&self) -> bool {
        self.layout.is_contiguous(2) && self.layout.bounds().start == 0
    }

    /// Sets with gaps that each cover all of `count` elements.
    pub fn stripes_of(&self, count: usize) -> impl Iterator<Item = Stripes> {
        stripes::repeat(
            self.stripes.iter().copied(),
            self.layout.bounds(),
            count,
            self.extent(),
        )
    }

    /// The offsets between which the data of `count` elements lies.
    pub fn true_bounds(&self, count: usize) -> Range<isize> {
        self.layout.bounds_of(count)
    }
}
