//! What the library keeps between calls, and the look-ups from handles to objects.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::rc::Rc;

use rmpi_engine::{Engine, Predefined, Probed, RawSpanMut, Request};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::buffer::{Address, Buffer, DenseType, Elements};
use crate::communicator::Comm;
use crate::constants::{
    BYTE, COMM_SELF, COMM_WORLD, DATATYPE_NULL, ERRORS_RETURN, FILE_NULL, GROUP_EMPTY, REQUEST_NULL,
};
use crate::count;
use crate::datatype::{self, PREDEFINED_TYPES, Type};
use crate::failure::{Class, Failure, Outcome};
use crate::file::File;
use crate::group::Group;
use crate::identity::no_comm;
use crate::keyval::Attributes;
use crate::operation::UserOperation;
use crate::packed::Packed;
use crate::pointer::Pointer;
use crate::request::{Backlog, Cursors, Pending};
use crate::table::{Table, kind};
use crate::window::{Window, no_window};

pub struct State {
    pub world: Rc<Comm>,
    pub comm_self: Rc<Comm>,
    /// It has the error handler of `MPI_FILE_NULL`.
    pub no_file: Rc<Comm>,
    /// By the low byte of their handles.
    predefined_types: Vec<Option<Rc<Type>>>,
    /// The same types, for the fast path.
    dense_types: [DenseType; PREDEFINED_TYPES],
    /// The handles that `MPI_Type_create_f90_real` and its like have given out, by their arguments.
    pub fortran_types: RefCell<FxHashMap<Vec<c_int>, usize>>,
    pub comms: Table<Rc<Comm>, { kind::COMM }>,
    pub groups: Table<Rc<Group>, { kind::GROUP }>,
    pub types: Table<Rc<Type>, { kind::TYPE }>,
    pub ops: Table<UserOperation, { kind::OP }>,
    pub requests: Table<Pending, { kind::REQUEST }>,
    pub messages: Table<Message, { kind::MESSAGE }>,
    pub windows: Table<Rc<Window>, { kind::WIN }>,
    pub files: Table<Rc<File>, { kind::FILE }>,
    pub attributes: RefCell<Attributes>,
    pub retired: RefCell<Retired>,
    /// The requests that the program has freed.
    pub freed: RefCell<Backlog>,
    /// The buffers for buffered sends, by communicator. That of the process is under `MPI_COMM_NULL`.
    pub attached: RefCell<FxHashMap<usize, Attached>>,
    pub cursors: RefCell<Cursors>,
    /// The requests that a blocked `MPI_Waitany` waits for. It is kept only for its capacity.
    pub awaited: Cell<Vec<Request>>,
    /// The lengths of what `MPI_Alloc_mem` has handed out, by address.
    pub allocations: RefCell<FxHashMap<usize, usize>>,
}

/// The freed handles that are still in their tables. See `retired.rs`.
#[derive(Default)]
pub struct Retired {
    pub handles: FxHashSet<usize>,
    /// How many the last sweep left.
    pub survivors: usize,
}

/// What lies behind an `MPI_Message`.
#[derive(Clone)]
pub struct Message {
    pub probed: Probed,
    pub comm: Rc<Comm>,
}

/// The buffer for buffered sends that the program has attached.
pub struct Attached {
    pub address: Address,
    /// Absent for `MPI_BUFFER_AUTOMATIC`.
    pub size: Option<usize>,
    pub used: Rc<Cell<usize>>,
    pub sends: Backlog,
}

impl State {
    /// `world` is the engine's communicator for `MPI_COMM_WORLD`.
    pub fn new(engine: &mut Engine, world: Predefined) -> Self {
        let predefined_types = datatype::predefined();
        let world = Comm::predefined(COMM_WORLD, engine.predefined(world));
        let comm_self = Comm::predefined(COMM_SELF, engine.predefined(Predefined::Alone));
        let no_file = Comm::predefined(FILE_NULL, comm_self.inner.clone());
        no_file.identity.set_handler(ERRORS_RETURN);
        Self {
            world,
            comm_self,
            no_file,
            dense_types: std::array::from_fn(|index| {
                DenseType::of(predefined_types[index].as_deref())
            }),
            predefined_types,
            fortran_types: RefCell::default(),
            comms: Table::default(),
            groups: Table::default(),
            types: Table::default(),
            ops: Table::default(),
            requests: Table::default(),
            messages: Table::default(),
            windows: Table::default(),
            files: Table::default(),
            attributes: RefCell::default(),
            retired: RefCell::default(),
            freed: RefCell::default(),
            attached: RefCell::default(),
            cursors: RefCell::default(),
            awaited: Cell::default(),
            allocations: RefCell::default(),
        }
    }

