//! What the ranks of one node do among themselves on their [shared areas](super::areas), where a byte is copied in once and
//! out once. That is a whole collective, or the node's part of one. Long reductions are in [`super::slices`].

use std::ops::Range;

use rmpi_transport::Area;

use super::{Contribution, Steps, tree};
use crate::error::Result;
use crate::layout::{RecvBuffer, SendBuffer};
use crate::tuning::{AREA_SEGMENTS, SMALL_BYTES};

/// Some bytes, cut into stretches of one length.
#[derive(Clone, Copy)]
pub struct Segments {
    pub bytes: usize,
    pub length: usize,
}

impl Segments {
    /// There is one even for no bytes, so that the ranks still compare their arguments.
    #[inline]
    pub fn count(self) -> usize {
        match self.bytes <= self.length {
            true => 1,
            false => self.bytes.div_ceil(self.length),
        }
    }

    #[inline]
    pub fn get(self, index: usize) -> Range<usize> {
        self.bytes.min(index * self.length)..self.bytes.min((index + 1) * self.length)
    }
}

/// Broadcasts from the rank `leader` to the others of its node. It fills its buffers while they empty the earlier ones, and
/// they wait only for it. Without areas the data goes down a binomial tree.
pub fn broadcast(steps: &mut Steps, leader: usize, data: RecvBuffer) -> Result<()> {
    let group = &*steps.comm.group;
    let node = group.own_node();
    let team = &group.by_node[node.clone()];
    let first = team.partition_point(|&rank| rank < leader);
    if !steps.has_areas() || team.len() == 1 {
        let me = (group.position - node.start + team.len() - first) % team.len();
        let rank = |index: usize| team[(first + index) % team.len()];
        return tree::broadcast(steps, team.len(), me, &rank, data);
    }
    let length = match steps.topology().is_oversubscribed || !steps.is_blocking {
        true => Area::BUFFER_BYTES,
        false => (data.len() / AREA_SEGMENTS).clamp(SMALL_BYTES, Area::BUFFER_BYTES),
    };
    let segments = Segments {
        bytes: data.len(),
        length,
    };
    for part in (0..segments.count()).map(|index| data.part(segments.get(index))) {
        let meeting = steps.open_meeting()?;
        let buffer = steps
            .buffer(node.start + first, meeting)
            .part(0..part.len());
        if group.rank == leader {
            steps.copy(buffer, part)?;
            steps.arrive(meeting, Contribution::Announcement)?;
        } else {
            steps.await_note(node.start + first, meeting)?;
            steps.copy_part(
                part,
                buffer.span().into(),
                data.len().saturating_mul(team.len()),
            )?;
            steps.arrive(meeting, Contribution::Plain)?;
        }
    }
    Ok(())
}

/// Gives a rank that `wants_all` the `part` of each position on its node. Every rank's own lies there already.
pub fn gather(
    steps: &mut Steps,
    part: &dyn Fn(usize) -> RecvBuffer,
    wants_all: bool,
) -> Result<()> {
    let (me, node) = (steps.comm.group.position, steps.comm.group.own_node());
    let segments = |position: usize| Segments {
        bytes: part(position).len(),
        length: Area::BUFFER_BYTES,
    };
    let count = node
        .clone()
        .map(|it| segments(it).count())
        .fold(1, usize::max);
    for index in 0..count {
        let part = |position: usize| part(position).part(segments(position).get(index));
        let meeting = steps.open_meeting()?;
        steps.copy(steps.buffer(me, meeting), part(me))?;
        steps.arrive(meeting, Contribution::Plain)?;
        if wants_all {
            steps.await_end(meeting)?;
            for position in (me + 1..node.end).chain(node.start..me) {
                let part = part(position);
                steps.copy(part, steps.buffer(position, meeting).part(0..part.len()))?;
            }
        }
    }
    Ok(())
}

/// Arrives with an operand that fits a buffer, and gives the meeting. After its end, the value of each of the node's
/// [subtrees](tree::subtrees) lies in the buffer of that subtree's first rank.
#[inline]
pub fn combine(steps: &mut Steps, input: SendBuffer) -> Result<u64> {
    let meeting = steps.open_meeting()?;
    steps.copy(steps.buffer(steps.comm.group.position, meeting), input)?;
    steps.arrive(meeting, Contribution::Operand { bytes: input.len() })?;
    Ok(meeting)
}

/// A short reduction of one node's ranks, in one meeting. It leaves the `wanted` bytes of the result in `out`.
pub fn reduce(
    steps: &mut Steps,
    input: SendBuffer,
    wanted: Option<Range<usize>>,
    out: RecvBuffer,
) -> Result<()> {
    let meeting = combine(steps, input)?;
    let Some(wanted) = wanted else { return Ok(()) };
    steps.await_end(meeting)?;
    steps.copy(out, steps.buffer(0, meeting).part(wanted))
}
