//! The arguments that describe a buffer with a part for each rank, or for each neighbour.

use rmpi_engine::{Element, Parts, RawSpanMut};

use crate::buffer::{Address, Buffer, Elements, too_large};
use crate::constants::DATATYPE_NULL;
use crate::count::{self, Counts};
use crate::failure::Outcome;
use crate::packed::Packed;
use crate::pointer::Pointer;
use crate::state::State;

#[derive(Clone, Copy)]
pub enum PerRank {
    /// The count is that of one part.
    Even(Elements),
    Varying {
        address: Address,
        counts: Counts,
        offsets: Counts,
        types: Types,
    },
}

#[derive(Clone, Copy)]
pub enum Types {
    /// Offsets are in its extents.
    One(usize),
    /// Offsets are in bytes.
    Each(Pointer<usize>),
}

impl From<usize> for Types {
    fn from(datatype: usize) -> Self {
        Self::One(datatype)
    }
}

impl From<Pointer<usize>> for Types {
    fn from(types: Pointer<usize>) -> Self {
        Self::Each(types)
    }
}

impl<Count: Into<i64>> From<(Address, Count, usize)> for PerRank {
    #[inline(always)]
    fn from(part: (Address, Count, usize)) -> Self {
        Self::Even(part.into())
    }
}

impl<C: Into<Counts>, O: Into<Counts>, T: Into<Types>> From<(Address, C, O, T)> for PerRank {
    fn from((address, counts, offsets, types): (Address, C, O, T)) -> Self {
        Self::Varying {
            address,
            counts: counts.into(),
            offsets: offsets.into(),
            types: types.into(),
        }
    }
}

impl PerRank {
    #[inline(always)]
    pub fn is_in_place(self) -> bool {
        match self {
            Self::Even(Elements { address, .. }) | Self::Varying { address, .. } => {
                address.is_in_place()
            }
        }
    }

    /// The buffer as one run, and where the parts of `ranks` ranks lie in it.
    #[inline(always)]
    pub fn packed(self, state: &State, ranks: usize) -> Outcome<(Packed, Parts)> {
        let Self::Even(part) = self else {
            return self.packed_runs(state, ranks);
        };
        let count = count::checked(part.count)?.checked_mul(ranks);
        let count = count.and_then(|count| count.try_into().ok());
        let count = count.ok_or_else(too_large)?;
        let buffer = state.packed(Elements { count, ..part })?;
        let parts = Parts::Even(buffer.data.len() / ranks);
        Ok((buffer, parts))
    }

    #[inline(never)]
    fn packed_runs(self, state: &State, ranks: usize) -> Outcome<(Packed, Parts)> {
        let element = match self.types() {
            Types::One(DATATYPE_NULL) | Types::Each(_) => Element::OPAQUE,
            Types::One(datatype) => state.committed(datatype)?.checked_element(),
        };
        Packed::of_runs(self.runs(state, ranks)?, element)
    }

    fn types(self) -> Types {
        match self {
            Self::Even(part) => Types::One(part.datatype),
            Self::Varying { types, .. } => types,
        }
    }

    /// The first `len` parts.
    pub fn runs(self, state: &State, len: usize) -> Outcome<Vec<Buffer>> {
        let (common, unit) = match self.types() {
            // A null type is refused below, unless every count is 0.
            Types::One(DATATYPE_NULL) | Types::Each(_) => (None, 1),
            Types::One(datatype) => {
                let datatype = state.committed(datatype)?;
                let extent = datatype.extent() as i64;
                (Some(datatype), extent)
            }
        };
        let mut runs = Vec::with_capacity(len);
        for index in 0..len {
            let (part, first) = self.part(index)?;
            // An empty part need not have a valid type or address.
            if part.count == 0 {
                runs.push(Buffer::of_bytes(RawSpanMut::EMPTY));
                continue;
            }
            if let Some(datatype) = &common {
                part.address.checked_size(datatype, 1)?;
            }
            let offset = first.checked_mul(unit).ok_or_else(too_large)?;
            runs.push(state.buffer(part.at(part.address.offset(offset as isize)))?);
        }
        Ok(runs)
    }

    /// A part as if it were at the start of the buffer, and its offset.
    #[inline]
    fn part(self, index: usize) -> Outcome<(Elements, i64)> {
        match self {
            Self::Even(part) => Ok((part, part.count.saturating_mul(index as i64))),
            Self::Varying {
                address,
                counts,
                offsets,
                types,
            } => {
                let datatype = match types {
                    Types::One(datatype) => datatype,
                    Types::Each(types) => types.at(index).get()?,
                };
                let part = (address, counts.get(index)?, datatype).into();
                Ok((part, offsets.get(index)?))
            }
        }
    }
}
