//! Handles that the program has freed, but that a callback may still be given.
//!
//! An operation gets the datatype of its reduction, and an error handler the communicator of its request. A persistent
//! collective passes its handles again at each start. Until then
//! such a handle stays in its table, so it can be asked about, and no new object takes it.

use std::rc::Rc;
use std::sync::Arc;

use crate::communicator::Comm;
use crate::datatype::Type;
use crate::identity::Identity;
use crate::state::{Retired, State};

impl State {
    pub fn is_retired(&self, handle: usize) -> bool {
        self.retired.borrow().handles.contains(&handle)
    }

    /// Frees the handle of a communicator, a datatype or an operation, now or once it is out of use.
    pub fn retire(&self, handle: usize) {
        let Retired { handles, survivors } = &mut *self.retired.borrow_mut();
        if !self.release(handle) {
            handles.insert(handle);
        }
        // A sweep waits until the set has doubled, so that it looks at two handles for each new one.
        if handles.len() > 2 * *survivors {
            handles.retain(|&handle| !self.release(handle));
            *survivors = handles.len();
        }
    }

    /// Takes a handle from its table, unless it is in use, and says whether it has.
    fn release(&self, handle: usize) -> bool {
        // The identity belongs to the communicator, to the list by handle, and to any error on its way to the handler.
        let comm_is_used = |comm: &mut Rc<Comm>| {
            Rc::strong_count(comm) > 1 || Arc::strong_count(&comm.identity) > 2
        };
        let type_is_used = |datatype: &mut Rc<Type>| Rc::strong_count(&datatype.borrowers) > 1;
        let is_used = self.comms.with(handle, comm_is_used);
        let is_used = is_used.or_else(|| self.types.with(handle, type_is_used));
        if is_used.or_else(|| {
            self.ops
                .with(handle, |op| Rc::strong_count(&op.borrowers) > 1)
        }) == Some(true)
        {
            return false;
        }
        if self.comms.remove(handle).is_some() {
            Identity::withdraw(handle);
        }
        self.types.remove(handle);
        self.ops.remove(handle);
        self.attributes.borrow_mut().forget(handle);
        true
    }
}
