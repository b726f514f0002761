//! What the library keeps between calls, and the look-ups from handles to objects.

use std::cell::{RefCell, RefMut};
use std::collections::HashMap;
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::OnceLock;

use rmpi_engine::{Call, Engine, Request};

use crate::buffer::{Address, Buffer, DenseType, Elements};
use crate::communicator::{Cart, Comm};
use crate::constants::{
    COMM_NULL, COMM_SELF, COMM_WORLD, DATATYPE_NULL, GROUP_EMPTY, REQUEST_NULL,
};
use crate::datatype::{self, PREDEFINED_TYPES, Type};
use crate::failure::{self, Class, Failure, Outcome};
use crate::group::Group;
use crate::operation::UserFunction;
use crate::packed::{Access, Packed};
use crate::pointer::Pointer;
use crate::request::{Cursors, FINISHED_SEND, Freed, Pending};
use crate::table::Table;

pub struct State {
    pub engine: RefCell<Engine>,
    pub world: Rc<Comm>,
    comm_self: Rc<Comm>,
    /// By the low byte of their handles.
    predefined_types: Vec<Option<Rc<Type>>>,
    /// The same types, for the fast path.
    dense_types: [DenseType; PREDEFINED_TYPES],
    pub thread_level: c_int,
    pub comms: Table<Rc<Comm>, 1>,
    pub groups: Table<Rc<Group>, 2>,
    pub types: Table<Rc<Type>, 3>,
    pub ops: Table<UserFunction, 4>,
    pub requests: Table<Pending, 5>,
    pub freed: RefCell<Freed>,
    pub cursors: RefCell<Cursors>,
    /// The requests that a blocked `MPI_Waitany` waits for. It is kept only for its capacity.
    pub awaited: RefCell<Vec<Request>>,
    /// The lengths of what `MPI_Alloc_mem` has handed out, by address.
    pub allocations: RefCell<HashMap<usize, usize>>,
}

struct Funneled(State);

// SAFETY: the library grants at most MPI_THREAD_FUNNELED, so only one thread uses the state.
unsafe impl Sync for Funneled {}
// SAFETY: as above, and it is never dropped.
unsafe impl Send for Funneled {}

static STATE: OnceLock<Funneled> = OnceLock::new();

