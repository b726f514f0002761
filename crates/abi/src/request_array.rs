//! Searches of a program's array of requests, for the Any, Some and All calls.
//!
//! A search of a long array starts where the last one stopped, and wraps round. So a program that
//! takes N finished requests one call at a time pays for one pass over the array, not for N.

use std::ffi::c_int;

use rmpi_engine::{Engine, Request};

use crate::call::Mpi;
use crate::completion::{self, Mode};
use crate::count;
use crate::failure::Outcome;
use crate::pointer::Pointer;

/// An array of up to this many is always searched from its start, so that its lowest finished
/// request is found first.
const SHORT_ARRAY: usize = 64;

/// The result of a search for a finished request.
#[derive(Clone, Copy)]
pub enum Found {
    Done {
        index: usize,
    },
    /// None has finished. This is the first that the search passed.
    Unfinished(Request),
    OnlyNull,
}

#[derive(Clone, Copy)]
pub struct RequestArray {
    mpi: Mpi,
    handles: Pointer<usize>,
    len: usize,
}

impl RequestArray {
    pub fn new(mpi: Mpi, count: c_int, handles: Pointer<usize>) -> Outcome<Self> {
        let len = count::checked(count)?;
        Ok(Self { mpi, handles, len })
    }

    /// Finds a finished request, and makes progress if there is none.
    pub fn find_done(self, mode: Mode) -> Outcome<Found> {
        let start = self.cursor();
        let found = self.mpi.call(|engine| {
            let found = self.progress_until_done(engine, start, mode)?;
            if let Ok(Found::Unfinished(request)) = found {
                engine.tested_in_vain(request)?;
            }
            Ok(found)
        })??;
        if let Found::Done { index } = found {
            self.set_cursor(index);
        }
        Ok(found)
    }

    /// Stores the index of every finished request, and says how many they are.
    pub fn list_done(self, indices: Pointer<c_int>) -> Outcome<usize> {
        self.mpi.between_calls(|engine| {
            let _lock = self.mpi.lock();
            let mut count = 0;
            for index in 0..self.len {
                if self.get(engine, index)? == Some(Request::Done) {
                    indices.at(count).set(index as c_int)?;
                    count += 1;
                }
            }
            Ok(count)
        })?
    }

    /// Makes progress without blocking, and says whether every request has finished.
    pub fn test_all(self) -> Outcome<bool> {
        // Each poll goes on from the unfinished request at which the one before stopped.
        let mut indices = self.indices_from(self.cursor()).peekable();
        let mut failure = None;
        self.mpi.call(|engine| {
            let mut unfinished = Request::Done;
            let are_done = engine.poll_until(|engine| {
                let _lock = self.mpi.lock();
                while let Some(&index) = indices.peek() {
                    match self.get(engine, index) {
                        Ok(None | Some(Request::Done)) => indices.next(),
                        Ok(Some(request)) => {
                            unfinished = request;
                            return false;
                        }
                        Err(invalid) => {
                            failure = Some(invalid);
                            break;
                        }
                    };
                }
                true
            })?;
            if !are_done {
                engine.tested_in_vain(unfinished)?;
            }
            Ok(())
        })?;
        if let Some(failure) = failure {
            return Err(failure);
        }
        let unfinished = indices.next();
        self.set_cursor(unfinished.unwrap_or(0));
        Ok(unfinished.is_none())
    }

    /// The outer error is the engine's, and the inner one an invalid handle.
    fn progress_until_done(
        self,
        engine: &mut Engine,
        start: usize,
        mode: Mode,
    ) -> rmpi_engine::Result<Outcome<Found>> {
        let mut found = self.search(engine, start, SHORT_ARRAY);
        let Ok(Found::Unfinished(next)) = found else {
            return Ok(found);
        };
        if self.len > SHORT_ARRAY {
            // Requests mostly finish in order, so a poll for the next one often saves a full pass.
            engine.poll_until(|engine| engine.is_done(next))?;
            found = self.search(engine, start, self.len);
            if mode != Mode::Wait {
                return Ok(found);
            }
        }
        if mode != Mode::Wait {
            engine.poll_until(|engine| {
                found = self.search(engine, start, self.len);
                !matches!(found, Ok(Found::Unfinished(_)))
            })?;
        }
        // A request that has several parts may need a wait for each.
        while mode == Mode::Wait && matches!(found, Ok(Found::Unfinished(_))) {
            let awaited = self.awaited(engine);
            engine.wait_any(&awaited)?;
            found = self.search(engine, start, self.len);
            let _lock = self.mpi.lock();
            self.mpi.awaited.set(awaited);
        }
        Ok(found)
    }

    /// A search must have passed every handle, so that none is invalid.
    fn awaited(self, engine: &Engine) -> Vec<Request> {
        let _lock = self.mpi.lock();
        let mut awaited = self.mpi.awaited.take();
        awaited.clear();
        awaited.extend((0..self.len).filter_map(|index| self.get(engine, index).ok().flatten()));
        awaited
    }

    /// Looks for a finished request from `start` on, and gives up after `limit` unfinished ones.
    fn search(self, engine: &Engine, start: usize, limit: usize) -> Outcome<Found> {
        let _lock = self.mpi.lock();
        let mut first_unfinished = None;
        let mut passed = 0;
        for index in self.indices_from(start) {
            let Some(request) = self.get(engine, index)? else {
                continue;
            };
            if request == Request::Done {
                return Ok(Found::Done { index });
            }
            first_unfinished.get_or_insert(request);
            passed += 1;
            if passed == limit {
                break;
            }
        }
        Ok(first_unfinished.map_or(Found::OnlyNull, Found::Unfinished))
    }

    #[inline(always)]
    fn get(self, engine: &Engine, index: usize) -> Outcome<Option<Request>> {
        completion::unfinished(self.mpi, engine, self.handles.at(index).get()?)
    }

    fn indices_from(self, start: usize) -> impl Iterator<Item = usize> {
        (start..self.len).chain(0..start)
    }

    fn cursor(self) -> usize {
        if self.len <= SHORT_ARRAY {
            return 0;
        }
        // The array may have been longer at the last call.
        self.len
            .min(*self.mpi.cursors.borrow_mut().of(self.handles.addr()))
    }

    fn set_cursor(self, index: usize) {
        if self.len > SHORT_ARRAY {
            *self.mpi.cursors.borrow_mut().of(self.handles.addr()) = index;
        }
    }
}
