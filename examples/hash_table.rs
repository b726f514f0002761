//! A hash table that is spread over all ranks. Any rank inserts and looks up with no help from a slot's owner. It counts how
//! often each word occurs, where a word is a number.

use rmpi::{Epoch, Result, op::Sum};

const SLOTS_PER_RANK: usize = 4096;
const WORDS: u64 = 1000;
/// The key of a free slot, since a window starts as zeros.
const FREE: u64 = 0;

/// Finds the slot of `key`, or claims a free one. Gives its rank, and the offset of the count that follows the key.
fn slot_of(table: &Epoch<u64>, ranks: usize, key: u64) -> Result<(usize, usize)> {
    let slots = ranks * SLOTS_PER_RANK;
    let first = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
    for slot in (first..first + slots).map(|it| it % slots) {
        let (rank, offset) = (slot / SLOTS_PER_RANK, 2 * (slot % SLOTS_PER_RANK));
        // Of two ranks that want one free slot, only the first finds it free.
        let found = table.at(rank).compare_exchange(offset, FREE, key)?;
        if found == FREE || found == key {
            return Ok((rank, offset + 1));
        }
    }
    Err(rmpi::Error::other("the table is full"))
}

fn main() -> Result<()> {
    rmpi::run(|world| {
        let mut table = world.window::<u64>(2 * SLOTS_PER_RANK)?;
        table.epoch(|table| {
            for word in 1..=WORDS {
                let (rank, count) = slot_of(table, world.size(), word)?;
                table.at(rank).accumulate(count, &[1], Sum)?;
            }
            Ok(())
        })?;

        // Between epochs, a rank's own slots are an ordinary slice.
        let slots = table.local_mut()?.chunks(2);
        let complete = slots.filter(|slot| slot[1] == world.size() as u64).count();
        let complete = world.allreduce_one(complete, Sum)?;
        if world.rank() == 0 {
            println!("{complete} words were counted once by each rank");
        }
        Ok(())
    })
}