    #[inline(always)]
    pub fn comm(&self, handle: usize) -> Outcome<Rc<Comm>> {
        match handle {
            COMM_WORLD => Ok(self.world.clone()),
            COMM_SELF => Ok(self.comm_self.clone()),
            _ => self.comms.get(handle).ok_or_else(|| no_comm(handle)),
        }
    }

    /// For the calls that an intercommunicator does not have.
    #[inline(always)]
    pub fn intracomm(&self, handle: usize) -> Outcome<Rc<Comm>> {
        let comm = Some(self.comm(handle)?).filter(|comm| comm.inter.is_none());
        comm.ok_or_else(|| {
            Class::Comm.because("this call needs an intracommunicator; see MPI_Intercomm_merge")
        })
    }

    #[inline(always)]
    pub fn window(&self, handle: usize) -> Outcome<Rc<Window>> {
        self.windows.get(handle).ok_or_else(|| no_window(handle))
    }

    pub fn file(&self, handle: usize) -> Outcome<Rc<File>> {
        self.files.get(handle).ok_or_else(|| {
            let failure = Class::File.because(format_args!("{handle:#x} is no open file"));
            failure.to(self.no_file.recipient())
        })
    }

    /// The handle under which the program gets a type back. It must free that, unless the type is predefined.
    pub fn type_handle(&self, datatype: &Rc<Type>) -> usize {
        datatype
            .handle
            .get()
            .unwrap_or_else(|| self.types.add(datatype.clone()))
    }

    pub fn group(&self, handle: usize) -> Outcome<Rc<Group>> {
        if handle == GROUP_EMPTY {
            return Ok(Rc::default());
        }
        self.groups
            .get(handle)
            .ok_or_else(|| Class::Group.because(format_args!("{handle:#x} is no group")))
    }

    /// This process's rank in `group`, if it is a member.
    pub fn own_rank(&self, group: &Group) -> Option<c_int> {
        group.rank_of(self.world.inner.rank() as u32)
    }

    #[inline(always)]
    pub fn predefined_type(&self, handle: usize) -> Option<&Rc<Type>> {
        self.predefined_types
            .get(handle.wrapping_sub(DATATYPE_NULL))?
            .as_ref()
    }

    pub fn predefined_types(&self) -> impl Iterator<Item = &Type> {
        self.predefined_types.iter().flatten().map(Rc::as_ref)
    }

    /// The bytes of some elements of a predefined type that has no gaps, if they need no further check.
    #[inline(always)]
    pub fn dense_span(&self, elements: Elements) -> Option<RawSpanMut> {
        self.dense_type(elements.datatype)?
            .span(elements.address, elements.count.try_into().ok()?)
    }

    /// The size of a predefined type that has no gaps.
    #[inline(always)]
    pub fn dense_size(&self, handle: usize) -> Option<usize> {
        self.dense_type(handle)?.size()
    }

    /// The handle of the predefined type that is called `name` after its "MPI_".
    pub fn named_type(&self, name: &str) -> Option<usize> {
        datatype::named(&self.predefined_types, name)
    }

    pub fn datatype(&self, handle: usize) -> Outcome<Rc<Type>> {
        self.predefined_type(handle)
            .cloned()
            .or_else(|| self.types.get(handle))
            .ok_or_else(|| self.wrong_type(handle, "cannot be used here"))
    }

    /// What an error calls a datatype.
    #[cold]
    pub fn type_name(&self, handle: usize) -> String {
        let found = self.predefined_type(handle).cloned();
        let Some(datatype) = found.or_else(|| self.types.get(handle)) else {
            return match handle {
                DATATYPE_NULL => "MPI_DATATYPE_NULL".into(),
                _ => "a freed or invalid datatype".into(),
            };
        };
        let given = self.attributes.borrow().names.get(&handle).cloned();
        let given = given.map(|name| format!("the datatype {:?}", String::from_utf8_lossy(&name)));
        let combiner = datatype.contents.combiner;
        let name = datatype.predefined_name().or(given);
        name.unwrap_or_else(|| format!("a derived datatype ({combiner:?})"))
    }

