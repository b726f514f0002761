//! Error codes and error handlers, with those that a program adds. Any thread may use them, before `MPI_Init` too.

use std::ffi::{c_char, c_int};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

pub use self::Owner::{Comm, File, Win};
use crate::call::Mpi;
use crate::callback::ErrorHandler;
use crate::constants::{ERRHANDLER_NULL, ERRORS_ARE_FATAL, ERRORS_RETURN, FILE_NULL};
use crate::errors::{Added, Handler, LAST_CODE, LAST_USED_CODE, errors, user_handler};
use crate::failure::{self, Class, Failure, Outcome};
use crate::pointer::Pointer;
use crate::{communicator, entry};

const MAX_ERROR_STRING: usize = 512;

/// What has an error handler.
#[derive(Clone, Copy)]
pub enum Owner {
    Comm,
    Win,
    File,
}

pub fn error_class(code: c_int, class: Pointer<c_int>) -> Outcome {
    class.set(errors().class_of(code)?)
}

pub fn error_string(code: c_int, text: Pointer<c_char>, length: Pointer<c_int>) -> Outcome {
    let errors = errors();
    errors.class_of(code)?;
    let meaning = failure::describe(code).unwrap_or("the last of the standard's error codes");
    let whole = match (errors.added.get(&code), errors.latest.get(&code)) {
        (Some(added), _) => added.text.clone().unwrap_or_default(),
        (None, Some(latest)) => format!("{meaning}, most recently in {latest}").into(),
        (None, None) => meaning.into(),
    };
    length.set(text.set_text(whole, MAX_ERROR_STRING)?)
}

pub fn add_error_class(class: Pointer<c_int>) -> Outcome {
    let mut errors = errors();
    let added = errors.add(None);
    LAST_USED_CODE.store(added, Relaxed);
    class.set(added)
}

pub fn add_error_code(class: c_int, code: Pointer<c_int>) -> Outcome {
    let mut errors = errors();
    if errors.class_of(class)? != class {
        return Err(Class::Arg.because(format_args!("{class} is no error class")));
    }
    if let Some(added) = errors.added.get_mut(&class) {
        added.codes += 1;
    }
    code.set(errors.add(Some(class)))
}

pub fn add_error_string(code: c_int, text: Pointer<c_char>) -> Outcome {
    errors().added(code)?.text = Some(text.get_text()?);
    Ok(())
}

pub fn remove_error_class(class: c_int) -> Outcome {
    let mut errors = errors();
    let added = errors.added(class)?;
    if added.class != class || added.codes > 0 || added.text.is_some() {
        return Err(Class::Arg.because("only a class without codes and a string can be removed"));
    }
    errors.added.remove(&class);
    let last = errors.added.iter().rfind(|&(&code, it)| it.class == code);
    LAST_USED_CODE.store(last.map_or(LAST_CODE, |(&class, _)| class), Relaxed);
    Ok(())
}

pub fn remove_error_code(code: c_int) -> Outcome {
    let mut errors = errors();
    let &mut Added {
        class, ref text, ..
    } = errors.added(code)?;
    if class == code || text.is_some() {
        return Err(Class::Arg.because("only a code without a string can be removed"));
    }
    errors.added.remove(&code);
    if let Some(added) = errors.added.get_mut(&class) {
        added.codes -= 1;
    }
    Ok(())
}

pub fn remove_error_string(code: c_int) -> Outcome {
    match errors().added(code)?.text.take() {
        Some(_) => Ok(()),
        None => Err(Class::Arg.because(format_args!("error {code} has no string"))),
    }
}

pub fn create_errhandler(function: Option<ErrorHandler>, made: Pointer<usize>) -> Outcome {
    let function = function.ok_or_else(|| Class::Arg.because("the function is null"))?;
    made.set(Handler::Plain(function).handle())
}

fn check_handler(handler: usize) -> Outcome {
    if !(ERRORS_ARE_FATAL..=ERRORS_RETURN).contains(&handler) && user_handler(handler).is_none() {
        return Err(Class::Arg.because(format_args!("{handler:#x} is no error handler")));
    }
    Ok(())
}

/// The ranks of a communicator, a window or a file, which have its handler.
fn ranks(mpi: Mpi, object: usize, owner: Owner) -> Outcome<Rc<communicator::Comm>> {
    match owner {
        Win => Ok(mpi.window(object)?.comm.clone()),
        File if object == FILE_NULL => Ok(mpi.no_file.clone()),
        File => Ok(mpi.file(object)?.comm.clone()),
        Comm => mpi.comm(object),
    }
}

pub fn set_errhandler(mpi: Mpi, object: usize, handler: usize, owner: Owner) -> Outcome {
    let ranks = ranks(mpi, object, owner)?;
    check_handler(handler)?;
    ranks.identity.set_handler(handler);
    Ok(())
}

pub fn get_errhandler(mpi: Mpi, object: usize, handler: Pointer<usize>, owner: Owner) -> Outcome {
    handler.set(ranks(mpi, object, owner)?.identity.handler())
}

pub fn call_errhandler(mpi: Mpi, object: usize, code: c_int, owner: Owner) -> Outcome {
    ranks(mpi, object, owner)?;
    let added = errors().added.get(&code).and_then(|it| it.text.clone());
    let text = added.unwrap_or_else(|| failure::describe(code).unwrap_or("no string").into());
    let text = String::from_utf8_lossy(&text);
    let failure = Failure::new(code, format_args!("error {code}: {text}"));
    mpi.call_back(|| entry::raise(mpi.function, object, failure));
    Ok(())
}

pub fn errhandler_free(handler: Pointer<usize>) -> Outcome {
    check_handler(handler.get()?)?;
    handler.set(ERRHANDLER_NULL)
}
