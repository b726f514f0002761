//! What a program attaches to communicators and datatypes: attributes and names. Both are kept by the object's handle.

use std::ffi::c_int;
use std::rc::Rc;

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use crate::buffer::Address;
use crate::call::Mpi;
use crate::callback::{CopyAttribute, DeleteAttribute};
use crate::failure::{self, Class, Outcome};

/// `MPI_COMM_DUP_FN` and its like, which stand for a function that keeps the value.
const DUP_FN: usize = 1;
/// The standard's keys lie below this.
const FIRST_KEY: c_int = 0x1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Comm,
    Type,
}

pub struct Keyval {
    pub owner: Owner,
    pub copy: Option<CopyAttribute>,
    pub delete: Option<DeleteAttribute>,
    pub state: Address,
}

/// It keeps its keyval, which the program may free first.
#[derive(Clone)]
struct Attribute {
    keyval: Rc<Keyval>,
    value: Address,
}

#[derive(Default)]
pub struct Attributes {
    keyvals: FxHashMap<c_int, Rc<Keyval>>,
    /// No key is used again, since attributes may outlive it.
    keys_made: c_int,
    /// In the order in which they were set.
    by_object: FxHashMap<usize, IndexMap<c_int, Attribute>>,
    pub names: FxHashMap<usize, Vec<u8>>,
}

impl Attributes {
    pub fn add_keyval(&mut self, keyval: Keyval) -> Outcome<c_int> {
        let key = FIRST_KEY.checked_add(self.keys_made);
        let key = key.ok_or_else(|| Class::Keyval.because("all keys have been used"))?;
        self.keys_made += 1;
        self.keyvals.insert(key, Rc::new(keyval));
        Ok(key)
    }

    pub fn free_keyval(&mut self, key: c_int, owner: Owner) -> Outcome {
        self.keyval(key, owner)?;
        self.keyvals.remove(&key);
        Ok(())
    }

    fn keyval(&self, key: c_int, owner: Owner) -> Outcome<Rc<Keyval>> {
        let keyval = self.keyvals.get(&key).filter(|it| it.owner == owner);
        keyval.cloned().ok_or_else(|| {
            Class::Keyval.because(format_args!(
                "{key} is no key that the program has made for this kind of object"
            ))
        })
    }

    fn find(&self, object: usize, key: c_int) -> Option<&Attribute> {
        self.by_object.get(&object)?.get(&key)
    }

    pub fn get(&self, object: usize, key: c_int, owner: Owner) -> Outcome<Option<Address>> {
        match self.find(object, key) {
            Some(attribute) => Ok(Some(attribute.value)),
            None => self.keyval(key, owner).map(|_| None),
        }
    }

    fn of(&mut self, object: usize) -> &mut IndexMap<c_int, Attribute> {
        self.by_object.entry(object).or_default()
    }
}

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