impl State {
    /// The state, from `MPI_Init` on.
    #[inline(always)]
    pub fn get() -> Option<&'static Self> {
        STATE.get().map(|state| &state.0)
    }

    pub fn install(mut engine: Engine, thread_level: c_int) {
        let (rank, size) = engine.place();
        let predefined_types = datatype::predefined();
        let state = Self {
            world: Comm::predefined(engine.predefined(0..size)),
            comm_self: Comm::predefined(engine.predefined(rank..rank + 1)),
            engine: engine.into(),
            dense_types: std::array::from_fn(|index| {
                DenseType::of(predefined_types[index].as_deref())
            }),
            predefined_types,
            thread_level,
            comms: Table::default(),
            groups: Table::default(),
            types: Table::default(),
            ops: Table::default(),
            requests: Table::default(),
            freed: RefCell::default(),
            cursors: RefCell::default(),
            awaited: RefCell::default(),
            allocations: RefCell::default(),
        };
        STATE.get_or_init(|| Funneled(state));
    }

    #[inline(always)]
    pub fn comm(&self, handle: usize) -> Outcome<Rc<Comm>> {
        match handle {
            COMM_WORLD => Ok(self.world.clone()),
            COMM_SELF => Ok(self.comm_self.clone()),
            _ => self
                .comms
                .get(handle)
                .ok_or_else(|| Class::Comm.because(format_args!("{handle:#x} is no communicator"))),
        }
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

    pub fn datatype(&self, handle: usize) -> Outcome<Rc<Type>> {
        self.predefined_type(handle)
            .cloned()
            .or_else(|| self.types.get(handle))
            .ok_or_else(|| Class::Type.because(format_args!("{handle:#x} is no datatype")))
    }

    /// A type that may be communicated.
    pub fn committed(&self, handle: usize) -> Outcome<Rc<Type>> {
        let datatype = self.datatype(handle)?;
        if !datatype.is_committed.get() {
            return Err(Class::Type.because("the datatype is not committed"));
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
        let count = failure::count(elements.count)?;
        if let Some(dense) = self.dense_type(elements.datatype)
            && let Some(bytes) = dense.span(elements.address, count)
        {
            return body(Buffer {
                data: bytes.into(),
                datatype: None,
            });
        }
        body(self.buffer_slowly(elements.address, count, elements.datatype)?)
    }

    #[cold]
    #[inline(never)]
    fn buffer_slowly(&self, address: Address, count: usize, datatype: usize) -> Outcome<Buffer> {
        Buffer::new(address, count, self.committed(datatype)?)
    }

    #[inline(always)]
    fn dense_type(&self, handle: usize) -> Option<&DenseType> {
        self.dense_types.get(handle.wrapping_sub(DATATYPE_NULL))
    }

    /// The buffer of a collective.
    #[inline(always)]
    pub fn packed(&self, elements: Elements, access: Access) -> Outcome<Packed> {
        let count = failure::count(elements.count)?;
        self.packed_large(elements.address, count, elements.datatype, access)
    }

    /// [`Self::packed`], for a count that is the sum of an int for each rank.
    #[inline(always)]
    pub fn packed_large(
        &self,
        address: Address,
        count: usize,
        datatype: usize,
        access: Access,
    ) -> Outcome<Packed> {
        if let Some(dense) = self.dense_type(datatype)
            && let Some(bytes) = dense.span(address, count)
        {
            return Ok(Packed::uncopied(bytes, dense.element));
        }
        self.packed_slowly(address, count, datatype, access)
    }

    #[cold]
    #[inline(never)]
    fn packed_slowly(
        &self,
        address: Address,
        count: usize,
        datatype: usize,
        access: Access,
    ) -> Outcome<Packed> {
        Packed::new(address, count, self.committed(datatype)?, access)
    }

    /// The engine's request behind a handle, which must not be `MPI_REQUEST_NULL`.
    #[inline(always)]
    pub fn request(&self, handle: usize) -> Outcome<Request> {
        if handle == FINISHED_SEND {
            return Ok(Request::Done);
        }
        self.requests
            .with(handle, |pending| pending.request)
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

fn no_request(handle: usize) -> Failure {
    Class::Request.because(format_args!("{handle:#x} is no request"))
}

/// The state, during the call of one function.
#[derive(Clone, Copy)]
pub struct Mpi {
    state: &'static State,
    function: &'static str,
}

impl std::ops::Deref for Mpi {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        self.state
    }
}

impl Mpi {
    #[inline(always)]
    pub fn new(function: &'static str) -> Outcome<Self> {
        match State::get() {
            Some(state) => Ok(Self { state, function }),
            None => Err(Class::Other.because("MPI_Init has not been called")),
        }
    }

    /// The engine, unless the caller is a user's reduction, which the engine is running.
    #[inline(always)]
    pub fn engine(self) -> Outcome<RefMut<'static, Engine>> {
        self.state
            .engine
            .try_borrow_mut()
            .map_err(|_| Class::Other.because("an operation may not communicate"))
    }

    /// Calls the engine.
    #[inline(always)]
    pub fn call<R>(self, body: impl FnOnce(&mut Engine) -> rmpi_engine::Result<R>) -> Outcome<R> {
        let call = Call {
            name: self.function,
            site: None,
        };
        Ok(self.engine()?.serve(call, body)?)
    }

    /// Splits `parent`, and gives the new handle. A rank with no colour takes part, and gets null.
    pub fn split(
        self,
        parent: &Comm,
        colour: Option<u64>,
        key: c_int,
        cart: Option<Cart>,
    ) -> Outcome<usize> {
        // The engine's keys have no sign.
        let key = key.abs_diff(c_int::MIN).into();
        let inner =
            self.call(|engine| engine.split(&parent.inner, colour.unwrap_or(u64::MAX), key))?;
        Ok(match colour {
            Some(_) => self.comms.add(parent.child(inner, cart)),
            None => COMM_NULL,
        })
    }
}
