//! How the ranks of one node hand long data to each other: its owner copies each piece into shared memory once, and
//! all the others copy it out.

use rmpi_transport::tuning::{SHM_MAX_PIECE_BYTES, shm_piece_bytes};

use super::Steps;
use crate::tuning::sharing_round_bytes;
use crate::{RawSpanMut, Result};

/// Gives each rank's `part`, which may be empty, to all the others of a team. This rank's is only read.
pub fn share(
    steps: &mut Steps,
    others: impl Iterator<Item = usize> + Clone,
    part: &dyn Fn(usize) -> RawSpanMut,
) -> Result<()> {
    let (me, cache) = (steps.place().0, steps.engine.fabric.cache());
    let longest = others
        .clone()
        .chain([me])
        .map(|rank| part(rank).len())
        .max()
        .unwrap_or(0);
    // Short pieces let receivers start early, unless they take turns on a core or are all sending.
    let can_start_early = !steps.engine.fabric.is_crowded() && !steps.envelope.is_exchange();
    let piece_bytes = if can_start_early {
        shm_piece_bytes(longest)
    } else {
        SHM_MAX_PIECE_BYTES
    };
    for round in (0..longest).step_by(sharing_round_bytes(cache)) {
        let end = longest.min(round + sharing_round_bytes(cache));
        let piece = |rank: usize, start: usize| {
            let part = part(rank);
            (start < part.len())
                .then(|| part.part(start..part.len().min(end).min(start + piece_bytes)))
        };
        for own in (round..end)
            .step_by(piece_bytes)
            .map_while(|start| piece(me, start))
        {
            steps.multicast(others.clone(), own.span())?;
        }
        for start in (round..end).step_by(piece_bytes) {
            for (peer, theirs) in others
                .clone()
                .filter_map(|peer| Some((peer, piece(peer, start)?)))
            {
                steps.recv(peer, theirs)?;
            }
        }
        steps.wait()?;
    }
    Ok(())
}
