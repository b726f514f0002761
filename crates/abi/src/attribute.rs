//! Sets, deletes and copies the attributes of communicators, datatypes and windows, with the program's callbacks.

use std::ffi::c_int;

use scopeguard::{ScopeGuard, guard};

use crate::buffer::Address;
use crate::call::Mpi;
use crate::callback::DeleteAttribute;
use crate::failure::{self, Outcome};
use crate::keyval::{Attribute, Keyval, Owner};
use crate::pointer::Pointer;

/// `MPI_COMM_DUP_FN` and its like, which stand for a function that keeps the value.
const DUP_FN: usize = 1;

pub fn set(mpi: Mpi, object: usize, key: c_int, value: Address, owner: Owner) -> Outcome {
    let keyval = mpi.attributes.borrow().keyval(key, owner)?;
    // Another thread may set it again while a callback runs.
    while mpi.attributes.borrow_mut().of(object).contains_key(&key) {
        delete(mpi, object, key)?;
    }
    let mut attributes = mpi.attributes.borrow_mut();
    attributes
        .of(object)
        .insert(key, Attribute { keyval, value });
    Ok(())
}

/// Deletes an attribute, if it is set. It stays if its callback fails or throws.
pub fn delete(mpi: Mpi, object: usize, key: c_int) -> Outcome {
    let removed = mpi.attributes.borrow_mut().of(object).shift_remove(&key);
    let Some(attribute) = removed else {
        return Ok(());
    };
    let Keyval { delete, state, .. } = *attribute.keyval;
    let value = attribute.value;
    // SAFETY: the program gave it as a delete callback, which takes these arguments.
    let call = |delete: DeleteAttribute| unsafe { delete(object, key, value, state) };
    let restore = guard(attribute, |attribute| {
        mpi.attributes
            .borrow_mut()
            .of(object)
            .insert(key, attribute);
    });
    let code = delete.map_or(0, |delete| mpi.call_back(|| call(delete)));
    failure::of_callback(code, "an attribute's delete callback")?;
    ScopeGuard::into_inner(restore);
    Ok(())
}

/// Deletes the attributes of an object that is being freed, the latest first.
pub fn delete_all(mpi: Mpi, object: usize) -> Outcome {
    let latest = || Some(*mpi.attributes.borrow().by_object.get(&object)?.last()?.0);
    while let Some(key) = latest() {
        delete(mpi, object, key)?;
    }
    Ok(())
}

/// Gives the duplicate in `made` the attributes that their callbacks copy from `old`. If one fails or throws, the
/// duplicate is given to `free`.
pub fn copy_all(
    mpi: Mpi,
    old: usize,
    made: Pointer<usize>,
    free: fn(Mpi, Pointer<usize>) -> Outcome,
) -> Outcome {
    let new = made.get()?;
    let undo = guard(made, |made| _ = free(mpi, made));
    let originals = mpi.attributes.borrow().by_object.get(&old).cloned();
    for (key, Attribute { keyval, value }) in originals.into_iter().flatten() {
        let Keyval { copy, state, .. } = *keyval;
        let mut copied = value;
        let mut is_kept = c_int::from(copy.is_some());
        if let Some(copy) = copy.filter(|&copy| copy as usize != DUP_FN) {
            is_kept = 0;
            // SAFETY: the program gave it as a copy callback, which takes these arguments.
            let call = || unsafe { copy(old, key, state, value, &mut copied, &mut is_kept) };
            failure::of_callback(mpi.call_back(call), "an attribute's copy callback")?;
        }
        if is_kept != 0 {
            let value = copied;
            let mut attributes = mpi.attributes.borrow_mut();
            attributes.of(new).insert(key, Attribute { keyval, value });
        }
    }
    ScopeGuard::into_inner(undo);
    Ok(())
}
