//! Stops a program that was built with another MPI. It cannot join, so each rank would run as a job of its own.
//!
//! Many programs load an MPI library and never use it, so what counts is the call of `MPI_Init`. MPICH and its relatives
//! then write to `PMI_FD`, which is the rank's connection to its agent. Open MPI looks for the components that its
//! variables name. Any other MPI shows only in the program's file.

use std::fs::File;
use std::os::fd::RawFd;
use std::path::Path;

use elf::{ElfStream, abi::DT_NEEDED, endian::AnyEndian};
use rmpi_control::bootstrap_server::other_mpi;

use super::mpich;
use super::spawn::Located;
use crate::protocol::Program;

/// How the names of MPI libraries begin.
const LIBRARIES: [&str; 4] = ["libmpi.", "libmpi_", "libmpi-", "libmpich"];
/// rmpi's library has this name, and so has that of any other MPI with the standard ABI.
const STANDARD_ABI: &str = "libmpi_abi";
/// Open MPI's `MPI_Init` fails for want of a component of this name, and prints the name. A comma would end it.
const MISSING_COMPONENT: &str = "none: rmpirun cannot start a program of Open MPI as a rank. \
    Build it with rmpicc or start it with Open MPI's mpirun. To run it outside the job unset OMPI_MCA_allocator.";

/// The variables with which another MPI's `MPI_Init` fails. `bootstrap` is the rank's connection to its agent.
pub fn variables(bootstrap: RawFd) -> [(&'static str, String); 2] {
    [
        ("PMI_FD", bootstrap.to_string()),
        ("OMPI_MCA_allocator", MISSING_COMPONENT.into()),
    ]
}

/// The failure of a rank that has exited without joining, if its program calls another MPI's `MPI_Init`.
pub fn examine(located: &Located, program: &Program) -> Option<String> {
    let mut library = library_of(&located.file);
    if located.file.ends_with("env") {
        let mut words = program.arguments.iter().map(|it| located.wdir.join(it));
        library = library_of(&words.find(|path| path.is_file())?);
    }
    let library = library.filter(|name| !mpich::is_translated(name));
    Some(other_mpi(Some(&library?)))
}

/// The name of another MPI's library, if the executable at `path` needs one for its `MPI_Init`.
fn library_of(path: &Path) -> Option<String> {
    let mut executable = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    let entries = executable.dynamic().ok()??.into_iter();
    let offsets: Vec<u64> = entries
        .filter(|entry| entry.d_tag == DT_NEEDED)
        .map(|entry| entry.d_val())
        .collect();
    let (symbols, strings) = executable.dynamic_symbol_table().ok()??;
    let string = |offset: u64| strings.get(offset as usize).ok();
    let mut symbols = symbols.iter().filter_map(|it| string(it.st_name.into()));
    // Fortran's names are in lower case.
    symbols.find(|name| {
        [
            "MPI_Init",
            "MPI_Init_thread",
            "mpi_init_",
            "mpi_init_thread_",
        ]
        .contains(name)
    })?;
    let is_mpi = |name: &str| LIBRARIES.iter().any(|start| name.starts_with(start));
    let mut names = offsets.into_iter().filter_map(string);
    names
        .find(|name| is_mpi(name) && !name.starts_with(STANDARD_ABI))
        .map(Into::into)
}
