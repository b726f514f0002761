//! Two-phase I/O (del Rosario, Bordawekar and Choudhary, "Improved parallel I/O via a two-phase run-time access strategy",
//! 1993).
//!
//! The file is dealt out in aligned stripes to some of the ranks, the *aggregators*. A round covers one stripe of each, from
//! the lowest offset that any rank still has. In it each rank tells the aggregators its pieces of their stripes, and one
//! message goes straight between its buffer and each copy of a stripe. An aggregator has two copies, so that one round's
//! messages travel while the other round's stripe is on its way to or from the disk.

use std::ops::Range;

use bytemuck::Zeroable;
use rmpi_engine::{
    Destination, Element, Engine, FileUse, Layout, Message, RawSpan, RawSpanMut, RecvBuffer,
    Request, Selector, SendBuffer, SendMode, SpanMut,
};

use crate::coverage::Coverage;
use crate::disk::Disk;
use crate::error::{Outcome, Result, Step};
use crate::group::Group;
use crate::region::{Cursor, Data, Piece, layout_of};

/// The most that a rank describes in one round, which bounds its memory. The next round then covers the same stripes.
const MAX_PIECES: usize = 1 << 19;

/// One rank's side of a collective call.
pub struct TwoPhase<'a> {
    pub group: &'a Group,
    pub disk: &'a Disk,
    /// Stripe `n` belongs to the rank at `n` modulo their number.
    pub aggregators: &'a [u32],
    pub stripe_bytes: u64,
    /// What this rank has still to move.
    pub cursor: Cursor<'a>,
    pub data: Data,
}

#[derive(Default)]
struct Round {
    /// Each aggregator that this rank has pieces for, and which of its packed bytes those are.
    shares: Vec<(usize, Range<usize>)>,
    /// As much of this rank's stripe as reaches from the first piece to the last, and where that lies in the file.
    copy: Vec<u8>,
    offset: u64,
    /// The ranks that have pieces there, and where those lie in the copy.
    clients: Vec<(usize, Layout)>,
    requests: Vec<Request>,
}

impl TwoPhase<'_> {
    /// Gives how many bytes of the cursor were moved. `outcome` is that of what the rank has done by itself.
    pub fn run(mut self, engine: &mut Engine, mut outcome: Outcome) -> Result<usize> {
        let mut size = if self.data.is_write() { u64::MAX } else { 0 };
        if !self.data.is_write() && self.cursor.offset().is_some() {
            let measured = engine.on_disk(&self.group.name, |_| self.disk.size())?;
            outcome = outcome.and(measured.map(|it| size = it));
        }
        let Some(first) = self.next_start(engine, outcome, &mut size)? else {
            return Ok(0);
        };

        let (mut round, mut previous) = (Round::default(), Round::default());
        let mut start = Ok(Some(first));
        while let Ok(Some(offset)) = start {
            self.deal(engine, offset..size, &mut round)?;
            if self.data.is_write() {
                self.post(engine, &mut round)?;
                outcome = self.on_disk(engine, &mut previous, Round::store)?;
                round.wait(engine)?;
            } else {
                outcome = self.on_disk(engine, &mut round, Round::load)?;
                previous.wait(engine)?;
                self.post(engine, &mut round)?;
            }
            std::mem::swap(&mut round, &mut previous);
            start = self.next_start(engine, outcome, &mut size);
        }
        // Even a call that fails must have finished with its buffers.
        engine.check_alive()?;
        previous.wait(engine)?;
        start?;
        if self.data.is_write() {
            outcome = self.on_disk(engine, &mut previous, Round::store)?;
            self.group.agree(engine, (), outcome, [0; 2])?;
        }
        Ok(self.cursor.passed)
    }

    /// Agrees on the file's `size`, and on the lowest offset below that which any rank has still to move.
    fn next_start(
        &mut self,
        engine: &mut Engine,
        outcome: Outcome,
        size: &mut u64,
    ) -> Result<Option<u64>> {
        let next = self.cursor.offset();
        let falls_short =
            matches!(self.data, Data::ReadExact(_)) && next.is_some_and(|it| it >= *size);
        let outcome = outcome.and(if falls_short {
            Err(Step::TooShort.fault())
        } else {
            Ok(())
        });
        let numbers = [!next.unwrap_or(u64::MAX), *size];
        let [not_start, largest] =
            self.group
                .agree(engine, ("transfer", self.data.is_write()), outcome, numbers)?;
        *size = largest;
        Ok(Some(!not_start).filter(|&start| start < largest))
    }

    /// Tells the aggregators this rank's pieces of the round that begins at the start of `rest`, and hears the others'.
    fn deal(&mut self, engine: &mut Engine, rest: Range<u64>, round: &mut Round) -> Result<()> {
        let first = rest.start / self.stripe_bytes;
        let stripes = first..first + self.aggregators.len() as u64;
        let owner =
            |stripe: u64| self.aggregators[stripe as usize % self.aggregators.len()] as usize;

        round.shares.clear();
        let mut described = Vec::new();
        let mut ahead = stripes.clone();
        let mut room = MAX_PIECES;
        while let Some(offset) = self.cursor.offset().filter(|&it| it < rest.end && room > 0)
            && let stripe = offset / self.stripe_bytes
            && ahead.contains(&stripe)
        {
            let window = stripe * self.stripe_bytes..rest.end.min((stripe + 1) * self.stripe_bytes);
            let before = self.cursor.passed;
            let pieces = self
                .cursor
                .take_pieces(window, |_, pieces| pieces.len() < room);
            round
                .shares
                .push((owner(stripe), before..self.cursor.passed));
            room -= pieces.len();
            ahead.start = stripe + 1;
            described.push((owner(stripe), pieces));
        }

        let heard = exchange(engine, self.group, &described)?;
        let all = || heard.iter().flat_map(|(_, pieces)| pieces);
        let start = all().map(|it| it.offset as usize).min().unwrap_or(0);
        let end = all().map(|it| it.end()).max().unwrap_or(0);
        let own = stripes
            .into_iter()
            .find(|&it| owner(it) == self.group.comm.rank());
        round.offset = own.unwrap_or(0) * self.stripe_bytes + start as u64;
        round.copy.resize(end - start, 0);
        round.clients = heard
            .into_iter()
            .map(|(rank, pieces)| (rank, layout_of(&pieces, start)))
            .collect();
        Ok(())
    }

    /// Starts all messages of a round, the receives first.
    fn post(&self, engine: &mut Engine, round: &mut Round) -> Result<()> {
        let base = round.copy.as_mut_ptr();
        let of_clients = round.clients.iter().map(|(rank, layout)| {
            // SAFETY: the layout lies within the copy. Neither is touched until the round's requests or the job have ended.
            let pieces = unsafe { RecvBuffer::new(base, 1, layout) };
            (*rank, pieces.expect("a layout's size fits"))
        });
        let shares = round.shares.iter().cloned();
        let (receives, sends): (Vec<_>, Vec<(usize, SendBuffer)>) = match self.data {
            Data::Write(data) => (
                of_clients.collect(),
                shares.map(|(rank, part)| (rank, data.part(part))).collect(),
            ),
            Data::Read(buffer) | Data::ReadExact(buffer) => (
                shares
                    .map(|(rank, part)| (rank, buffer.part(part)))
                    .collect(),
                of_clients
                    .map(|(rank, pieces)| (rank, pieces.into()))
                    .collect(),
            ),
        };
        let comm = &self.group.comm;
        for (rank, buffer) in receives {
            let from = Selector {
                source: Some(rank),
                tag: Some(0),
            };
            round.requests.push(engine.irecv(
                comm,
                from,
                Destination::new(buffer, Element::OPAQUE, 1),
            )?);
        }
        for (to, data) in sends {
            let message = Message {
                to,
                tag: 0,
                element: Element::OPAQUE,
                data,
            };
            round
                .requests
                .push(engine.isend(comm, message, SendMode::Standard)?);
        }
        Ok(())
    }

    fn on_disk(
        &self,
        engine: &mut Engine,
        round: &mut Round,
        step: fn(&mut Round, &Disk, &mut FileUse) -> Outcome,
    ) -> Result<Outcome> {
        if round.clients.is_empty() {
            return Ok(Ok(()));
        }
        Ok(engine.on_disk(&self.group.name, |used| step(round, self.disk, used))?)
    }
}

