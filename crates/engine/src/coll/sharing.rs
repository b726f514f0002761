//! How the ranks of one node hand long data to each other: its owner multicasts each piece, so that it is copied into
//! shared memory once, and all the others copy it out.

use rmpi_transport::{Payload, RawSpanMut};

use super::Steps;
use crate::error::Result;
use crate::tuning::{FLAT_RANKS, sharing_round_bytes};

/// Gives each rank's `part`, which may be empty, to all the others of a team. This rank's is only read.
pub fn share(
    steps: &mut Steps,
    others: impl Iterator<Item = usize> + Clone,
    part: &dyn Fn(usize) -> RawSpanMut,
) -> Result<()> {
    let me = steps.comm.rank();
    let parts = others.clone().chain([me]).map(part);
    let senders = parts.clone().filter(|part| !part.is_empty()).count();
    let (Some(longest), Some(neighbour)) = (
        parts.map(RawSpanMut::span).max_by_key(|part| part.len()),
        others.clone().next(),
    ) else {
        return Ok(());
    };
    // A piece must be one fragment, for its copy to be shared. The short fragments of an ordinary message let receivers
    // start early, which they cannot if they are all sending. And among many, each piece costs its sender many frames.
    let sample = if senders == 1 && others.clone().nth(FLAT_RANKS).is_none() {
        Payload::Contiguous(longest)
    } else {
        Payload::Multicast {
            bytes: longest,
            id: 0,
        }
    };
    let piece_bytes = steps.capabilities(neighbour, sample).fragment_bytes;
    let round_bytes = sharing_round_bytes(steps.topology().cache);
    for round in (0..longest.len()).step_by(round_bytes) {
        let end = longest.len().min(round + round_bytes);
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
        // A lone sender leaves the wait to its caller, whose transfers with other nodes go on meanwhile.
        if senders > 1 || part(me).is_empty() {
            steps.wait()?;
        }
    }
    Ok(())
}
