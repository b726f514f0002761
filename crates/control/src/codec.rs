//! The only use of bincode: control messages and users' values both pass through here, so that bad bytes give an
//! error and never a huge allocation or a stack overflow.

use std::io::{Read, Write};

use bincode::de::read::Reader;
use bincode::de::{Decode, Decoder, DecoderImpl};
use bincode::error::DecodeError;
use serde::{Serialize, de::DeserializeOwned};

/// bincode checks lengths against a limit before it allocates, but that limit is a compile-time constant. [`decode`]
/// claims all of it but the input's length in advance, which makes the input's length the limit.
const CLAIMABLE_BYTES: usize = usize::MAX / 2;
/// How much stack decoding may use: half of what a thread of the standard library has.
const MAX_STACK_BYTES: usize = 1 << 20;

/// The reason that [`decode`] gives for a type that looks at its input to learn what comes next.
pub const NEEDS_NAMES: &str = "the encoding has no names of fields or types";

/// Writes the encoding of `value` to `bytes`, and gives its length.
pub fn encode_into<T: Serialize + ?Sized>(
    value: &T,
    bytes: &mut impl Write,
) -> Result<usize, String> {
    // bincode charges an integer its full width against the limit. With variable widths, valid input could pass the
    // limit that `decode` sets.
    let config = bincode::config::standard().with_fixed_int_encoding();
    bincode::serde::encode_into_std_write(value, bytes, config).map_err(|error| error.to_string())
}

/// The encoding of `value`.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    encode_into(value, &mut bytes)?;
    Ok(bytes)
}

/// Decodes a value that takes up exactly `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    decode_from(bytes, bytes.len())
}

/// Decodes a value that takes up exactly `bytes`, of which there are `len`.
pub fn decode_from<T: DeserializeOwned>(bytes: impl Read, len: usize) -> Result<T, String> {
    let config = bincode::config::standard()
        .with_fixed_int_encoding()
        .with_limit::<CLAIMABLE_BYTES>();
    let reader = ShallowReader {
        bytes,
        stack_limit: stack_position().saturating_sub(MAX_STACK_BYTES),
    };
    let mut decoder = DecoderImpl::new(reader, config, ());
    let decoded = decoder
        .claim_bytes_read(CLAIMABLE_BYTES.saturating_sub(len))
        .and_then(|()| bincode::serde::Compat::<T>::decode(&mut decoder));
    match decoded {
        Ok(_) if decoder.claim_bytes_read(1).is_ok() => {
            Err("bytes are left over after the value".into())
        }
        Ok(value) => Ok(value.0),
        Err(DecodeError::LimitExceeded | DecodeError::UnexpectedEnd { .. }) => {
            Err("the bytes end too early".into())
        }
        Err(DecodeError::Serde(_)) => Err(NEEDS_NAMES.into()),
        Err(DecodeError::Other(reason)) => Err(reason.into()),
        Err(DecodeError::OtherString(reason)) => Err(reason),
        Err(error) => Err(error.to_string()),
    }
}

/// Stops a recursive type before its input can exhaust the stack.
struct ShallowReader<R> {
    bytes: R,
    /// The stack grows downwards.
    stack_limit: usize,
}

impl<R: Read> Reader for ShallowReader<R> {
    #[inline(always)]
    fn read(&mut self, into: &mut [u8]) -> Result<(), DecodeError> {
        if stack_position() < self.stack_limit {
            return Err(DecodeError::Other("the value is nested too deeply"));
        }
        let additional = into.len();
        let read = self.bytes.read_exact(into);
        read.map_err(|_| DecodeError::UnexpectedEnd { additional })
    }
}

/// The stack pointer. The address of a local variable is only the fallback, since AddressSanitizer keeps locals on
/// the heap, where every value would seem to be nested too deeply.
#[inline(always)]
fn stack_position() -> usize {
    let position: usize;
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: it only copies a register.
    unsafe {
        std::arch::asm!("mov {}, rsp", out(reg) position, options(nomem, nostack, preserves_flags));
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: it only copies a register.
    unsafe {
        std::arch::asm!("mov {}, sp", out(reg) position, options(nomem, nostack, preserves_flags));
    }
    #[cfg(any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
    {
        let marker = 0u8;
        position = (&raw const marker).addr();
    }
    position
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn honest_values_fit_the_limit_exactly() {
        let value = (
            vec!["é".to_string(); 3],
            Some('\u{10ffff}'),
            true,
            vec![1u128, 2],
            -1.5f32,
            vec![0u8; 999],
        );
        assert_eq!(decode(&encode(&value).unwrap()), Ok(value));
    }

    #[test]
    fn a_huge_length_is_an_error() {
        for length in [1u64 << 40, u64::MAX] {
            assert!(decode::<String>(&length.to_le_bytes()).is_err());
            assert!(decode::<Vec<u64>>(&length.to_le_bytes()).is_err());
        }
    }

    #[test]
    fn trailing_bytes_are_an_error() {
        assert!(decode::<u32>(&[0; 5]).unwrap_err().contains("left over"));
    }

    #[test]
    fn endless_nesting_is_an_error() {
        #[derive(serde::Deserialize, Debug)]
        struct List(#[allow(dead_code)] Option<Box<List>>);
        assert!(
            decode::<List>(&vec![1; 10 << 20])
                .unwrap_err()
                .contains("nested too deeply")
        );
    }
}
