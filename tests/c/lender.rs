//! Sums the ranks of each half of the world through `library.c`, between calls of its own.

use std::ffi::c_int;

#[link(name = "sum")]
unsafe extern "C" {
    fn sum_and_world_size(comm: mpi_abi::MPI_Comm, number: c_int, size: &mut c_int) -> c_int;
}

fn main() -> rmpi::Result<()> {
    rmpi::run(|world| {
        let half = world.split(world.rank() as u32 % 2, 0)?;
        let lent = mpi_abi::lend(&half)?;
        let mut size = 0;
        // SAFETY: the communicator is good while `lent` lives.
        let sum = unsafe { sum_and_world_size(lent.raw(), world.rank() as c_int, &mut size) };
        println!("{sum} of {size}");
        world.barrier()
    })
}
