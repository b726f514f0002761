//! The program's reduction operations, which must be given MPICH's handle of the datatype.

use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::{Arc, OnceLock, Weak};

use crate::abi;
use crate::argument::Single;
use crate::kind::{Datatype, Kind, Op};
use crate::pointer::{Address, Pointer};

pub type Operator = Option<unsafe extern "C-unwind" fn(Address, Address, &mut c_int, &mut c_int)>;
pub type LargeOperator =
    Option<unsafe extern "C-unwind" fn(Address, Address, &mut i64, &mut c_int)>;
pub type StatefulOperator =
    Option<unsafe extern "C-unwind" fn(Address, Address, i64, c_int, Address)>;
pub type Destructor = Option<unsafe extern "C" fn(Address)>;
/// The C++ bindings call the program's function through this.
pub type OperatorProxy = unsafe extern "C-unwind" fn(Address, Address, c_int, c_int, Operator);

enum Operation {
    Ordinary(Operator, OnceLock<OperatorProxy>),
    Large(LargeOperator),
    WithState(StatefulOperator, Address, Destructor),
}

impl Drop for Operation {
    fn drop(&mut self) {
        if let Self::WithState(_, state, Some(destroy)) = *self {
            // SAFETY: the two were given together, and this is the last use of the state.
            unsafe { destroy(state) }
        }
    }
}

thread_local! {
    /// The bindings set a proxy right after they have made its operation.
    static LATEST: RefCell<Weak<Operation>> = RefCell::default();
}

pub fn op_create(function: Operator, commutes: c_int, op: Pointer<c_int>) -> c_int {
    let operation = function.map(|_| Operation::Ordinary(function, OnceLock::new()));
    create(operation, commutes, op)
}

pub fn op_create_c(function: LargeOperator, commutes: c_int, op: Pointer<c_int>) -> c_int {
    create(function.map(|_| Operation::Large(function)), commutes, op)
}

pub fn op_create_x(
    function: StatefulOperator,
    destroy: Destructor,
    commutes: c_int,
    state: Address,
    op: Pointer<c_int>,
) -> c_int {
    let operation = function.map(|_| Operation::WithState(function, state, destroy));
    create(operation, commutes, op)
}

pub fn op_set_cxx(_op: c_int, proxy: OperatorProxy) -> c_int {
    if let Some(Operation::Ordinary(_, slot)) = LATEST.take().upgrade().as_deref() {
        slot.get_or_init(|| proxy);
    }
    0
}

fn create(operation: Option<Operation>, commutes: c_int, op: Pointer<c_int>) -> c_int {
    let mut op = Single::<Op>::output(op);
    let Some(operation) = operation.map(Arc::new) else {
        // This raises the error for a missing function.
        return abi::Op_create(0, commutes, op.pointer());
    };
    // A thread that is ending has no thread-local storage left.
    let _ = LATEST.try_with(|latest| latest.replace(Arc::downgrade(&operation)));
    abi::create_op(
        reduce as *const () as Address,
        Arc::into_raw(operation) as Address,
        destroy as *const () as Address,
        commutes,
        op.pointer(),
    )
}

/// The standard ABI's library splits a reduction so that `count` fits an int.
extern "C-unwind" fn reduce(
    left: Address,
    right: Address,
    mut count: i64,
    datatype: usize,
    operation: &Operation,
) {
    let mut datatype = Datatype::to_mpich(datatype);
    // SAFETY: the program gave the function as an operation of that form, and a binding gave the proxy for it.
    unsafe {
        match *operation {
            Operation::Ordinary(Some(function), ref proxy) => match proxy.get() {
                Some(proxy) => proxy(left, right, count as c_int, datatype, Some(function)),
                None => function(left, right, &mut (count as c_int), &mut datatype),
            },
            Operation::Large(Some(function)) => function(left, right, &mut count, &mut datatype),
            Operation::WithState(Some(function), state, _) => {
                function(left, right, count, datatype, state)
            }
            _ => {}
        }
    }
}

/// # Safety
/// Only for the last use of the state that [`create`] has given away.
unsafe extern "C" fn destroy(operation: *const Operation) {
    // SAFETY: the caller's.
    drop(unsafe { Arc::from_raw(operation) });
}
