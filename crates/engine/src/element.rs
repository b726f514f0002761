//! The type of a message's elements, as far as the other side can check it.

use std::any::{TypeId, type_name};

/// Travels with every message, as a byte. Here it fills a word, since a processor stalls when it copies a struct by
/// words just after storing one byte of it.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Element(pub(crate) u64);

/// The name and the size of each known type, by its code. A rank may lack the feature of a type that another sends.
const KNOWN: [(&str, usize); 20] = [
    ("a slice", 1),
    ("a value", 1),
    ("u8", 1),
    ("i8", 1),
    ("u16", 2),
    ("i16", 2),
    ("u32", 4),
    ("i32", 4),
    ("u64", 8),
    ("i64", 8),
    ("u128", 16),
    ("i128", 16),
    ("usize", 8),
    ("isize", 8),
    ("f32", 4),
    ("f64", 8),
    ("f16", 2),
    ("bf16", 2),
    ("Complex<f32>", 8),
    ("Complex<f64>", 16),
];

macro_rules! find {
    ($wanted:ty: $($code:literal $name:ty,)*) => {
        $(if is_made_of::<$wanted, $name>() {
            return Self($code);
        })*
    };
}

/// Whether `T` is `Number`, or an array of it at any depth. The optimiser makes this a constant.
///
/// A function that takes any `T` can tell an array only by its name, such as "[[f64; 3]; 2]". A user's own type cannot
/// pass for a number, since its name starts with its crate's.
#[inline(always)]
fn is_made_of<T: 'static, Number: 'static>() -> bool {
    let [b'[', inner @ ..] = type_name::<T>().as_bytes() else {
        return TypeId::of::<T>() == TypeId::of::<Number>();
    };
    let mut innermost = inner;
    while let [b'[', inner @ ..] = innermost {
        innermost = inner;
    }
    let after_number = innermost.strip_prefix(type_name::<Number>().as_bytes());
    matches!(after_number, Some([b';', ..]))
}

impl Element {
    /// The element of a slice of `T`. An array counts as its numbers.
    #[inline(always)]
    pub fn of<T: 'static>() -> Self {
        find!(T: 2 u8, 3 i8, 4 u16, 5 i16, 6 u32, 7 i32, 8 u64, 9 i64, 10 u128, 11 i128,);
        find!(T: 12 usize, 13 isize, 14 f32, 15 f64,);
        #[cfg(feature = "half")]
        find!(T: 16 half::f16, 17 half::bf16,);
        #[cfg(feature = "num-complex")]
        find!(T: 18 num_complex::Complex<f32>, 19 num_complex::Complex<f64>,);
        Self::OPAQUE
    }

    /// "4 f64", or "32 bytes" where the type is not known.
    pub(crate) fn amount(self, bytes: usize) -> String {
        match KNOWN.get(self.0 as usize) {
            _ if self == Self::VALUE => "a value".into(),
            Some((name, size)) if self != Self::OPAQUE => format!("{} {name}", bytes / size),
            _ => rmpi_control::text::counted(bytes, "byte"),
        }
    }

    /// "f64".
    pub(crate) fn name(self) -> &'static str {
        KNOWN.get(self.0 as usize).unwrap_or(&KNOWN[0]).0
    }

    /// A user's type, or anything else that is checked only by its length.
    pub const OPAQUE: Self = Self(0);
    /// A serde value.
    pub const VALUE: Self = Self(1);

    /// Whether a message of one may be received as the other.
    #[inline(always)]
    pub(crate) fn fits(self, other: Self) -> bool {
        let is_raw = |element: Self| element == Self::OPAQUE || element == Self::of::<u8>();
        self == other
            || (is_raw(self) || is_raw(other)) && self != Self::VALUE && other != Self::VALUE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_counts_as_its_numbers() {
        assert_eq!(Element::of::<[f64; 3]>().name(), "f64");
        assert_eq!(Element::of::<[[[i128; 1]; 3]; 1000]>().name(), "i128");
        assert!(!Element::of::<[f64; 3]>().fits(Element::of::<[f32; 3]>()));
        assert!(Element::of::<[[f64; 3]; 2]>().fits(Element::of::<[u8; 16]>()));
        #[cfg(feature = "half")]
        assert_eq!(Element::of::<[half::bf16; 2]>().name(), "bf16");
    }

    #[test]
    fn an_array_of_a_users_type_is_opaque() {
        #[allow(non_camel_case_types)]
        struct f64;
        assert_eq!(Element::of::<[f64; 3]>(), Element::OPAQUE);
        assert_eq!(Element::of::<[Option<[f32; 2]>; 3]>(), Element::OPAQUE);
    }
}
