//! The table of keyvals, attributes and names. The last two are kept by their object's handle.

use std::ffi::c_int;
use std::rc::Rc;

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use crate::buffer::Address;
use crate::callback::{CopyAttribute, DeleteAttribute};
use crate::failure::{Class, Outcome};

/// The standard's keys lie below this.
const FIRST_KEY: c_int = 0x1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Comm,
    Type,
    Win,
}

pub struct Keyval {
    pub owner: Owner,
    pub copy: Option<CopyAttribute>,
    pub delete: Option<DeleteAttribute>,
    pub state: Address,
}

/// It keeps its keyval, which the program may free first.
#[derive(Clone)]
pub struct Attribute {
    pub keyval: Rc<Keyval>,
    pub value: Address,
}

#[derive(Default)]
pub struct Attributes {
    keyvals: FxHashMap<c_int, Rc<Keyval>>,
    /// No key is used again, since attributes may outlive it.
    keys_made: c_int,
    /// In the order in which they were set.
    pub by_object: FxHashMap<usize, IndexMap<c_int, Attribute>>,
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

    pub fn keyval(&self, key: c_int, owner: Owner) -> Outcome<Rc<Keyval>> {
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

    /// Leaves nothing for the next object that gets this handle.
    pub fn forget(&mut self, object: usize) {
        self.by_object.remove(&object);
        self.names.remove(&object);
    }

    pub fn of(&mut self, object: usize) -> &mut IndexMap<c_int, Attribute> {
        self.by_object.entry(object).or_default()
    }
}
