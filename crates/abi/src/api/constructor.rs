//! The functions that make datatypes.

use std::ffi::c_int;
use std::rc::Rc;

pub use self::Unit::{Bytes, Elements};
use crate::attribute;
use crate::call::Mpi;
use crate::constants::UNDEFINED;
use crate::count::{self, Count, Counts};
use crate::datatype::{self, Combiner, Contents, Type};
use crate::failure::{Class, Outcome};
use crate::pointer::Pointer;

/// What strides and displacements are measured in.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Elements,
    Bytes,
}

impl Unit {
    fn choose(self, of_elements: Combiner, of_bytes: Combiner) -> Combiner {
        match self {
            Elements => of_elements,
            Bytes => of_bytes,
        }
    }
}

/// Notes a constructor's arguments, in the order and the arrays that the standard has for them.
struct Recipe {
    contents: Contents,
    /// Whether the constructor is a large-count form.
    is_large: bool,
}

impl Recipe {
    fn new(combiner: Combiner, is_large: bool, old: impl IntoIterator<Item = Rc<Type>>) -> Self {
        let mut contents = Contents {
            combiner,
            ..Contents::default()
        };
        contents.types.0.extend(old);
        Self { contents, is_large }
    }

    fn ints(mut self, ints: &[c_int]) -> Self {
        self.contents.integers.extend(ints);
        self
    }

    fn counts(self, counts: &[i64]) -> Self {
        self.offsets(counts, Elements)
    }

    fn offsets(mut self, numbers: &[i64], unit: Unit) -> Self {
        let contents = &mut self.contents;
        match unit {
            _ if self.is_large => contents.large_counts.extend(numbers),
            Bytes => contents.addresses.extend(numbers),
            Elements => contents
                .integers
                .extend(numbers.iter().map(|&it| it as c_int)),
        }
        self
    }

    fn register(self, mpi: Mpi, made: Pointer<usize>) -> Outcome {
        let datatype = self.contents.build(&self.contents.types.0)?;
        self.register_as(mpi, datatype, made)
    }

    fn register_as(self, mpi: Mpi, mut datatype: Type, made: Pointer<usize>) -> Outcome {
        datatype.contents = self.contents;
        made.set(mpi.types.add(Rc::new(datatype)))
    }
}

pub fn type_dup(mpi: Mpi, handle: usize, made: Pointer<usize>) -> Outcome {
    let old = mpi.datatype(handle)?;
    Recipe::new(Combiner::Dup, false, [old]).register(mpi, made)?;
    attribute::copy_all(mpi, handle, made, super::datatype::type_free)
}

pub fn type_contiguous(mpi: Mpi, count: Count, old: usize, made: Pointer<usize>) -> Outcome {
    let old = mpi.datatype(old)?;
    Recipe::new(Combiner::Contiguous, count.is_large, [old])
        .counts(&[count.value])
        .register(mpi, made)
}

pub fn vector(
    mpi: Mpi,
    count: Count,
    length: i64,
    stride: i64,
    old: usize,
    made: Pointer<usize>,
    unit: Unit,
) -> Outcome {
    let old = mpi.datatype(old)?;
    let combiner = unit.choose(Combiner::Vector, Combiner::Hvector);
    Recipe::new(combiner, count.is_large, [old])
        .counts(&[count.value, length])
        .offsets(&[stride], unit)
        .register(mpi, made)
}

pub fn indexed(
    mpi: Mpi,
    count: Count,
    lengths: Counts,
    offsets: Counts,
    old: usize,
    made: Pointer<usize>,
    unit: Unit,
) -> Outcome {
    let old = mpi.datatype(old)?;
    let lengths = lengths.get_all(count::checked(count.value)?)?;
    let offsets = offsets.get_all(lengths.len())?;
    let combiner = unit.choose(Combiner::Indexed, Combiner::Hindexed);
    Recipe::new(combiner, count.is_large, [old])
        .counts(&[count.value])
        .counts(&lengths)
        .offsets(&offsets, unit)
        .register(mpi, made)
}

pub fn indexed_block(
    mpi: Mpi,
    count: Count,
    length: i64,
    offsets: Counts,
    old: usize,
    made: Pointer<usize>,
    unit: Unit,
) -> Outcome {
    let old = mpi.datatype(old)?;
    let offsets = offsets.get_all(count::checked(count.value)?)?;
    let combiner = unit.choose(Combiner::IndexedBlock, Combiner::HindexedBlock);
    Recipe::new(combiner, count.is_large, [old])
        .counts(&[count.value, length])
        .offsets(&offsets, unit)
        .register(mpi, made)
}

pub fn type_create_struct(
    mpi: Mpi,
    count: Count,
    lengths: Counts,
    offsets: Counts,
    types: Pointer<usize>,
    made: Pointer<usize>,
) -> Outcome {
    let lengths = lengths.get_all(count::checked(count.value)?)?;
    let offsets = offsets.get_all(lengths.len())?;
    let types = types.get_all(lengths.len())?.into_iter();
    let types = types
        .map(|it| mpi.datatype(it))
        .collect::<Outcome<Vec<_>>>()?;
    Recipe::new(Combiner::Struct, count.is_large, types)
        .counts(&[count.value])
        .counts(&lengths)
        .offsets(&offsets, Bytes)
        .register(mpi, made)
}

fn checked_dimensions(count: c_int) -> Outcome<usize> {
    match count {
        1.. => Ok(count as usize),
        _ => Err(Class::Dims.because(format_args!("an array cannot have {count} dimensions"))),
    }
}

