//! Hands a Rust program's communicator to a C library, in the same job.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use rmpi::{Access, Comm, Error, Result};
use rmpi_engine::Predefined;

use crate::api::{communicator, environment};
use crate::constants::THREAD_MULTIPLE;
use crate::entry;
use crate::failure::Class;
use crate::identity::PROCESS;
use crate::pointer::Pointer;

/// A communicator as C has it.
#[allow(non_camel_case_types, reason = "it is the standard's name")]
pub type MPI_Comm = *mut c_void;

/// A communicator that C code may use until this is dropped. [`lend`] makes one.
#[derive(Debug)]
pub struct Lent(usize);

/// Makes a duplicate of `comm` for a C library that the program links, and that was built with `rmpicc`. Collective.
///
/// From the first call on, MPI counts as initialized, with `MPI_THREAD_MULTIPLE`. `MPI_COMM_WORLD` has all ranks of the job.
/// A process can lend for only one rank, so this does not work for several under [`rmpi::local`].
///
/// ```
/// unsafe extern "C" {
///     fn MPI_Barrier(comm: mpi_abi::MPI_Comm) -> std::ffi::c_int;
/// }
///
/// rmpi::run(|world| {
///     let lent = mpi_abi::lend(world)?;
///     // SAFETY: the communicator is good while `lent` lives.
///     assert_eq!(unsafe { MPI_Barrier(lent.raw()) }, 0);
///     Ok::<(), rmpi::Error>(())
/// })?;
/// # Ok::<(), rmpi::Error>(())
/// ```
#[track_caller]
pub fn lend(comm: &Comm<impl Access>) -> Result<Lent> {
    static TURN: Mutex<()> = Mutex::new(());
    let (sharer, inner) = comm.for_lending()?;
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let mut handle = 0;
    let installed = match PROCESS.get() {
        Some(_) => Ok(()),
        None => environment::install(
            (*sharer).clone(),
            Some(sharer),
            THREAD_MULTIPLE,
            Predefined::SecondWorld,
        ),
    };
    let registered = installed.and_then(|()| {
        entry::shared("lend", |mpi| {
            if !inner.is_beside(&mpi.world.inner) {
                return Err(Class::Comm.because(
                    "this process has lent for another rank; start the ranks with rmpirun",
                ));
            }
            handle = communicator::register(mpi, mpi.world.child(inner, None));
            Ok(())
        })
    });
    registered.map_err(|failure| Error::other(format!("lend: {}", failure.0.message)))?;
    Ok(Lent(handle))
}

impl Lent {
    /// The handle for C.
    pub fn raw(&self) -> MPI_Comm {
        std::ptr::without_provenance_mut(self.0)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // It fails only if C code has freed the communicator, or one of its attributes' callbacks has.
        let _ = entry::shared("lend", |mpi| {
            Pointer::lend(&mut self.0, |comm| communicator::comm_free(mpi, comm))
        });
    }
}
