//! Attributes. Their callbacks take MPICH's handles, and a value reads differently in C than in the Fortran that set it.
//! So the values are kept here, and the standard ABI's library is given only a number for each.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::abi;
use crate::argument::Single;
use crate::kind::{Comm, Datatype, ErrorCode, Flavor, Key, Kind, Model, Rank, Win};
use crate::pointer::{Address, Pointer};

pub type CopyFunction = Option<
    unsafe extern "C-unwind" fn(c_int, c_int, Address, Address, &mut Address, &mut c_int) -> c_int,
>;
pub type DeleteFunction =
    Option<unsafe extern "C-unwind" fn(c_int, c_int, Address, Address) -> c_int>;
/// The Fortran and C++ bindings call the program's functions through these, which also take the value's form.
pub type CopyProxy = unsafe extern "C-unwind" fn(
    CopyFunction,
    c_int,
    c_int,
    Address,
    c_int,
    Address,
    &mut Address,
    &mut c_int,
) -> c_int;
pub type DeleteProxy =
    unsafe extern "C-unwind" fn(DeleteFunction, c_int, c_int, c_int, Address, Address) -> c_int;

/// The form of a value in C. In Fortran's forms it is an integer, and C sees a pointer to that.
const POINTER: c_int = 0;

// The standard ABI's keys.
const IO: c_int = 502;
const HOST: c_int = 503;
const LASTUSEDCODE: c_int = 506;
const WIN_BASE: c_int = 601;
const WIN_SIZE: c_int = 603;
const WIN_CREATE_FLAVOR: c_int = 604;
const WIN_MODEL: c_int = 605;
const LAST_PREDEFINED: c_int = 0xfff;

struct Keyval {
    copy: CopyFunction,
    delete: DeleteFunction,
    state: Address,
    proxies: OnceLock<(CopyProxy, DeleteProxy)>,
}

struct Attribute {
    keyval: Arc<Keyval>,
    value: Address,
    form: c_int,
}

impl Attribute {
    fn seen_as(&self, form: c_int) -> Address {
        match (self.form, form) {
            (1.., POINTER) => (&raw const self.value).expose_provenance() as Address,
            _ => self.value,
        }
    }
}

struct Tables {
    keyvals: BTreeMap<c_int, Arc<Keyval>>,
    attributes: BTreeMap<Address, Arc<Attribute>>,
    /// No number is given out twice.
    attributes_made: Address,
}

/// No callback runs under this lock.
fn tables() -> MutexGuard<'static, Tables> {
    static TABLES: Mutex<Tables> = Mutex::new(Tables {
        keyvals: BTreeMap::new(),
        attributes: BTreeMap::new(),
        attributes_made: 0,
    });
    TABLES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn add(attribute: Attribute) -> Address {
    let mut tables = tables();
    tables.attributes_made += 1;
    let number = tables.attributes_made;
    tables.attributes.insert(number, Arc::new(attribute));
    number
}

fn find(number: Address) -> Option<Arc<Attribute>> {
    tables().attributes.get(&number).cloned()
}

/// A kind of object that has attributes, with the standard ABI's functions for them.
pub trait Owner: Kind<Mpich = c_int, Abi = usize> {
    const CREATE_KEYVAL: fn(Address, Address, Pointer<c_int>, Address) -> c_int;
    const FREE_KEYVAL: fn(Pointer<c_int>) -> c_int;
    const SET: fn(usize, c_int, Address) -> c_int;
    const GET: fn(usize, c_int, Address, Pointer<c_int>) -> c_int;
}

macro_rules! owner {
    ($kind:ty: $create:ident, $free:ident, $set:ident, $get:ident) => {
        impl Owner for $kind {
            const CREATE_KEYVAL: fn(Address, Address, Pointer<c_int>, Address) -> c_int =
                abi::$create;
            const FREE_KEYVAL: fn(Pointer<c_int>) -> c_int = abi::$free;
            const SET: fn(usize, c_int, Address) -> c_int = abi::$set;
            const GET: fn(usize, c_int, Address, Pointer<c_int>) -> c_int = abi::$get;
        }
    };
}
owner!(Comm: Comm_create_keyval, Comm_free_keyval, Comm_set_attr, Comm_get_attr);
owner!(Datatype: Type_create_keyval, Type_free_keyval, Type_set_attr, Type_get_attr);
owner!(Win: Win_create_keyval, Win_free_keyval, Win_set_attr, Win_get_attr);

pub fn create_keyval<O: Owner>(
    copy: CopyFunction,
    delete: DeleteFunction,
    key: Pointer<c_int>,
    state: Address,
) -> c_int {
    let callbacks = [on_copy::<O> as *const (), on_delete::<O> as *const ()];
    let code = O::CREATE_KEYVAL(callbacks[0] as Address, callbacks[1] as Address, key, 0);
    if let (0, Some(key)) = (code, key.get()) {
        let keyval = Keyval {
            copy,
            delete,
            state,
            proxies: OnceLock::new(),
        };
        tables().keyvals.insert(key, Arc::new(keyval));
    }
    code
}

pub fn keyval_set_proxy(key: c_int, copy: CopyProxy, delete: DeleteProxy) -> c_int {
    if let Some(keyval) = tables().keyvals.get(&key) {
        keyval.proxies.get_or_init(|| (copy, delete));
    }
    0
}

pub fn free_keyval<O: Owner>(key: Pointer<c_int>) -> c_int {
    let freed = key.get();
    let code = O::FREE_KEYVAL(Single::<Key>::changed(key).pointer());
    if let (0, Some(freed)) = (code, freed) {
        tables().keyvals.remove(&freed);
    }
    code
}

