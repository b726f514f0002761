//! The conformance suite. The same seeded checks run on threads, and through the launcher on every transport.
//!
//! Every rank draws the same random numbers, so each can work out what all the others send.

mod collectives;
mod giving_up;
pub mod in_node;
pub mod long_messages;
pub mod lost_pages;
mod point;
pub mod random_program;
pub mod rdma;
pub mod threads;
pub mod windows;

use fastrand::Rng;
use rmpi::{Comm, Result};

/// Runs every check with messages of up to `max_bytes`.
pub fn conformance(world: &Comm, seed: u64, max_bytes: usize) -> Result<()> {
    let random = &mut Rng::with_seed(seed);
    point::every_size_arrives(world, max_bytes)?;
    point::matching_follows_the_model(world, random, max_bytes)?;
    point::errors_consume_their_message(world, max_bytes)?;
    giving_up::receives_lose_nothing(world, random, max_bytes)?;
    collectives::all_match_their_references(world, random, max_bytes)?;
    // The other way round, and with the nodes mixed up.
    let shuffled = world.split(
        u32::from(world.rank() % 3 == 1),
        usize::MAX - world.rank() % 2 * 100 - world.rank(),
    )?;
    collectives::all_match_their_references(&shuffled, random, max_bytes / 16)?;
    // The longer window may be beyond the lock limit.
    for (comm, bytes) in [
        (world, max_bytes),
        (world, max_bytes / 16),
        (&shuffled, 4096),
    ] {
        windows::accesses_follow_the_model(comm, &mut Rng::with_seed(seed + bytes as u64), bytes)?;
    }
    windows::counters_and_tables_are_shared(world, max_bytes)?;
    collectives::sums_have_the_bits_of_one_tree(world, seed, max_bytes)
}

/// `len` numbers that differ for each `key`.
pub fn numbers(key: usize, len: usize) -> Vec<u64> {
    (0..len as u64)
        .map(|index| (index + ((key as u64) << 32) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
        .collect()
}