    /// An error that says `predicate` of a datatype.
    #[cold]
    pub fn wrong_type(&self, handle: usize, predicate: &str) -> Failure {
        Class::Type.because(format_args!("{} {predicate}", self.type_name(handle)))
    }

    /// A type that may be communicated.
    pub fn committed(&self, handle: usize) -> Outcome<Rc<Type>> {
        let datatype = self.datatype(handle)?;
        if !datatype.is_committed.get() {
            return Err(self.wrong_type(handle, "is not committed; call MPI_Type_commit"));
        }
        Ok(datatype)
    }

    /// The buffer of a send or a receive.
    #[inline(always)]
    pub fn buffer(&self, elements: Elements) -> Outcome<Buffer> {
        self.with_buffer(elements, Ok)
    }

    /// Runs `body` on [`Self::buffer`]. It is inlined once for a predefined type without gaps and
    /// once for the rest, so that the first copy tests for no layout and keeps no type.
    #[inline(always)]
    pub fn with_buffer<R>(
        &self,
        elements: Elements,
        body: impl FnOnce(Buffer) -> Outcome<R>,
    ) -> Outcome<R> {
        let count = count::checked(elements.count)?;
        if let Some(dense) = self.dense_type(elements.datatype)
            && let Some(bytes) = dense.span(elements.address, count)
        {
            return body(Buffer::of_bytes(bytes));
        }
        body(self.buffer_slowly(elements.address, count, elements.datatype)?)
    }

    #[cold]
    #[inline(never)]
    fn buffer_slowly(&self, address: Address, count: usize, datatype: usize) -> Outcome<Buffer> {
        let datatype = self.committed(type_for_count(datatype, count))?;
        Buffer::new(address, count, datatype)
    }

    #[inline(always)]
    fn dense_type(&self, handle: usize) -> Option<&DenseType> {
        self.dense_types.get(handle.wrapping_sub(DATATYPE_NULL))
    }

    /// The buffer of a collective.
    #[inline(always)]
    pub fn packed(&self, elements: Elements) -> Outcome<Packed> {
        let count = count::checked(elements.count)?;
        if let Some(dense) = self.dense_type(elements.datatype)
            && let Some(bytes) = dense.span(elements.address, count)
        {
            return Ok(Packed::view(bytes.into(), dense.element));
        }
        self.packed_slowly(elements.address, count, elements.datatype)
    }

    #[cold]
    #[inline(never)]
    fn packed_slowly(&self, address: Address, count: usize, datatype: usize) -> Outcome<Packed> {
        let datatype = self.committed(type_for_count(datatype, count))?;
        let element = datatype.checked_element();
        Ok(Packed::new(Buffer::new(address, count, datatype)?, element))
    }

    /// Shows a request to `visit`, which must not use the table of requests.
    #[inline(always)]
    pub fn pending<R>(&self, handle: usize, visit: impl FnOnce(&mut Pending) -> R) -> Outcome<R> {
        self.requests
            .with(handle, visit)
            .ok_or_else(|| no_request(handle))
    }

    #[inline(always)]
    pub fn take_request(&self, handle: usize) -> Outcome<Pending> {
        self.requests
            .remove(handle)
            .ok_or_else(|| no_request(handle))
    }

    /// Gives the program a handle for what `start` starts. Nothing is started if there is nowhere
    /// to put the handle.
    #[inline(always)]
    pub fn issue(
        &self,
        request: Pointer<usize>,
        start: impl FnOnce() -> Outcome<Pending>,
    ) -> Outcome {
        request.set(REQUEST_NULL)?;
        request.set(self.requests.add(start()?))
    }
}

/// With a count of 0, `MPI_DATATYPE_NULL` stands for a type that matches any other.
pub fn type_for_count(datatype: usize, count: usize) -> usize {
    match (datatype, count) {
        (DATATYPE_NULL, 0) => BYTE,
        _ => datatype,
    }
}

#[cold]
fn no_request(handle: usize) -> Failure {
    Class::Request.because(format_args!("{handle:#x} is no request"))
}