pub fn type_create_subarray(
    mpi: Mpi,
    count: c_int,
    sizes: Counts,
    lengths: Counts,
    starts: Counts,
    order: c_int,
    old: usize,
    made: Pointer<usize>,
) -> Outcome {
    let old = mpi.datatype(old)?;
    let is_large = matches!(sizes, Counts::Large(_));
    let sizes = sizes.get_all(checked_dimensions(count)?)?;
    let lengths = lengths.get_all(sizes.len())?;
    let starts = starts.get_all(sizes.len())?;
    Recipe::new(Combiner::Subarray, is_large, [old])
        .ints(&[count])
        .counts(&sizes)
        .counts(&lengths)
        .counts(&starts)
        .ints(&[order])
        .register(mpi, made)
}

pub fn type_create_darray(
    mpi: Mpi,
    ranks: c_int,
    rank: c_int,
    count: c_int,
    sizes: Counts,
    distributions: Pointer<c_int>,
    arguments: Pointer<c_int>,
    grid: Pointer<c_int>,
    order: c_int,
    old: usize,
    made: Pointer<usize>,
) -> Outcome {
    let old = mpi.datatype(old)?;
    let is_large = matches!(sizes, Counts::Large(_));
    let sizes = sizes.get_all(checked_dimensions(count)?)?;
    let distributions = distributions.get_all(sizes.len())?;
    let arguments = arguments.get_all(sizes.len())?;
    let grid = grid.get_all(sizes.len())?;
    Recipe::new(Combiner::Darray, is_large, [old])
        .ints(&[ranks, rank, count])
        .counts(&sizes)
        .ints(&[distributions, arguments, grid, vec![order]].concat())
        .register(mpi, made)
}

fn resized(
    mpi: Mpi,
    old: usize,
    bounds: [i64; 2],
    is_large: bool,
    made: Pointer<usize>,
) -> Outcome {
    let old = mpi.datatype(old)?;
    Recipe::new(Combiner::Resized, is_large, [old])
        .offsets(&bounds, Bytes)
        .register(mpi, made)
}

pub fn type_create_resized(
    mpi: Mpi,
    old: usize,
    lower_bound: i64,
    extent: i64,
    made: Pointer<usize>,
) -> Outcome {
    resized(mpi, old, [lower_bound, extent], false, made)
}

pub fn type_create_resized_c(
    mpi: Mpi,
    old: usize,
    lower_bound: i64,
    extent: i64,
    made: Pointer<usize>,
) -> Outcome {
    resized(mpi, old, [lower_bound, extent], true, made)
}

/// Fortran's kinds: the decimal digits and exponent that each can hold, and its real and its complex type.
const FLOAT_KINDS: [([c_int; 2], &str, &str); 4] = [
    ([6, 37], "REAL4", "COMPLEX8"),
    ([15, 307], "REAL8", "COMPLEX16"),
    ([18, 4931], "LONG_DOUBLE", "C_LONG_DOUBLE_COMPLEX"),
    ([33, 4931], "REAL16", "COMPLEX32"),
];
const INTEGER_KINDS: [(c_int, &str); 5] = [
    (2, "INTEGER1"),
    (4, "INTEGER2"),
    (9, "INTEGER4"),
    (18, "INTEGER8"),
    (38, "INTEGER16"),
];

/// A type that behaves as the predefined one called `name`. The same arguments always give the same handle.
fn fortran(
    mpi: Mpi,
    combiner: Combiner,
    arguments: &[c_int],
    name: Option<&str>,
    made: Pointer<usize>,
) -> Outcome {
    let key = [arguments, &[combiner as c_int]].concat();
    if let Some(&handle) = mpi.fortran_types.borrow().get(&key) {
        return made.set(handle);
    }
    let is_given = arguments.iter().any(|&argument| argument != UNDEFINED);
    let basis = name
        .filter(|_| is_given)
        .and_then(|name| mpi.named_type(name));
    let basis = basis.ok_or_else(|| Class::Arg.because("no type has that precision and range"))?;
    let new = datatype::duplicate(&mpi.datatype(basis)?);
    Recipe::new(combiner, false, [])
        .ints(arguments)
        .register_as(mpi, new, made)?;
    let handle = made.get()?;
    mpi.datatype(handle)?.handle.set(Some(handle));
    mpi.fortran_types.borrow_mut().insert(key, handle);
    Ok(())
}

pub fn type_create_f90_integer(mpi: Mpi, range: c_int, made: Pointer<usize>) -> Outcome {
    let kind = INTEGER_KINDS.iter().find(|kind| range <= kind.0);
    fortran(
        mpi,
        Combiner::F90Integer,
        &[range],
        kind.map(|it| it.1),
        made,
    )
}

fn float_kind(digits: c_int, range: c_int) -> Option<(&'static str, &'static str)> {
    let mut kinds = FLOAT_KINDS.into_iter();
    let kind = kinds.find(|([most, widest], ..)| digits <= *most && range <= *widest);
    kind.map(|(_, real, complex)| (real, complex))
}

pub fn type_create_f90_real(
    mpi: Mpi,
    digits: c_int,
    range: c_int,
    made: Pointer<usize>,
) -> Outcome {
    let name = float_kind(digits, range).map(|(real, _)| real);
    fortran(mpi, Combiner::F90Real, &[digits, range], name, made)
}

pub fn type_create_f90_complex(
    mpi: Mpi,
    digits: c_int,
    range: c_int,
    made: Pointer<usize>,
) -> Outcome {
    let name = float_kind(digits, range).map(|(_, complex)| complex);
    fortran(mpi, Combiner::F90Complex, &[digits, range], name, made)
}
