//! The ranks that have opened a file together, and how they come to one result.

use std::cell::Cell;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use bytemuck::Pod;
use rmpi_engine::{
    Blocking, Communicator, Element, Engine, FileUse, NonBlocking, Operation, RawSpanMut, Reducer,
    Request,
};
use rustc_hash::FxBuildHasher;

use crate::error::{Error, Fault, Outcome, Result, Step};

/// The ranks of a file. Each collective call on it begins with an agreement, so any two such calls can meet.
#[derive(Clone)]
pub struct Group {
    /// It carries nothing else.
    pub(crate) comm: Arc<Communicator>,
    /// The file's name in errors and reports.
    pub(crate) name: String,
}

/// Where a non-blocking agreement leaves its result. It must be kept until the request has ended.
pub struct Verdict(Box<Cell<u64>>);

impl Group {
    /// The ranks of `comm`, which carries no other messages, for the file called `name`.
    pub fn new(comm: Arc<Communicator>, name: impl std::fmt::Display) -> Self {
        Self {
            comm,
            name: name.to_string(),
        }
    }

    /// Whether this rank does what only one may.
    pub fn is_first(&self) -> bool {
        self.comm.rank() == 0
    }

    /// Fails on all ranks unless all pass the same `subject`, and otherwise gives the highest `number`. Collective.
    pub fn check_same(&self, engine: &mut Engine, subject: impl Hash, number: u64) -> Result<u64> {
        Ok(self.agree(engine, subject, Ok(()), [number, 0])?[0])
    }

    /// Takes this rank's place in a collective call for which it has no valid arguments. The other ranks' call fails.
    pub fn refuse(&self, engine: &mut Engine) -> rmpi_engine::Result<()> {
        let _ = self.agree(engine, (), Err(Step::Argument.fault()), [0; 2]);
        engine.check_alive()
    }

    /// The sum of the lower ranks' `bytes`, and that of all. Collective.
    pub fn in_rank_order(&self, engine: &mut Engine, bytes: u64) -> Result<(u64, u64)> {
        self.check_same(engine, "order", 0)?;
        let mut sum = [bytes];
        // SAFETY: the call is over, or the job has ended, before the number is used again.
        let span = unsafe { RawSpanMut::of(&mut sum) };
        engine.scan::<Blocking>(
            &self.comm,
            span.into(),
            span.into(),
            Reducer::built_in::<u64>(Operation::Sum),
        )?;
        let total = self.broadcast(engine, self.comm.size() - 1, sum[0])?;
        Ok((sum[0] - bytes, total))
    }

    /// The value of `root`. Collective, and only within a call that has begun with an agreement.
    pub fn broadcast<T: Pod>(&self, engine: &mut Engine, root: usize, value: T) -> Result<T> {
        let mut value = [value];
        // SAFETY: the call is over, or the job has ended, before the value is used again.
        let span = unsafe { RawSpanMut::of(&mut value) };
        engine.broadcast::<Blocking>(&self.comm, root, Element::OPAQUE, span.into())?;
        Ok(value[0])
    }

    /// Fails on all ranks if any `outcome` or `subject` is amiss, and otherwise gives the highest of each of `numbers`.
    pub(crate) fn agree(
        &self,
        engine: &mut Engine,
        subject: impl Hash,
        outcome: Outcome,
        numbers: [u64; 2],
    ) -> Result<[u64; 2]> {
        let subject = FxBuildHasher.hash_one(subject);
        let mut ballot = [
            self.vote(outcome),
            subject,
            !subject,
            numbers[0],
            numbers[1],
        ];
        // SAFETY: the call is over, or the job has ended, before the ballot is used again.
        let span = unsafe { RawSpanMut::of(&mut ballot) };
        engine.allreduce::<Blocking>(&self.comm, span.into(), span.into(), highest())?;
        let [vote, highest_subject, not_lowest_subject, numbers @ ..] = ballot;
        self.count(engine, vote)?;
        if highest_subject != !not_lowest_subject {
            return Err(self.own_error(engine, Step::Mismatch.fault()));
        }
        Ok(numbers)
    }

    /// Runs `body` on the disk, and gives its result if it has succeeded on all ranks.
    pub(crate) fn on_all<T>(
        &self,
        engine: &mut Engine,
        subject: impl Hash,
        body: impl FnOnce(&mut FileUse) -> Outcome<T>,
    ) -> Result<T> {
        let outcome = engine.on_disk(&self.name, body)?;
        self.agree(
            engine,
            subject,
            outcome.as_ref().map(drop).map_err(|&it| it),
            [0; 2],
        )?;
        outcome.map_err(|fault| self.own_error(engine, fault))
    }

    /// Runs `body` on the first rank's disk, once all ranks are here. All fail if it does.
    pub(crate) fn on_first(
        &self,
        engine: &mut Engine,
        subject: impl Hash,
        body: impl FnOnce(&mut FileUse) -> Outcome,
    ) -> Result<()> {
        self.check_same(engine, subject, 0)?;
        self.on_all(engine, (), |used| {
            if self.is_first() { body(used) } else { Ok(()) }
        })
    }

    /// Runs `body` on the disk, as an independent call.
    pub(crate) fn alone<T>(
        &self,
        engine: &mut Engine,
        body: impl FnOnce(&mut FileUse) -> Outcome<T>,
    ) -> Result<T> {
        let outcome = engine.on_disk(&self.name, body)?;
        outcome.map_err(|fault| self.own_error(engine, fault))
    }

    /// Starts to tell all ranks how this one's part of a call has ended. Without a `result` it had no valid arguments.
    ///
    /// # Safety
    /// The verdict must be kept, and not be asked, until the request or the job has ended.
    pub unsafe fn start_agreement<T>(
        &self,
        engine: &mut Engine,
        result: Option<&Result<T>>,
    ) -> rmpi_engine::Result<(Request, Verdict)> {
        let outcome = match result {
            Some(Ok(_)) => Ok(()),
            Some(Err(Error::File(error))) => Err(error.fault),
            Some(Err(Error::Engine(_))) | None => Err(Step::Argument.fault()),
        };
        let vote = Box::new(Cell::new(self.vote(outcome)));
        // SAFETY: the caller's.
        let span = unsafe { RawSpanMut::new(vote.as_ptr().cast(), size_of::<u64>()) };
        let request =
            engine.allreduce::<NonBlocking>(&self.comm, span.into(), span.into(), highest())?;
        Ok((request, Verdict(vote)))
    }

    /// Fails if any rank's part has.
    pub fn finish_agreement(&self, engine: &Engine, verdict: &Verdict) -> Result<()> {
        self.count(engine, verdict.0.get())
    }

    fn vote(&self, outcome: Outcome) -> u64 {
        outcome
            .err()
            .map_or(0, |fault| fault.encode(self.world_rank()))
    }

    fn count(&self, engine: &Engine, vote: u64) -> Result<()> {
        Fault::decode(vote).map_or(Ok(()), |(fault, rank)| {
            Err(fault.at(engine, rank, &self.name))
        })
    }

    fn own_error(&self, engine: &Engine, fault: Fault) -> Error {
        fault.at(engine, self.world_rank(), &self.name)
    }

    fn world_rank(&self) -> usize {
        self.comm.members()[self.comm.rank()] as usize
    }
}

fn highest() -> Reducer {
    Reducer::built_in::<u64>(Operation::Max)
}
