//! The predefined datatypes.

use std::ffi::{c_char, c_int};
use std::rc::Rc;

use half::{bf16, f16};
use num_complex::Complex;
use rmpi_engine::Operation::{
    And, BitAnd, BitOr, BitXor, Max, MaxLoc, Min, MinLoc, Or, Prod, Sum, Xor,
};
use rmpi_engine::{Element, Layout, Number, Operation, Reducer};

use super::definition::{Signature, Type, Word};
use super::derived::{Block, Padding, listed};
use crate::constants::{DATATYPE_NULL, PREDEFINED_HANDLES};

/// Their handles are this many, from `MPI_DATATYPE_NULL` on.
pub const PREDEFINED_TYPES: usize = 0x100;

/// The types that are MPICH's, and not the standard's.
const FLOAT16: &str = "C_FLOAT16";
const BFLOAT16: &str = "BFLOAT16";

const ALL: &[Operation] = &[Sum, Prod, Min, Max, BitAnd, BitOr, BitXor, And, Or, Xor];
const ARITHMETIC: &[Operation] = &[Sum, Prod, Min, Max];
const BITWISE: &[Operation] = &[BitAnd, BitOr, BitXor];
const LOGICAL: &[Operation] = &[And, Or, Xor];

const _: () = assert!(DATATYPE_NULL + PREDEFINED_TYPES <= PREDEFINED_HANDLES);
// A type's reducers are made in the order of `ALL`, and looked up by the operation's number.
const _: () = {
    let mut index = 0;
    while index < ALL.len() {
        assert!(ALL[index] as usize == index);
        index += 1;
    }
    assert!(MinLoc as usize == ALL.len() && MaxLoc as usize == ALL.len() + 1);
};

/// The predefined types, by the low byte of their handles.
pub fn predefined() -> Vec<Option<Rc<Type>>> {
    let types = [
        (0x01, "AINT", number::<i64>(ALL)),
        (0x02, "COUNT", number::<i64>(ALL)),
        (0x03, "OFFSET", number::<i64>(ALL)),
        (0x07, "PACKED", opaque(Word::Plain(1), 1)),
        (0x08, "SHORT", number::<i16>(ALL)),
        (0x09, "INT", number::<i32>(ALL)),
        (0x0a, "LONG", long::<i64>(Word::Long)),
        (0x0b, "LONG_LONG", number::<i64>(ALL)),
        (0x0c, "UNSIGNED_SHORT", number::<u16>(ALL)),
        (0x0d, "UNSIGNED", number::<u32>(ALL)),
        (0x0e, "UNSIGNED_LONG", long::<u64>(Word::UnsignedLong)),
        (0x0f, "UNSIGNED_LONG_LONG", number::<u64>(ALL)),
        (0x10, "FLOAT", number::<f32>(ARITHMETIC)),
        (0x12, "C_FLOAT_COMPLEX", complex(4)),
        (0x13, "CXX_FLOAT_COMPLEX", complex(4)),
        (0x14, "DOUBLE", number::<f64>(ARITHMETIC)),
        (0x16, "C_DOUBLE_COMPLEX", complex(8)),
        (0x17, "CXX_DOUBLE_COMPLEX", complex(8)),
        (0x20, "LONG_DOUBLE", opaque(Word::LongDouble, 1)),
        (0x24, "C_LONG_DOUBLE_COMPLEX", opaque(Word::LongDouble, 2)),
        (0x25, "CXX_LONG_DOUBLE_COMPLEX", opaque(Word::LongDouble, 2)),
        (0x28, "FLOAT_INT", located::<f32>(number::<f32>(&[]))),
        (0x29, "DOUBLE_INT", located::<f64>(number::<f64>(&[]))),
        (0x2a, "LONG_INT", located::<i64>(long::<i64>(Word::Long))),
        (0x2b, "2INT", located::<i32>(int())),
        (0x2c, "SHORT_INT", located::<i16>(number::<i16>(&[]))),
        (
            0x2d,
            "LONG_DOUBLE_INT",
            pair(opaque(Word::LongDouble, 1), int()),
        ),
        (0x38, "C_BOOL", number::<u8>(LOGICAL)),
        (0x39, "CXX_BOOL", number::<u8>(LOGICAL)),
        (0x3c, "WCHAR", opaque(Word::WideChar, 1)),
        (0x40, "INT8_T", number::<i8>(ALL)),
        (0x41, "UINT8_T", number::<u8>(ALL)),
        (0x43, "CHAR", number::<c_char>(ALL)),
        (0x44, "SIGNED_CHAR", number::<i8>(ALL)),
        (0x45, "UNSIGNED_CHAR", number::<u8>(ALL)),
        (0x47, "BYTE", number::<u8>(BITWISE)),
        (0x48, "INT16_T", number::<i16>(ALL)),
        (0x49, "UINT16_T", number::<u16>(ALL)),
        (0x50, "INT32_T", number::<i32>(ALL)),
        (0x51, "UINT32_T", number::<u32>(ALL)),
        (0x58, "INT64_T", number::<i64>(ALL)),
        (0x59, "UINT64_T", number::<u64>(ALL)),
        // Fortran's, with the default sizes of gfortran.
        (0x18, "LOGICAL", number::<i32>(LOGICAL)),
        (0x19, "INTEGER", number::<i32>(ALL)),
        (0x1a, "REAL", number::<f32>(ARITHMETIC)),
        (0x1b, "COMPLEX", complex(4)),
        (0x1c, "DOUBLE_PRECISION", number::<f64>(ARITHMETIC)),
        (0x1d, "DOUBLE_COMPLEX", complex(8)),
        (0x1e, "CHARACTER", number::<c_char>(&[])),
        (0x30, "2REAL", pair(number::<f32>(&[]), number::<f32>(&[]))),
        (
            0x31,
            "2DOUBLE_PRECISION",
            pair(number::<f64>(&[]), number::<f64>(&[])),
        ),
        (0x32, "2INTEGER", located::<i32>(int())),
        (0xc0, "LOGICAL1", number::<i8>(LOGICAL)),
        (0xc1, "INTEGER1", number::<i8>(ALL)),
        (0xc8, "LOGICAL2", number::<i16>(LOGICAL)),
        (0xc9, "INTEGER2", number::<i16>(ALL)),
        (0xca, "REAL2", number::<f16>(ARITHMETIC)),
        (0xd0, "LOGICAL4", number::<i32>(LOGICAL)),
        (0xd1, "INTEGER4", number::<i32>(ALL)),
        (0xd2, "REAL4", number::<f32>(ARITHMETIC)),
        (0xd3, "COMPLEX4", complex_f16()),
        (0xd8, "LOGICAL8", number::<i64>(LOGICAL)),
        (0xd9, "INTEGER8", number::<i64>(ALL)),
        (0xda, "REAL8", number::<f64>(ARITHMETIC)),
        (0xdb, "COMPLEX8", complex(4)),
        (0xe0, "LOGICAL16", number::<i128>(LOGICAL)),
        (0xe1, "INTEGER16", number::<i128>(ALL)),
        (0xe2, "REAL16", opaque(Word::Plain(16), 1)),
        (0xe3, "COMPLEX16", complex(8)),
        (0xeb, "COMPLEX32", complex(16)),
        (0xfd, FLOAT16, number::<f16>(ARITHMETIC)),
        (0xfe, BFLOAT16, number::<bf16>(ARITHMETIC)),
    ];
    let mut table = vec![None; PREDEFINED_TYPES];
    for (index, name, datatype) in types {
        let handle = DATATYPE_NULL + index;
        table[index] = Some(Rc::new(Type {
            is_committed: true.into(),
            handle: Some(handle).into(),
            basis: Some((handle, name)),
            basic: Some(handle),
            ..datatype
        }));
    }
    table
}

