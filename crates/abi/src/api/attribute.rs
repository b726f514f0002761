//! The functions on attributes and names. Each serves communicators, datatypes and windows alike.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use rmpi_engine::application_number;

use crate::attribute;
use crate::buffer::Address;
use crate::call::Mpi;
use crate::callback::{CopyAttribute, DeleteAttribute};
use crate::constants::{
    ANY_SOURCE, COMM_NULL, COMM_SELF, COMM_WORLD, DATATYPE_NULL, PROC_NULL, WIN_NULL,
};
use crate::errors::LAST_USED_CODE;
use crate::failure::Outcome;
pub use crate::keyval::Owner::{Comm, Type, Win};
use crate::keyval::{Keyval, Owner};
use crate::pointer::Pointer;

const KEYVAL_INVALID: c_int = 0;
const MAX_OBJECT_NAME: usize = 128;

const TAG_UB: c_int = 501;
const IO: c_int = 502;
const HOST: c_int = 503;
const WTIME_IS_GLOBAL: c_int = 504;
const APPNUM: c_int = 505;
const LASTUSEDCODE: c_int = 506;
const UNIVERSE_SIZE: c_int = 507;

fn check(mpi: Mpi, object: usize, owner: Owner) -> Outcome {
    match owner {
        Comm => mpi.comm(object).map(drop),
        Type => mpi.datatype(object).map(drop),
        Win => mpi.window(object).map(drop),
    }
}

pub fn create_keyval(
    mpi: Mpi,
    copy: Option<CopyAttribute>,
    delete: Option<DeleteAttribute>,
    key: Pointer<c_int>,
    state: Address,
    owner: Owner,
) -> Outcome {
    key.set(mpi.attributes.borrow_mut().add_keyval(Keyval {
        owner,
        copy,
        delete,
        state,
    })?)
}

pub fn free_keyval(mpi: Mpi, key: Pointer<c_int>, owner: Owner) -> Outcome {
    mpi.attributes.borrow_mut().free_keyval(key.get()?, owner)?;
    key.set(KEYVAL_INVALID)
}

pub fn set_attr(mpi: Mpi, object: usize, key: c_int, value: Address, owner: Owner) -> Outcome {
    check(mpi, object, owner)?;
    attribute::set(mpi, object, key, value, owner)
}

pub fn get_attr(
    mpi: Mpi,
    object: usize,
    key: c_int,
    value: Pointer<Address>,
    flag: Pointer<c_int>,
    owner: Owner,
) -> Outcome {
    check(mpi, object, owner)?;
    let found = mpi.attributes.borrow().get(object, key, owner)?;
    flag.set(found.is_some().into())?;
    found.map_or(Ok(()), |found| value.set(found))
}

/// Every communicator has the predefined attributes.
pub fn comm_get_attr(
    mpi: Mpi,
    comm: usize,
    key: c_int,
    value: Address,
    flag: Pointer<c_int>,
) -> Outcome {
    static APPLICATION: OnceLock<c_int> = OnceLock::new();
    static WORLD_SIZE: OnceLock<c_int> = OnceLock::new();
    let predefined: *const c_int = match key {
        TAG_UB => &c_int::MAX,
        IO => &ANY_SOURCE,
        HOST => &PROC_NULL,
        WTIME_IS_GLOBAL => &0,
        APPNUM => APPLICATION.get_or_init(application_number),
        LASTUSEDCODE => LAST_USED_CODE.as_ptr(),
        UNIVERSE_SIZE => WORLD_SIZE.get_or_init(|| mpi.world.inner.size() as c_int),
        _ => return get_attr(mpi, comm, key, value.into(), flag, Comm),
    };
    mpi.comm(comm)?;
    Pointer::from(value).set(predefined)?;
    flag.set(1)
}

pub fn delete_attr(mpi: Mpi, object: usize, key: c_int, owner: Owner) -> Outcome {
    check(mpi, object, owner)?;
    mpi.attributes.borrow().get(object, key, owner)?;
    attribute::delete(mpi, object, key)
}

pub fn set_name(mpi: Mpi, object: usize, name: Pointer<c_char>, owner: Owner) -> Outcome {
    check(mpi, object, owner)?;
    let name = name.get_text()?;
    mpi.attributes.borrow_mut().names.insert(object, name);
    Ok(())
}

pub fn get_name(
    mpi: Mpi,
    object: usize,
    name: Pointer<c_char>,
    length: Pointer<c_int>,
    owner: Owner,
) -> Outcome {
    let predefined = match (owner, object) {
        (Comm, COMM_NULL) => Some("MPI_COMM_NULL".into()),
        (Comm, COMM_WORLD) => Some("MPI_COMM_WORLD".into()),
        (Comm, COMM_SELF) => Some("MPI_COMM_SELF".into()),
        (Win, WIN_NULL) => Some("MPI_WIN_NULL".into()),
        (Comm | Win, _) => check(mpi, object, owner).map(|()| None)?,
        (Type, DATATYPE_NULL) => Some("MPI_DATATYPE_NULL".into()),
        (Type, _) => mpi.datatype(object)?.predefined_name(),
    };
    let given = mpi.attributes.borrow().names.get(&object).cloned();
    let text = given.or(predefined.map(String::into_bytes));
    length.set(name.set_text(text.unwrap_or_default(), MAX_OBJECT_NAME)?)
}
