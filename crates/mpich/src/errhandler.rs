//! The program's error handlers, which must be given MPICH's handle and code.
//!
//! The standard ABI's library keeps a handler until the process ends. So each function and state is one entry here, for good.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::abi;
use crate::kind::{Comm, ErrorCode, File, Kind, NamedErrhandler, Win};
use crate::operation::Destructor;
use crate::pointer::{Address, Pointer};

/// It takes pointers to the object and to the code.
pub type Handler = Option<unsafe extern "C-unwind" fn(&mut usize, &mut c_int, ...)>;
pub type StatefulHandler = Option<unsafe extern "C-unwind" fn(usize, c_int, Address)>;
/// The C++ bindings call the program's function through this. It first takes [`Object::NUMBER`].
pub type HandlerProxy = unsafe extern "C-unwind" fn(c_int, &mut usize, &mut c_int, Handler);

/// The C++ bindings set this handler, and throw if a call fails while it is set.
const THROW_EXCEPTIONS: c_int = 0x5400_0002;

/// The standard ABI's handle for [`THROW_EXCEPTIONS`].
static THROWING: LazyLock<usize> = LazyLock::new(|| {
    extern "C" fn ignore(_object: usize, _code: c_int, _state: Address) {}
    abi::create_errhandler(ignore as *const () as Address, 0)
});

pub struct Errhandler;

impl Kind for Errhandler {
    type Mpich = c_int;
    type Abi = usize;
    const UNSET: usize = NamedErrhandler::UNSET;

    fn to_abi(handle: c_int) -> usize {
        match handle {
            THROW_EXCEPTIONS => *THROWING,
            _ => NamedErrhandler::to_abi(handle),
        }
    }

    fn to_mpich(handle: usize) -> c_int {
        match handle == *THROWING {
            true => THROW_EXCEPTIONS,
            false => NamedErrhandler::to_mpich(handle),
        }
    }
}

/// A kind of object that has a handler.
pub trait Object {
    const NUMBER: c_int;
    /// MPICH's handle. An int is in the low bytes, where a pointer to the whole finds it.
    fn handle(object: usize) -> usize;
}

const _: () = assert!(cfg!(target_endian = "little"));

impl Object for Comm {
    const NUMBER: c_int = 0;
    fn handle(object: usize) -> usize {
        Self::to_mpich(object) as usize
    }
}

impl Object for File {
    const NUMBER: c_int = 1;
    fn handle(object: usize) -> usize {
        Self::to_mpich(object)
    }
}

impl Object for Win {
    const NUMBER: c_int = 2;
    fn handle(object: usize) -> usize {
        Self::to_mpich(object) as usize
    }
}

#[derive(Clone, Copy)]
enum Function {
    Plain(Handler),
    Proxied(Handler, HandlerProxy),
    WithState(StatefulHandler, Address),
}

struct Handlers {
    /// The standard ABI's handle for each kind of object, function and state.
    handles: BTreeMap<(c_int, Address, Address), usize>,
    /// With its handle. An entry's index is the state that the standard ABI's library passes back.
    functions: Vec<(usize, Function)>,
}

/// No handler runs under this lock.
fn handlers() -> MutexGuard<'static, Handlers> {
    static HANDLERS: Mutex<Handlers> = Mutex::new(Handlers {
        handles: BTreeMap::new(),
        functions: Vec::new(),
    });
    HANDLERS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn create<O: Object>(function: Handler, errhandler: Pointer<c_int>) -> c_int {
    let address = function.map_or(0, |it| it as *const () as Address);
    register::<O>(Function::Plain(function), (address, 0), errhandler)
}

pub fn create_x<O: Object>(
    function: StatefulHandler,
    _destroy: Destructor,
    state: Address,
    errhandler: Pointer<c_int>,
) -> c_int {
    let address = function.map_or(0, |it| it as *const () as Address);
    register::<O>(
        Function::WithState(function, state),
        (address, state),
        errhandler,
    )
}

fn register<O: Object>(
    function: Function,
    (address, state): (Address, Address),
    errhandler: Pointer<c_int>,
) -> c_int {
    if address == 0 || errhandler.is_null() {
        // This raises the error for a missing argument.
        return abi::Comm_create_errhandler(0, None.into());
    }
    let Handlers { handles, functions } = &mut *handlers();
    let handle = handles
        .entry((O::NUMBER, address, state))
        .or_insert_with(|| {
            let handle = abi::create_errhandler(
                on_error::<O> as *const () as Address,
                functions.len() as Address,
            );
            functions.push((handle, function));
            handle
        });
    errhandler.set(*handle as c_int);
    0
}

pub fn errhandler_set_cxx(errhandler: c_int, proxy: HandlerProxy) -> c_int {
    let functions = &mut handlers().functions;
    let found = functions.iter_mut().rfind(|it| it.0 == errhandler as usize);
    if let Some((_, entry)) = found
        && let Function::Plain(function) = *entry
    {
        *entry = Function::Proxied(function, proxy);
    }
    0
}

extern "C-unwind" fn on_error<O: Object>(object: usize, code: c_int, index: usize) {
    let (_, function) = handlers().functions[index];
    let mut object = O::handle(object);
    let mut code = ErrorCode::to_mpich(code);
    // SAFETY: the program gave the function as a handler of that form, and a binding gave the proxy for it.
    unsafe {
        match function {
            Function::Plain(Some(function)) => function(&mut object, &mut code),
            Function::Proxied(function, proxy) => {
                proxy(O::NUMBER, &mut object, &mut code, function)
            }
            Function::WithState(Some(function), state) => function(object, code, state),
            _ => {}
        }
    }
}