/// The handle of the type that is called `name` after its "MPI_".
pub fn named(table: &[Option<Rc<Type>>], name: &str) -> Option<usize> {
    let mut all = table.iter().flatten().filter_map(|datatype| datatype.basis);
    all.find(|&(_, own)| own == name).map(|(handle, _)| handle)
}

impl Type {
    /// "MPI_INT", if this is a named type and not a duplicate of one.
    pub fn predefined_name(&self) -> Option<String> {
        let (handle, name) = self.basis?;
        let prefix = if matches!(name, FLOAT16 | BFLOAT16) {
            "MPIX"
        } else {
            "MPI"
        };
        (self.handle.get() == Some(handle)).then(|| format!("{prefix}_{name}"))
    }
}

/// A type that the engine has no arithmetic for.
fn opaque(word: Word, words: usize) -> Type {
    Type {
        layout: Layout::block(words * word.native_bytes()).expect("a predefined type is small"),
        alignment: word.native_bytes(),
        signature: Signature::basic(word, words),
        ..Type::default()
    }
}

fn complex(part_bytes: usize) -> Type {
    opaque(Word::Plain(part_bytes), 2)
}

fn complex_f16() -> Type {
    Type {
        reducers: number::<Complex<f16>>(&[Sum, Prod]).reducers,
        ..complex(2)
    }
}

fn number<T: Number>(allowed: &[Operation]) -> Type {
    let reducer = |operation: &Operation| {
        allowed
            .contains(operation)
            .then(|| Reducer::built_in::<T>(*operation))
    };
    Type {
        element: Some(Element::of::<T>()),
        reducers: ALL.iter().map(reducer).collect(),
        ..opaque(Word::Plain(size_of::<T>()), 1)
    }
}

fn int() -> Type {
    number::<c_int>(&[])
}

fn long<T: Number>(word: Word) -> Type {
    Type {
        signature: Signature::basic(word, 1),
        ..number::<T>(ALL)
    }
}

/// A [`pair`] of a `value`, which is a `T`, and an int. The engine has arithmetic for it.
fn located<T: Number + PartialOrd>(value: Type) -> Type {
    let reducers = [MinLoc, MaxLoc].map(|it| Some(Reducer::locating::<T, c_int>(it)));
    Type {
        reducers: ALL.iter().map(|_| None).chain(reducers).collect(),
        ..pair(value, int())
    }
}

/// A struct for `MPI_MINLOC` and `MPI_MAXLOC`.
fn pair(value: Type, index: Type) -> Type {
    let index_offset = value.size().next_multiple_of(index.size());
    let fields = [(0, value), (index_offset, index)].map(|(offset, datatype)| {
        Ok(Block {
            datatype: datatype.into(),
            length: 1,
            offset: offset as i128,
        })
    });
    let Ok(pair) = listed(fields.into_iter(), Padding::ToAlignment) else {
        unreachable!("a predefined type is small")
    };
    Type {
        element: None,
        ..pair
    }
}