/// Sends each list to its rank, and gives those that have come.
fn exchange(
    engine: &mut Engine,
    group: &Group,
    lists: &[(usize, Vec<Piece>)],
) -> Result<Vec<(usize, Vec<Piece>)>> {
    // SAFETY: the call is over, or the job has ended, before the lists are used again.
    let spans = lists
        .iter()
        .map(|(rank, pieces)| (*rank, unsafe { RawSpan::of(pieces) }));
    let mut heard = Vec::new();
    engine.sparse_alltoall(
        &group.comm,
        Element::OPAQUE,
        &spans.collect::<Vec<_>>(),
        &mut |rank, bytes| {
            let mut pieces = vec![Piece::zeroed(); bytes / size_of::<Piece>()];
            // SAFETY: as above. Moving a vector leaves its items where they are.
            let room = unsafe { RawSpanMut::of(&mut pieces) };
            heard.push((rank, pieces));
            room
        },
    )?;
    Ok(heard)
}

impl Round {
    fn wait(&mut self, engine: &mut Engine) -> Result<()> {
        for request in self.requests.drain(..) {
            engine.wait(request)?;
        }
        Ok(())
    }

    fn load(&mut self, disk: &Disk, used: &mut FileUse) -> Outcome {
        // SAFETY: the span is gone before the vector is used again.
        match disk.read(self.offset, unsafe { SpanMut::of(&mut self.copy) }, used)? {
            count if count < self.copy.len() => Err(Step::TooShort.fault()),
            _ => Ok(()),
        }
    }

    /// Writes the bytes that the clients have given, and no others.
    fn store(&mut self, disk: &Disk, used: &mut FileUse) -> Outcome {
        let mut given = Coverage::new(self.copy.len());
        for stripe in self
            .clients
            .iter()
            .flat_map(|(_, layout)| layout.stripes(1, 0))
        {
            for offset in stripe.offsets() {
                given.mark(offset as usize..offset as usize + stripe.block_bytes);
            }
        }
        given.runs().try_for_each(|run| {
            disk.write(self.offset + run.start as u64, self.copy[run].into(), used)
        })
    }
}
