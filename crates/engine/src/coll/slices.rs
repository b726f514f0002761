//! Long reductions on [shared areas](super::areas), as a pipeline.
//!
//! The ranks work in *teams*: subtrees of the reduction that lie on one node, and mostly share a cache. Each segment of the
//! data is cut into a slice for each rank of a team, and that rank *carries* the slice:
//!
//! 1. Every rank copies its operands for the others' slices into its buffer.
//! 2. The carrier reduces its slice of all its team's operands.
//! 3. It completes that with the carriers of the same slice in the other teams, by a [halving](super::halving).
//! 4. It puts the result in its buffer, and every rank copies all its team's slices out.
//!
//! So a byte is copied in once and out once, and only a slice leaves the team. In each round every segment takes one step,
//! so the copies overlap the wire.

use std::ops::Range;

use rmpi_transport::Area;

use super::halving::{Halving, common};
use super::in_node::Segments;
use super::tree::evaluate;
use super::{Contribution, Steps, distances};
use crate::comm::Keepers;
use crate::tuning::{FLAT_RANKS, SMALLEST_TEAM};
use crate::{RawSpanMut, RecvBuffer, Result, SendBuffer};

/// The ranks of a team. The last may have fewer, and those then carry several slices each.
fn team_ranks(steps: &Steps) -> usize {
    // Ranks that take turns on a few cores read through the same caches anyway.
    let most = if steps.is_oversubscribed() {
        usize::MAX
    } else {
        FLAT_RANKS
    };
    most.min(steps.comm.group.node_alignment)
        .min(steps.comm.size())
}

/// Whether the ranks lie in teams that are worth it, and a buffer has room for an element in each slice.
pub fn suit(steps: &Steps) -> bool {
    let ranks = team_ranks(steps);
    ranks >= SMALLEST_TEAM && steps.element_bytes().saturating_mul(ranks) <= Area::BUFFER_BYTES
}

/// Leaves the `wanted` bytes of the reduction of every rank's `input` in `out`, which may be those of `input` itself.
pub fn reduce(
    steps: &mut Steps,
    input: SendBuffer,
    wanted: Option<Range<usize>>,
    out: RecvBuffer,
) -> Result<()> {
    let pipeline = Pipeline::new(steps, input);
    let Pipeline {
        me,
        lanes,
        teams,
        stages,
        ..
    } = pipeline;
    let keepers = Keepers::even(teams);
    let halving = Halving::among((me / lanes, teams), &keepers, steps.element_bytes());
    let mut last_meeting = 0;
    for round in 0..pipeline.segments + stages + 2 {
        // The segment that has had so many rounds.
        let aged = |rounds: usize| {
            round
                .checked_sub(rounds)
                .filter(|&it| it < pipeline.segments)
        };
        let complete = aged(1 + stages);
        steps.reusing_scratch(|steps| {
            for (stage, distance) in distances(teams).chain(distances(teams).rev()).enumerate() {
                for slice in pipeline.own_slices(aged(2 + stage)) {
                    let carrier = |team: usize| pipeline.carrier(team, slice);
                    let work = pipeline.work(slice);
                    match 2 * stage < stages {
                        true => {
                            halving.start_halving(steps, distance, &carrier, work.span(), work)?
                        }
                        false => halving.start_spreading(steps, distance, &carrier, work)?,
                    }
                }
            }
            let meeting = aged(0)
                .or(complete)
                .map(|_| steps.open_meeting())
                .transpose()?;
            if let Some((segment, meeting)) = aged(0).zip(meeting) {
                pipeline.copy_in(steps, segment, meeting)?;
            }
            for slice in pipeline.own_slices(aged(1)) {
                // With no other team, this is the result already.
                let value = match meeting.filter(|_| teams == 1) {
                    Some(meeting) => pipeline.place(steps, me, meeting, slice),
                    None => pipeline.work(slice),
                };
                pipeline.reduce_in_team(steps, slice, last_meeting, value)?;
            }
            if let Some((segment, wanted)) = aged(2 + stages).zip(wanted.as_ref()) {
                pipeline.copy_out(steps, segment, last_meeting, wanted, out)?;
            }
            steps.wait()?;
            let Some(meeting) = meeting else {
                return Ok(());
            };
            for slice in pipeline.own_slices(complete.filter(|_| teams > 1)) {
                steps.copy(
                    pipeline.place(steps, me, meeting, slice),
                    pipeline.work(slice),
                )?;
            }
            last_meeting = meeting;
            let element_bytes = steps.element_bytes();
            steps.arrive(meeting, Contribution::Slices { element_bytes })
        })?;
    }
    Ok(())
}

/// One slice, by its segment and its place in that.
#[derive(Clone, Copy)]
struct Slice {
    segment: usize,
    lane: usize,
}

