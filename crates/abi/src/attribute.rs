//! Sets, deletes and copies the attributes of communicators and datatypes, with the program's callbacks.

use std::ffi::c_int;

use crate::buffer::Address;
use crate::call::Mpi;
use crate::callback::DeleteAttribute;
use crate::failure::{self, Outcome};
use crate::keyval::{Attribute, Keyval, Owner};

/// `MPI_COMM_DUP_FN` and its like, which stand for a function that keeps the value.
const DUP_FN: usize = 1;

pub fn set(mpi: Mpi, object: usize, key: c_int, value: Address, owner: Owner) -> Outcome {
    let keyval = mpi.attributes.borrow().keyval(key, owner)?;
    delete(mpi, object, key)?;
    let mut attributes = mpi.attributes.borrow_mut();
    attributes
        .of(object)
        .insert(key, Attribute { keyval, value });
    Ok(())
}

/// Deletes an attribute, if it is set. It stays if its callback fails.
pub fn delete(mpi: Mpi, object: usize, key: c_int) -> Outcome {
    let removed = mpi.attributes.borrow_mut().of(object).shift_remove(&key);
    let Some(attribute) = removed else {
        return Ok(());
    };
    let Keyval { delete, state, .. } = *attribute.keyval;
    let value = attribute.value;
    // SAFETY: the program gave it as a delete callback, which takes these arguments.
    let call = |delete: DeleteAttribute| unsafe { delete(object, key, value, state) };
    let code = mpi.call_back(|| delete.map_or(0, call));
    if code != 0 {
        mpi.attributes
            .borrow_mut()
            .of(object)
            .insert(key, attribute);
    }
    failure::of_callback(code, "an attribute's delete callback")
}

/// Deletes the attributes of an object that is being freed, the latest first, and then its name.
pub fn delete_all(mpi: Mpi, object: usize) -> Outcome {
    let latest = || Some(*mpi.attributes.borrow().by_object.get(&object)?.last()?.0);
    while let Some(key) = latest() {
        delete(mpi, object, key)?;
    }
    let mut attributes = mpi.attributes.borrow_mut();
    attributes.by_object.remove(&object);
    attributes.names.remove(&object);
    Ok(())
}

/// Gives the duplicate `new` the attributes that their callbacks copy from `old`.
pub fn copy_all(mpi: Mpi, old: usize, new: usize) -> Outcome {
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
    Ok(())
}