pub fn set<O: Owner>(object: c_int, key: c_int, value: Address) -> c_int {
    set_as::<O>(object, key, value, POINTER)
}

pub fn set_as<O: Owner>(object: c_int, key: c_int, value: Address, form: c_int) -> c_int {
    let keyval = tables().keyvals.get(&key).cloned();
    // Without a keyval the call fails.
    let number = keyval.map_or(0, |keyval| {
        add(Attribute {
            keyval,
            value,
            form,
        })
    });
    let code = O::SET(O::to_abi(object), Key::to_abi(key), number);
    if code != 0 {
        tables().attributes.remove(&number);
    }
    code
}

pub fn get<O: Owner>(
    object: c_int,
    key: c_int,
    value: Pointer<Address>,
    flag: Pointer<c_int>,
) -> c_int {
    get_as::<O>(object, key, value, flag, POINTER)
}

pub fn get_as<O: Owner>(
    object: c_int,
    key: c_int,
    value: Pointer<Address>,
    flag: Pointer<c_int>,
    form: c_int,
) -> c_int {
    // Fortran's predefined keys are one more than C's.
    let is_fortran_key = key > LAST_PREDEFINED && Key::to_abi(key - 1) != key - 1 && key % 2 == 0;
    let key = Key::to_abi(key - c_int::from(is_fortran_key));
    let mut found = [0];
    let code = O::GET(
        O::to_abi(object),
        key,
        value.replaced_by(&mut found).address(),
        flag,
    );
    if code != 0 || flag.get() == Some(0) {
        return code;
    }
    if key <= LAST_PREDEFINED {
        value.set(predefined(key, found[0], is_fortran_key || form != POINTER));
    } else if let Some(attribute) = find(found[0]) {
        value.set(attribute.seen_as(form));
    }
    0
}

/// Translates what the standard ABI has `found` for `key`. C gets a pointer to each number, and Fortran the number.
fn predefined(key: c_int, found: Address, is_for_fortran: bool) -> Address {
    /// Relaxed is enough, since it publishes nothing.
    static LAST_USED_CODE: AtomicI32 = AtomicI32::new(0);
    /// Ranks, flavours and models are among these.
    static SMALL_NUMBERS: [c_int; 7] = [-2, -1, 0, 1, 2, 3, 4];
    let small = |number: c_int| &raw const SMALL_NUMBERS[(number - SMALL_NUMBERS[0]) as usize];
    let read = |address: Address| Pointer::<c_int>::from(address).get().unwrap_or(0);
    let translated = match key {
        WIN_BASE => return found,
        WIN_SIZE if is_for_fortran => return Pointer::from(found).get().unwrap_or(0),
        IO | HOST => small(Rank::to_mpich(read(found))) as Address,
        WIN_CREATE_FLAVOR => small(Flavor::to_mpich(read(found))) as Address,
        WIN_MODEL => small(Model::to_mpich(read(found))) as Address,
        LASTUSEDCODE => {
            LAST_USED_CODE.store(ErrorCode::to_mpich(read(found)), Relaxed);
            LAST_USED_CODE.as_ptr() as Address
        }
        _ => found,
    };
    match is_for_fortran {
        true => read(translated) as Address,
        false => translated,
    }
}

extern "C-unwind" fn on_copy<O: Owner>(
    object: usize,
    key: c_int,
    _state: Address,
    number: Address,
    new_number: &mut Address,
    is_kept: &mut c_int,
) -> c_int {
    let Some(old) = find(number) else { return 0 };
    let Keyval { copy, state, .. } = *old.keyval;
    let object = O::to_mpich(object);
    let mut value = 0;
    // SAFETY: the program gave the function as a copy callback, and a binding gave the proxy for it.
    let code = unsafe {
        match (copy, old.keyval.proxies.get()) {
            (None, _) => 0,
            (_, Some((proxy, _))) => proxy(
                copy, object, key, state, old.form, old.value, &mut value, is_kept,
            ),
            (Some(copy), None) => copy(
                object,
                key,
                state,
                old.seen_as(POINTER),
                &mut value,
                is_kept,
            ),
        }
    };
    if code == 0 && *is_kept != 0 {
        *new_number = add(Attribute {
            keyval: old.keyval.clone(),
            // C's `MPI_COMM_DUP_FN` has copied the pointer to a Fortran value, which must outlive the original.
            value: if value == old.seen_as(POINTER) {
                old.value
            } else {
                value
            },
            form: old.form,
        });
    }
    ErrorCode::to_abi(code)
}

extern "C-unwind" fn on_delete<O: Owner>(
    object: usize,
    key: c_int,
    number: Address,
    _state: Address,
) -> c_int {
    let Some(old) = find(number) else { return 0 };
    let Keyval { delete, state, .. } = *old.keyval;
    let object = O::to_mpich(object);
    // SAFETY: the program gave the function as a delete callback, and a binding gave the proxy for it.
    let code = unsafe {
        match (delete, old.keyval.proxies.get()) {
            (None, _) => 0,
            (_, Some((_, proxy))) => proxy(delete, object, key, old.form, old.value, state),
            (Some(delete), None) => delete(object, key, old.seen_as(POINTER), state),
        }
    };
    if code == 0 {
        tables().attributes.remove(&number);
    }
    ErrorCode::to_abi(code)
}

/// What MPICH's header makes of `MPI_COMM_DUP_FN` and its like.
pub fn dup_fn(
    _object: c_int,
    _key: c_int,
    _state: Address,
    value: Address,
    copy: Pointer<Address>,
    flag: Pointer<c_int>,
) -> c_int {
    copy.set(value);
    flag.set(1);
    0
}
