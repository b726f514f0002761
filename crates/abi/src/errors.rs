//! The process's table of error codes and error handlers.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicI32;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::callback::{ErrorHandler, StatefulHandler};
use crate::failure::{self, Class, Outcome};
use crate::table::{Table, kind};

pub const LAST_CODE: c_int = 16383;

/// The attribute `MPI_LASTUSEDCODE`. Relaxed is enough, since it is written under the lock and publishes nothing.
pub static LAST_USED_CODE: AtomicI32 = AtomicI32::new(LAST_CODE);

pub struct Added {
    pub class: c_int,
    pub text: Option<Vec<u8>>,
    /// The number of codes, if it is a class.
    pub codes: usize,
}

#[derive(Clone, Copy)]
pub enum Handler {
    Plain(ErrorHandler),
    WithState(StatefulHandler, usize),
}

impl Handler {
    pub fn call(self, mut object: usize, mut code: c_int) {
        // SAFETY: the program gave it as an error handler, which takes these arguments.
        unsafe {
            match self {
                Self::Plain(function) => function(&mut object, &mut code),
                Self::WithState(function, state) => function(object, code, state),
            }
        }
    }

    pub fn handle(self) -> usize {
        let address = match self {
            Self::Plain(function) => (function as usize, 0),
            Self::WithState(function, state) => (function as usize, state),
        };
        let Errors {
            handlers,
            handles_by_address,
            ..
        } = &mut *errors();
        *handles_by_address
            .entry(address)
            .or_insert_with(|| handlers.add(self))
    }
}

#[derive(Default)]
pub struct Errors {
    pub added: BTreeMap<c_int, Added>,
    /// The message of each code's latest error.
    pub latest: BTreeMap<c_int, String>,
    /// A function has one handle for good, so communicators and requests need not count references to it.
    pub handlers: Table<Handler, { kind::ERRHANDLER }>,
    pub handles_by_address: BTreeMap<(usize, usize), usize>,
}

pub fn errors() -> MutexGuard<'static, Errors> {
    static ERRORS: LazyLock<Mutex<Errors>> = LazyLock::new(Mutex::default);
    ERRORS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Errors {
    pub fn class_of(&self, code: c_int) -> Outcome<c_int> {
        match self.added.get(&code) {
            Some(added) => Ok(added.class),
            None if code == LAST_CODE || failure::describe(code).is_some() => Ok(code),
            None => Err(Class::Arg.because(format_args!("{code} is no error code"))),
        }
    }

    pub fn added(&mut self, code: c_int) -> Outcome<&mut Added> {
        self.added.get_mut(&code).ok_or_else(|| {
            Class::Arg.because(format_args!("the program has not added error {code}"))
        })
    }

    /// Without a `class`, it adds one.
    pub fn add(&mut self, class: Option<c_int>) -> c_int {
        let code = self.added.last_key_value().map_or(LAST_CODE, |it| *it.0) + 1;
        let added = Added {
            class: class.unwrap_or(code),
            text: None,
            codes: 0,
        };
        self.added.insert(code, added);
        code
    }
}

/// Keeps the message of an error that the program is told of only by its code.
pub fn remember(code: c_int, message: String) {
    errors().latest.insert(code, message);
}

pub fn user_handler(handler: usize) -> Option<Handler> {
    errors().handlers.get(handler)
}
