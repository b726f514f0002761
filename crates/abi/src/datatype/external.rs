//! The portable representation `external32`: big-endian, with a long of 4 bytes, a wide character
//! of 2, and a long double in IEEE quadruple precision.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::definition::{Type, Word};
use super::derived;
use crate::failure::{Class, Outcome};

/// A long double has the 80-bit format of the x87, whose significand shows its leading bit.
const IS_X87: bool = cfg!(target_arch = "x86_64");
const X87_FRACTION_BITS: u32 = 63;
const QUAD_FRACTION_BITS: u32 = 112;
const EXTRA_FRACTION_BITS: u32 = QUAD_FRACTION_BITS - X87_FRACTION_BITS;
const X87_FRACTION: u128 = (1 << X87_FRACTION_BITS) - 1;

impl Word {
    pub fn native_bytes(self) -> usize {
        match self {
            Self::Plain(bytes) => bytes,
            Self::Long | Self::UnsignedLong => 8,
            Self::WideChar => 4,
            Self::LongDouble => 16,
        }
    }

    pub fn external_bytes(self) -> usize {
        match self {
            Self::Long | Self::UnsignedLong | Self::WideChar => self.native_bytes() / 2,
            Self::Plain(_) | Self::LongDouble => self.native_bytes(),
        }
    }

    /// `None` if the value does not fit.
    fn export(self, bits: u128) -> Option<u128> {
        match self {
            Self::Long => Some((i32::try_from(bits as i64).ok()? as u32).into()),
            Self::UnsignedLong => u32::try_from(bits).ok().map(u128::from),
            Self::WideChar => u16::try_from(bits).ok().map(u128::from),
            Self::LongDouble if IS_X87 => {
                let sign_and_exponent = u128::from((bits >> 64) as u16);
                let fraction = (bits & X87_FRACTION) << EXTRA_FRACTION_BITS;
                Some(sign_and_exponent << QUAD_FRACTION_BITS | fraction)
            }
            _ => Some(bits),
        }
    }

    fn import(self, bits: u128) -> u128 {
        match self {
            Self::Long => bits as i32 as u128,
            Self::LongDouble if IS_X87 => {
                let sign_and_exponent = bits >> QUAD_FRACTION_BITS;
                let leading_bit = u128::from(sign_and_exponent & 0x7fff != 0) << X87_FRACTION_BITS;
                sign_and_exponent << 64 | leading_bit | bits >> EXTRA_FRACTION_BITS & X87_FRACTION
            }
            _ => bits,
        }
    }
}

const _: () = assert!(cfg!(target_endian = "little"));

/// Each word of `count` elements.
pub fn words(datatype: &Type, count: usize) -> impl Iterator<Item = Word> {
    let runs = datatype.words(count);
    runs.flat_map(|(word, bytes)| std::iter::repeat_n(word, bytes / word.native_bytes()))
}

fn big_endian<'a>(bytes: impl Iterator<Item = &'a u8>) -> u128 {
    bytes.fold(0, |bits, &byte| bits << 8 | u128::from(byte))
}

/// Converts packed `words`.
pub fn export(words: impl Iterator<Item = Word>, mut native: &[u8]) -> Outcome<Vec<u8>> {
    let mut external = Vec::new();
    for word in words {
        let (bytes, rest) = native.split_at(word.native_bytes());
        native = rest;
        let bits = word.export(big_endian(bytes.iter().rev())).ok_or_else(|| {
            Class::Conversion.because(format_args!(
                "a value does not fit the {} bytes that external32 gives its type",
                word.external_bytes()
            ))
        })?;
        external.extend(bits.to_le_bytes()[..word.external_bytes()].iter().rev());
    }
    Ok(external)
}

/// The reverse of [`export`].
pub fn import(words: impl Iterator<Item = Word>, mut external: &[u8]) -> Vec<u8> {
    let mut native = Vec::new();
    for word in words {
        let (bytes, rest) = external.split_at(word.external_bytes());
        external = rest;
        let bits = word.import(big_endian(bytes.iter()));
        native.extend(&bits.to_le_bytes()[..word.native_bytes()]);
    }
    native
}

/// How `datatype` lies in a file: its basic elements have their external sizes and no alignment, and whatever counts
/// elements counts those. `byte` is `MPI_BYTE`.
pub fn in_file(datatype: &Rc<Type>, byte: &Rc<Type>) -> Outcome<Rc<Type>> {
    // A loop, because a program can nest types more deeply than the stack allows recursion.
    let mut built = FxHashMap::<*const Type, Rc<Type>>::default();
    let mut wanted = vec![datatype];
    while let Some(&next) = wanted.last() {
        let parts = &next.contents.types.0;
        let depth = wanted.len();
        wanted.extend(
            parts
                .iter()
                .filter(|it| !built.contains_key(&Rc::as_ptr(it))),
        );
        if wanted.len() > depth {
            continue;
        }
        wanted.pop();
        if !built.contains_key(&Rc::as_ptr(next)) {
            let parts: Vec<_> = parts
                .iter()
                .map(|it| built[&Rc::as_ptr(it)].clone())
                .collect();
            let external = match parts.is_empty() {
                true => derived::strided(1, next.signature.external_bytes, 0, byte)?,
                false => next.contents.build(&parts)?,
            };
            built.insert(Rc::as_ptr(next), external.into());
        }
    }
    Ok(built[&Rc::as_ptr(datatype)].clone())
}
