//! `libmpi.so.12`: MPICH's binary interface, as a translation onto `libmpi_abi.so.1`.
//!
//! An exported function translates its arguments, calls its namesake in `abi.rs`, and translates the results. All but those
//! of `own.txt` are generated. The modules that `own.txt` names return the standard ABI's error codes.

mod abi;
mod argument;
mod attribute;
mod datatype;
mod errhandler;
mod extension;
mod generalized;
mod kind;
mod operation;
mod pointer;
mod status;

#[allow(non_snake_case, unused_variables, clippy::all)]
mod exports {
    use std::ffi::{c_char, c_int};

    use crate::argument::{Array, Single, parts};
    use crate::attribute::{self, CopyFunction, CopyProxy, DeleteFunction, DeleteProxy};
    use crate::errhandler::{self, Errhandler, Handler, HandlerProxy, StatefulHandler};
    use crate::generalized::{self, Callback};
    use crate::kind::*;
    use crate::operation::{
        self, Destructor, LargeOperator, Operator, OperatorProxy, StatefulOperator,
    };
    use crate::pointer::{Address, Pointer};
    use crate::status::{self, OneStatus, Status, Statuses};
    use crate::{abi, datatype, extension};

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}
