//! Generalized requests, whose callbacks use MPICH's status and error codes.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::transmute;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use crate::abi;
use crate::argument::Single;
use crate::kind::{ErrorCode, Kind, Request};
use crate::pointer::{Address, Pointer};
use crate::status::{AbiStatus, Status};

/// It takes the state, and then what [`Callbacks::call`] says.
pub type Callback = Option<unsafe extern "C-unwind" fn()>;

struct Callbacks {
    query: Callback,
    free: Callback,
    cancel: Callback,
    state: Address,
    /// Relaxed is enough, since it is set before the program has the request.
    is_fortran: AtomicBool,
}

thread_local! {
    /// The Fortran bindings mark a request right after they have started it.
    static LATEST: RefCell<Weak<Callbacks>> = RefCell::default();
}

impl Callbacks {
    /// Passes the state and any `argument`. C returns its error code, and Fortran takes a pointer for it.
    fn call(&self, callback: Callback, argument: Option<Address>) -> c_int {
        type One = unsafe extern "C-unwind" fn(Address) -> c_int;
        type Two = unsafe extern "C-unwind" fn(Address, Address) -> c_int;
        type FortranOne = unsafe extern "C-unwind" fn(Address, &mut c_int);
        type FortranTwo = unsafe extern "C-unwind" fn(Address, Address, &mut c_int);
        type Any = unsafe extern "C-unwind" fn();
        let Some(callback) = callback else { return 0 };
        let mut code = 0;
        // SAFETY: the standard gives the callback these parameters in the program's language.
        unsafe {
            match (self.is_fortran.load(Relaxed), argument) {
                (false, None) => code = transmute::<Any, One>(callback)(self.state),
                (false, Some(it)) => code = transmute::<Any, Two>(callback)(self.state, it),
                (true, None) => transmute::<Any, FortranOne>(callback)(self.state, &mut code),
                (true, Some(it)) => {
                    transmute::<Any, FortranTwo>(callback)(self.state, it, &mut code)
                }
            }
        }
        ErrorCode::to_abi(code)
    }
}

pub fn grequest_start(
    query: Callback,
    free: Callback,
    cancel: Callback,
    state: Address,
    request: Pointer<c_int>,
) -> c_int {
    let callbacks = Arc::new(Callbacks {
        query,
        free,
        cancel,
        state,
        is_fortran: false.into(),
    });
    // A thread that is ending has no thread-local storage left.
    let _ = LATEST.try_with(|latest| latest.replace(Arc::downgrade(&callbacks)));
    let code = abi::Grequest_start(
        on_query as *const () as Address,
        on_free as *const () as Address,
        on_cancel as *const () as Address,
        Arc::as_ptr(&callbacks) as Address,
        Single::<Request>::output(request).pointer(),
    );
    if code == 0 {
        // `on_free` takes it back.
        let _ = Arc::into_raw(callbacks);
    }
    code
}

pub fn grequest_set_lang_f77(_request: c_int) -> c_int {
    if let Some(callbacks) = LATEST.take().upgrade() {
        callbacks.is_fortran.store(true, Relaxed);
    }
    0
}

extern "C-unwind" fn on_query(callbacks: &Callbacks, answer: &mut AbiStatus) -> c_int {
    let mut status = Status::default();
    answer.store((&mut status).into());
    let code = callbacks.call(callbacks.query, Some(Pointer::from(&mut status).address()));
    *answer = status.to_abi();
    code
}

extern "C-unwind" fn on_cancel(callbacks: &Callbacks, mut is_complete: c_int) -> c_int {
    let argument = match callbacks.is_fortran.load(Relaxed) {
        true => Pointer::from(&mut is_complete).address(),
        false => is_complete as Address,
    };
    callbacks.call(callbacks.cancel, Some(argument))
}

/// # Safety
/// Only for the last use of the state that [`grequest_start`] has given away.
unsafe extern "C-unwind" fn on_free(callbacks: *const Callbacks) -> c_int {
    // SAFETY: the caller's.
    let callbacks = unsafe { Arc::from_raw(callbacks) };
    callbacks.call(callbacks.free, None)
}
