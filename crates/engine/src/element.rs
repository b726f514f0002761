//! The type of a message's elements, as far as the other side can check it.

use std::any::TypeId;

/// Travels with every message, as a byte. Here it fills a word, since a processor stalls when it copies a struct by
/// words just after storing one byte of it.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Element(pub(crate) u64);

macro_rules! primitives {
    ($($code:literal $name:ident)*) => {
        impl Element {
            /// The element of a slice of `T`.
            #[inline(always)]
            pub fn of<T: 'static>() -> Self {
                $(if TypeId::of::<T>() == TypeId::of::<$name>() {
                    return Self($code);
                })*
                Self::OPAQUE
            }

            /// "4 f64", or "32 bytes" where the type is not known.
            pub(crate) fn amount(self, bytes: usize) -> String {
                match self.0 {
                    $($code => format!("{} {}", bytes / size_of::<$name>(), stringify!($name)),)*
                    _ if self == Self::VALUE => "a value".into(),
                    _ => rmpi_control::text::counted(bytes, "byte"),
                }
            }

            /// "f64".
            pub(crate) fn name(self) -> &'static str {
                match self.0 {
                    $($code => stringify!($name),)*
                    _ if self == Self::VALUE => "a value",
                    _ => "a slice",
                }
            }
        }
    };
}

primitives!(2 u8 3 i8 4 u16 5 i16 6 u32 7 i32 8 u64 9 i64 10 u128 11 i128 12 usize 13 isize 14 f32 15 f64);

impl Element {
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
