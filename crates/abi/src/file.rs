//! A file as C sees it: that of `rmpi_io`, with a view and two pointers.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::rc::Rc;

use rmpi_io::Region;

use crate::communicator::Comm;
use crate::datatype::Type;
use crate::failure::{Class, Outcome};
use crate::shared_pointer::SharedPointer;

/// The bits of an access mode.
pub mod mode {
    use std::ffi::c_int;

    pub const APPEND: c_int = 1;
    pub const CREATE: c_int = 2;
    pub const DELETE_ON_CLOSE: c_int = 4;
    pub const EXCL: c_int = 8;
    pub const RDONLY: c_int = 16;
    pub const RDWR: c_int = 32;
    pub const SEQUENTIAL: c_int = 64;
    pub const WRONLY: c_int = 256;
    pub const ALL: c_int = 511;
}

pub struct File {
    pub io: rmpi_io::File,
    /// Its ranks, under the file's handle and with its error handler.
    pub comm: Rc<Comm>,
    pub name: Vec<u8>,
    pub mode: c_int,
    pub view: RefCell<Rc<View>>,
    /// The individual pointer, in elementary types.
    pub position: Cell<u64>,
    pub shared: SharedPointer,
    /// The split collective that has begun, and the bytes that it has moved.
    pub split: Cell<Option<(How, usize)>>,
}

/// What sets the functions that read and write apart.
#[derive(Clone, Copy, PartialEq)]
pub struct How {
    pub is_write: bool,
    pub is_collective: bool,
    /// Whether it uses the shared pointer.
    pub is_shared: bool,
}

pub struct View {
    pub displacement: u64,
    pub etype: Rc<Type>,
    pub filetype: Rc<Type>,
    pub representation: &'static str,
    /// The file type as it lies in the file.
    pub tile: Rc<Type>,
}

impl File {
    pub fn view(&self) -> Rc<View> {
        self.view.borrow().clone()
    }

    pub fn has_mode(&self, bit: c_int) -> bool {
        self.mode & bit != 0
    }

    pub fn check_writable(&self) -> Outcome {
        if self.has_mode(mode::RDONLY) {
            return Err(Class::ReadOnly.because("the file was opened with MPI_MODE_RDONLY"));
        }
        Ok(())
    }

    pub fn check_not_sequential(&self) -> Outcome {
        if self.has_mode(mode::SEQUENTIAL) {
            return Err(Class::UnsupportedOperation
                .because("the file was opened with MPI_MODE_SEQUENTIAL; use the shared pointer"));
        }
        Ok(())
    }
}

impl View {
    /// The whole file as bytes. `byte` is `MPI_BYTE`.
    pub fn of_bytes(byte: Rc<Type>) -> Self {
        Self {
            displacement: 0,
            etype: byte.clone(),
            filetype: byte.clone(),
            representation: "native",
            tile: byte,
        }
    }

    pub fn is_external(&self) -> bool {
        self.representation == "external32"
    }

    /// The bytes that one of `datatype` has in the file.
    pub fn size_of(&self, datatype: &Type) -> usize {
        match self.is_external() {
            true => datatype.signature.external_bytes,
            false => datatype.size(),
        }
    }

    /// `len` of the view's bytes, from `skip` bytes after the elementary type at `position` on.
    pub fn region(&self, position: u64, skip: usize, len: usize) -> Outcome<Region<'_>> {
        let offset = position
            .saturating_mul(self.size_of(&self.etype) as u64)
            .saturating_add(skip as u64);
        Region::new(self.displacement, &self.tile.layout, offset, len).ok_or_else(|| {
            match self.tile.size() {
                0 => Class::Type.because("the view's file type has no data"),
                _ => Class::Arg.because(format_args!(
                    "offset {position} of the view lies outside any file"
                )),
            }
        })
    }

    /// Where in the file the elementary type at `position` starts.
    pub fn byte_offset(&self, position: u64) -> Outcome<u64> {
        let len = self.tile.size().min(1);
        Ok(self
            .region(position, 0, len)?
            .start()
            .unwrap_or(self.displacement))
    }

    /// The first position that lies beyond a file of `size`.
    pub fn end_of(&self, size: u64) -> u64 {
        let (mut low, mut high) = (
            0,
            if self.tile.size() == 0 {
                0
            } else {
                i64::MAX as u64
            },
        );
        while low < high {
            let middle = low.midpoint(high);
            match self.byte_offset(middle) {
                Ok(offset) if offset < size => low = middle + 1,
                _ => high = middle,
            }
        }
        low
    }
}