struct Pipeline {
    input: SendBuffer,
    me: usize,
    ranks: usize,
    /// The ranks of this rank's team.
    team: Range<usize>,
    teams: usize,
    /// The slices of all segments, and how many of those each has.
    slices: Segments,
    lanes: usize,
    segments: usize,
    /// The rounds that a segment spends between teams, and the room for this rank's slices meanwhile.
    stages: usize,
    work: RawSpanMut,
}

impl Pipeline {
    fn new(steps: &mut Steps, input: SendBuffer) -> Self {
        let ((me, ranks), lanes) = (steps.place(), team_ranks(steps));
        let team = me - me % lanes..ranks.min(me - me % lanes + lanes);
        let teams = ranks.div_ceil(lanes);
        let stages = 2 * distances(teams).count();
        let element_bytes = steps.element_bytes();
        let elements = (input.len() / element_bytes).max(1);
        let segments = elements.div_ceil(Area::BUFFER_BYTES / element_bytes / lanes * lanes);
        let length = elements.div_ceil(segments * lanes) * element_bytes;
        let under_way = if teams > 1 {
            segments.min(stages + 1)
        } else {
            0
        };
        Self {
            input,
            me,
            ranks,
            work: steps.scratch(under_way * lanes.div_ceil(team.len()) * length),
            team,
            teams,
            slices: Segments {
                bytes: input.len(),
                length,
            },
            lanes,
            segments,
            stages,
        }
    }

    fn bytes(&self, Slice { segment, lane }: Slice) -> Range<usize> {
        self.slices.get(segment * self.lanes + lane)
    }

    fn carrier(&self, team: usize, slice: Slice) -> usize {
        let first = team * self.lanes;
        first + slice.lane % self.lanes.min(self.ranks - first)
    }

    fn own_lanes(&self) -> impl Iterator<Item = usize> + use<> {
        (self.me - self.team.start..self.lanes).step_by(self.team.len())
    }

    /// Those of `segment` that this rank carries.
    fn own_slices(&self, segment: Option<usize>) -> impl Iterator<Item = Slice> {
        let slices =
            segment.map(|segment| self.own_lanes().map(move |lane| Slice { segment, lane }));
        slices
            .into_iter()
            .flatten()
            .filter(|&it| !self.bytes(it).is_empty())
    }

    /// Where a slice lies in the buffer that `rank` has for `meeting`.
    fn place(&self, steps: &Steps, rank: usize, meeting: u64, slice: Slice) -> RawSpanMut {
        let start = slice.lane * self.slices.length;
        steps
            .buffer(rank, meeting)
            .part(start..start + self.bytes(slice).len())
    }

    /// Where it lies while it is between teams.
    fn work(&self, slice: Slice) -> RawSpanMut {
        let turn = slice.segment % (self.stages + 1);
        let index = turn * self.lanes.div_ceil(self.team.len()) + slice.lane / self.team.len();
        let start = index * self.slices.length;
        self.work.part(start..start + self.bytes(slice).len())
    }

    /// It leaves out this rank's own slices. No other rank needs those, and their places hold earlier results.
    fn copy_in(&self, steps: &mut Steps, segment: usize, meeting: u64) -> Result<()> {
        let start = |lane: usize| self.bytes(Slice { segment, lane }).start;
        let mut first = 0;
        for end in self.own_lanes().chain([self.lanes]) {
            let room = first * self.slices.length..Area::BUFFER_BYTES;
            steps.copy(
                steps.buffer(self.me, meeting).part(room),
                self.input.part(start(first)..start(end)),
            )?;
            first = end + 1;
        }
        Ok(())
    }

    fn reduce_in_team(
        &self,
        steps: &mut Steps,
        slice: Slice,
        meeting: u64,
        value: RawSpanMut,
    ) -> Result<()> {
        let mine = steps.packed(self.input.part(self.bytes(slice)))?;
        let operand = |steps: &Steps, ranks: Range<usize>| match ranks.len() {
            1 if ranks.start == self.me => Some(mine),
            1 => Some(self.place(steps, ranks.start, meeting, slice).span()),
            _ => None,
        };
        steps.await_end(meeting)?;
        evaluate(steps, self.team.clone(), &operand, value)
    }

    fn copy_out(
        &self,
        steps: &mut Steps,
        segment: usize,
        meeting: u64,
        wanted: &Range<usize>,
        out: RecvBuffer,
    ) -> Result<()> {
        steps.await_end(meeting)?;
        // Not all ranks should turn to the same carrier first.
        let first = self.me - self.team.start;
        for lane in (first..self.lanes).chain(0..first) {
            let slice = Slice { segment, lane };
            let bytes = self.bytes(slice);
            if let Some(part) = common(&bytes, wanted) {
                let within =
                    |whole: &Range<usize>| part.start - whole.start..part.end - whole.start;
                let result = self.place(
                    steps,
                    self.carrier(self.me / self.lanes, slice),
                    meeting,
                    slice,
                );
                steps.copy(out.part(within(wanted)), result.part(within(&bytes)))?;
            }
        }
        Ok(())
    }
}
