//! The predefined datatypes.

use std::ffi::{c_char, c_int};
use std::rc::Rc;

use rmpi_engine::Operation::{
    And, BitAnd, BitOr, BitXor, Max, MaxLoc, Min, MinLoc, Or, Prod, Sum, Xor,
};
use rmpi_engine::{Element, Layout, Number, Operation, Reducer};

use super::definition::Type;
use crate::constants::{DATATYPE_NULL, PREDEFINED_HANDLES};

/// Their handles are this many, from `MPI_DATATYPE_NULL` on.
pub const PREDEFINED_TYPES: usize = 0x60;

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
        (0x07, "PACKED", opaque(1, 1)),
        (0x08, "SHORT", number::<i16>(ALL)),
        (0x09, "INT", number::<i32>(ALL)),
        (0x0a, "LONG", number::<i64>(ALL)),
        (0x0b, "LONG_LONG", number::<i64>(ALL)),
        (0x0c, "UNSIGNED_SHORT", number::<u16>(ALL)),
        (0x0d, "UNSIGNED", number::<u32>(ALL)),
        (0x0e, "UNSIGNED_LONG", number::<u64>(ALL)),
        (0x0f, "UNSIGNED_LONG_LONG", number::<u64>(ALL)),
        (0x10, "FLOAT", number::<f32>(ARITHMETIC)),
        (0x12, "C_FLOAT_COMPLEX", opaque(8, 4)),
        (0x13, "CXX_FLOAT_COMPLEX", opaque(8, 4)),
        (0x14, "DOUBLE", number::<f64>(ARITHMETIC)),
        (0x16, "C_DOUBLE_COMPLEX", opaque(16, 8)),
        (0x17, "CXX_DOUBLE_COMPLEX", opaque(16, 8)),
        (0x20, "LONG_DOUBLE", opaque(16, 16)),
        (0x24, "C_LONG_DOUBLE_COMPLEX", opaque(32, 16)),
        (0x25, "CXX_LONG_DOUBLE_COMPLEX", opaque(32, 16)),
        (0x28, "FLOAT_INT", located::<f32>()),
        (0x29, "DOUBLE_INT", located::<f64>()),
        (0x2a, "LONG_INT", located::<i64>()),
        (0x2b, "2INT", located::<i32>()),
        (0x2c, "SHORT_INT", located::<i16>()),
        (0x2d, "LONG_DOUBLE_INT", pair(16)),
        (0x38, "C_BOOL", number::<u8>(LOGICAL)),
        (0x39, "CXX_BOOL", number::<u8>(LOGICAL)),
        (0x3c, "WCHAR", opaque(4, 4)),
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
    ];
    let mut table = vec![None; PREDEFINED_TYPES];
    for (index, name, datatype) in types {
        table[index] = Some(Rc::new(Type {
            name: format!("MPI_{name}").into(),
            is_committed: true.into(),
            ..datatype
        }));
    }
    table
}

fn block(size: usize) -> Layout {
    Layout::block(size).expect("a predefined type is small")
}

/// A type that the engine has no arithmetic for.
fn opaque(size: usize, alignment: usize) -> Type {
    Type {
        layout: block(size),
        alignment,
        ..Type::default()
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
        ..opaque(size_of::<T>(), size_of::<T>())
    }
}

/// A [`pair`] that the engine has arithmetic for.
fn located<T: Number + PartialOrd>() -> Type {
    let reducers = [MinLoc, MaxLoc].map(|it| Some(Reducer::locating::<T, c_int>(it)));
    Type {
        reducers: ALL.iter().map(|_| None).chain(reducers).collect(),
        ..pair(size_of::<T>())
    }
}

/// A struct of a value and an int, for `MPI_MINLOC` and `MPI_MAXLOC`.
fn pair(value_bytes: usize) -> Type {
    const INT_BYTES: usize = size_of::<c_int>();
    let alignment = value_bytes.max(INT_BYTES);
    let int_offset = value_bytes.next_multiple_of(INT_BYTES);
    let extent = (int_offset + INT_BYTES).next_multiple_of(alignment);
    let fields = [
        (0, block(value_bytes)),
        (int_offset as isize, block(INT_BYTES)),
    ];
    let layout = Layout::list(fields).expect("a predefined type is small");
    Type {
        layout: layout.with_extent(extent as isize),
        alignment,
        ..Type::default()
    }
}
