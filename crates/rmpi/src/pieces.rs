//! A broadcast of bytes as they are written and read, so that no rank holds the whole encoding of a value.

use std::io::{self, Read, Write};

use rmpi_engine::{Blocking, Call, Element, RawSpanMut};

use crate::{Access, Comm, Error, Result};

/// Long enough for a broadcast to reach full speed between nodes.
const PIECE_BYTES: usize = 4 << 20;

/// The root writes to it, and the others read from it.
pub struct Pieces<'a, A> {
    comm: &'a Comm<A>,
    call: Call,
    root: usize,
    /// The bytes that no broadcast has had yet.
    left: usize,
    /// What the root has yet to send, or the last piece that has come.
    piece: io::Cursor<Vec<u8>>,
    error: Option<Error>,
}

impl<'a, A: Access> Pieces<'a, A> {
    /// Tells all ranks the root's `len`, and returns that too. Collective.
    pub fn open(comm: &'a Comm<A>, call: Call, root: usize, len: usize) -> Result<(Self, usize)> {
        let mut bytes = len.to_ne_bytes();
        broadcast(comm, call, root, &mut bytes)?;
        let len = usize::from_ne_bytes(bytes);
        let pieces = Self {
            comm,
            call,
            root,
            // One more byte says whether the root has written just what it has announced.
            left: len + 1,
            piece: io::Cursor::default(),
            error: None,
        };
        Ok((pieces, len))
    }

    /// Passes the rest, and says whether the root's bytes are whole. The root says whether it thinks them `is_whole`.
    pub fn close(mut self, is_whole: bool) -> Result<bool> {
        let mut verdict = is_whole;
        // An error of a broadcast is kept, and stops the copies.
        if self.comm.rank() == self.root {
            let missing = (self.left - self.piece.get_ref().len()).saturating_sub(1);
            verdict &= missing == 0;
            let _ = io::copy(&mut io::repeat(0).take(missing as u64), &mut self);
            self.piece.get_mut().push(verdict.into());
            let _ = self.pass();
        } else {
            while self.left > 0 && self.pass().is_ok() {}
            verdict = self.piece.get_ref().last() == Some(&1);
        }
        self.error.map_or(Ok(verdict), Err)
    }

    /// Broadcasts the next piece.
    #[cold]
    fn pass(&mut self) -> io::Result<()> {
        let len = self.left.min(PIECE_BYTES);
        self.piece.set_position(0);
        let piece = self.piece.get_mut();
        piece.resize(len, 0);
        if self.error.is_none() {
            self.error = broadcast(self.comm, self.call, self.root, piece).err();
        }
        self.left -= len;
        if self.comm.rank() == self.root {
            piece.clear();
        }
        self.error
            .as_ref()
            .map_or(Ok(()), |_| Err(io::ErrorKind::BrokenPipe.into()))
    }
}

fn broadcast(comm: &Comm<impl Access>, call: Call, root: usize, bytes: &mut [u8]) -> Result<()> {
    // SAFETY: the borrow outlasts the call.
    let data = unsafe { RawSpanMut::of(bytes) }.into();
    comm.serve(call, |engine, comm| {
        engine.broadcast::<Blocking>(comm, root, Element::VALUE, data)
    })
}

impl<A: Access> Write for Pieces<'_, A> {
    /// It takes no more than was announced.
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = self.piece.get_mut();
        let room = self.left.saturating_sub(1).min(PIECE_BYTES) - piece.len();
        let taken = bytes.len().min(room);
        piece.extend_from_slice(&bytes[..taken]);
        if piece.len() == PIECE_BYTES {
            self.pass()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<A: Access> Read for Pieces<'_, A> {
    #[inline]
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 && self.left > 0 {
            self.pass()?;
        }
        self.piece.read(into)
    }
}
