//! Lookups in a large table, of which each node holds one copy however many ranks it has. A counter deals out the queries.

use rmpi::{Result, op::Sum};

const ENTRIES: usize = 8 << 20;
const QUERIES: u64 = 1_000_000;
const BATCH: u64 = 10_000;

fn main() -> Result<()> {
    rmpi::run(|world| {
        // Only rank 0 runs the closure. A real program would read a file into the table.
        let squares = world.broadcast_per_node(0, ENTRIES, |table: &mut [u64]| {
            table
                .iter_mut()
                .zip(0..)
                .for_each(|(entry, root)| *entry = root * root);
            Ok(())
        })?;

        let (next_query, mut found) = (world.counter()?, 0);
        while let first @ ..QUERIES = next_query.fetch_add(BATCH)? {
            found += (first..first + BATCH)
                .filter(|query| squares.binary_search(query).is_ok())
                .count();
        }
        let found = world.allreduce_one(found, Sum)?;
        if world.rank() == 0 {
            println!("{found} squares below {QUERIES}");
        }
        Ok(())
    })
}
