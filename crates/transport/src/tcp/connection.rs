//! One TCP stream, as a series of records: a length, a header and a payload.
//!
//! Frames pass through an inbox, since only the engine knows where they belong. A put names a window instead, so the
//! kernel copies it from the sender's buffer and, but for what came with its header, straight to the receiver's.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use mio::net::TcpStream;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, sendmsg};
use slab::Slab;

use crate::tuning::TCP_FRAME_BYTES;
use crate::{Event, Header, RawSpan, RawSpanMut, Window};

const PREFIX_BYTES: usize = 4 + size_of::<Header>();
/// In place of a length: what follows comes after all that was sent on the peer's other connection.
const MOVED: [u8; 4] = [0xff; 4];
/// In place of a length: the header's words are a window's id, an offset in it, and the length of what follows.
const PUT: u32 = u32::MAX - 1;
/// What a connection reads at once until a long frame comes.
const MIN_READ_BYTES: usize = 16 << 10;

/// By id: the rank that may write to each, and its memory.
pub type Windows = Slab<(usize, RawSpanMut)>;

pub struct Connection {
    stream: TcpStream,
    pub peer: usize,
    /// What the kernel has not taken yet: first these bytes, and then the rest of a put, with its token.
    unsent: Vec<u8>,
    lent: Option<(RawSpan, usize)>,
    inbox: Vec<u8>,
    filled: usize,
    /// The window that the next bytes belong in, and where. It is looked up each time, as it may have been withdrawn.
    awaited: (usize, Range<usize>),
}

impl Connection {
    /// One that will send `unsent` first.
    pub fn new(stream: TcpStream, peer: usize, unsent: Vec<u8>) -> Self {
        Self {
            stream,
            peer,
            unsent,
            lent: None,
            inbox: Vec::new(),
            filled: 0,
            awaited: (0, 0..0),
        }
    }

    pub fn is_clogged(&self) -> bool {
        !self.unsent.is_empty() || self.lent.is_some()
    }

    /// Sends a frame, and keeps what the kernel does not take. No put may be under way.
    pub fn send(&mut self, header: &Header, payload: &[u8]) -> io::Result<()> {
        let prefix = prefix(payload.len() as u32, header);
        let written = if self.is_clogged() {
            0
        } else {
            write(&self.stream, &prefix, payload)?
        };
        self.unsent
            .extend_from_slice(&prefix[written.min(PREFIX_BYTES)..]);
        self.unsent
            .extend_from_slice(&payload[written.saturating_sub(PREFIX_BYTES)..]);
        Ok(())
    }

    /// Leaves a put for [`Self::flush`] to send. No other may be under way.
    pub fn lend(&mut self, data: RawSpan, window: Window, token: usize) {
        let words = [window.id.into(), window.address, data.len() as u64];
        self.unsent.extend(prefix(
            PUT,
            &Header {
                words,
                ..Header::default()
            },
        ));
        self.lent = Some((data, token));
    }

    /// Writes what the kernel takes, and says what that has done for a put.
    pub fn flush(&mut self) -> io::Result<Option<Event<'static>>> {
        let mut has_moved = false;
        loop {
            let data = self.lent.map_or(RawSpan::EMPTY, |(data, _)| data);
            let piece = data.first(TCP_FRAME_BYTES);
            let written = piece.inspect(|piece| write(&self.stream, &self.unsent, piece))?;
            let taken = written.saturating_sub(self.unsent.len());
            self.unsent.drain(..written - taken);
            self.lent = self
                .lent
                .map(|(_, token)| (data.part(taken..data.len()), token));
            has_moved |= taken > 0;
            // Only a full socket says when it has room again, so the writes go on until it is full.
            if !self.unsent.is_empty() || taken < piece.len() {
                return Ok(has_moved.then_some(Event::Progress));
            }
            if taken == data.len() {
                return Ok(self.lent.take().map(|(_, token)| Event::PutDone(token)));
            }
        }
    }

    /// Ends this direction if all has been sent, and says whether it did.
    pub fn close(&self) -> bool {
        !self.is_clogged() && self.stream.shutdown(Shutdown::Write).is_ok()
    }

    /// Makes what is sent from now on wait for the end of the connection that was closed in favour of this one.
    pub fn mark_as_moved(&mut self) {
        self.unsent.extend(MOVED);
    }

    /// Says whether there was anything, or `None` at the end. `may_follow` lets it go past a [`MOVED`].
    pub fn read(
        &mut self,
        may_follow: bool,
        windows: &Windows,
        sink: &mut dyn FnMut(Event),
    ) -> io::Result<Option<bool>> {
        if !self.inbox[..self.filled].starts_with(&MOVED) {
            let was_in_put = !self.awaited.1.is_empty();
            match self.read_once(windows) {
                Ok(0) => return Ok(None),
                Ok(_) if was_in_put => sink(Event::Progress),
                Ok(_) => {}
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::WouldBlock | ErrorKind::ConnectionReset
                    ) =>
                {
                    return Ok(Some(false));
                }
                Err(error) => return Err(error),
            }
        }
        let mut offset = match self.inbox[..self.filled].starts_with(&MOVED) {
            true if !may_follow => return Ok(Some(false)),
            true => MOVED.len(),
            false => 0,
        };
        while let Some(bytes) = self
            .frame_bytes(offset)?
            .filter(|bytes| offset + bytes <= self.filled)
        {
            let is_put = self.inbox[offset..].starts_with(&PUT.to_le_bytes());
            let (header, payload) =
                self.inbox[offset + 4..offset + bytes].split_at(size_of::<Header>());
            let header: Header = bytemuck::pod_read_unaligned(header);
            offset += bytes;
            if is_put {
                offset += self.begin_put(&header, offset, windows)?;
                sink(Event::Progress);
            } else {
                RawSpan::during(payload, |payload| {
                    sink(Event::Frame(self.peer, &header, payload))
                });
            }
        }
        if offset > 0 {
            self.inbox.copy_within(offset..self.filled, 0);
            self.filled -= offset;
        }
        Ok(Some(true))
    }

    fn read_once(&mut self, windows: &Windows) -> io::Result<usize> {
        if !self.awaited.1.is_empty() {
            return self
                .target(windows)?
                .read_from(self.stream.as_fd())
                .inspect(|count| self.awaited.1.start += count);
        }
        // Stopping just after a long frame leaves little to move to the front.
        let wanted = MIN_READ_BYTES.max(self.frame_bytes(0)?.unwrap_or(0) + PREFIX_BYTES);
        self.inbox.resize(wanted.max(self.inbox.len()), 0);
        self.stream
            .read(&mut self.inbox[self.filled..wanted])
            .inspect(|count| self.filled += count)
    }

    /// Copies what the inbox has of a put, from `offset` on, and says how much that was.
    fn begin_put(
        &mut self,
        header: &Header,
        offset: usize,
        windows: &Windows,
    ) -> io::Result<usize> {
        let [window, start, len] = header.words.map(|word| word as usize);
        self.awaited = (window, start..start.saturating_add(len));
        let (target, early) = (self.target(windows)?, len.min(self.filled - offset));
        RawSpan::during(&self.inbox[offset..offset + early], |early| {
            target.copy_from(early)
        });
        self.awaited.1.start += early;
        Ok(early)
    }

    fn target(&self, windows: &Windows) -> io::Result<RawSpanMut> {
        let (window, range) = self.awaited.clone();
        let open = windows
            .get(window)
            .filter(|(peer, memory)| *peer == self.peer && range.end <= memory.len());
        open.map(|(_, memory)| memory.part(range))
            .ok_or_else(corrupt)
    }

    /// How much of the record at `offset` passes through the inbox, once that is known.
    fn frame_bytes(&self, offset: usize) -> io::Result<Option<usize>> {
        match self.inbox[offset..self.filled]
            .first_chunk()
            .map(|length| u32::from_le_bytes(*length))
        {
            Some(PUT) => Ok(Some(PREFIX_BYTES)),
            Some(length) if length as usize > TCP_FRAME_BYTES => Err(corrupt()),
            length => Ok(length.map(|length| PREFIX_BYTES + length as usize)),
        }
    }
}

fn corrupt() -> io::Error {
    io::Error::other("the stream is corrupt")
}

fn prefix(length: u32, header: &Header) -> [u8; PREFIX_BYTES] {
    let mut prefix = [0; PREFIX_BYTES];
    prefix[..4].copy_from_slice(&length.to_le_bytes());
    prefix[4..].copy_from_slice(bytemuck::bytes_of(header));
    prefix
}

/// Writes what the kernel takes of two slices.
fn write(stream: &TcpStream, head: &[u8], tail: &[u8]) -> io::Result<usize> {
    // A C program does not ignore SIGPIPE.
    let flags = MsgFlags::MSG_NOSIGNAL;
    match sendmsg::<()>(
        stream.as_raw_fd(),
        &[IoSlice::new(head), IoSlice::new(tail)],
        &[],
        flags,
        None,
    ) {
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
        written => Ok(written?),
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::socket::{setsockopt, sockopt};

    use super::*;

    /// Rank 0's end and rank 1's, with so little room between them that records are cut anywhere.
    fn pair() -> [Connection; 2] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let caller = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        [(caller, 1), (listener.accept().unwrap().0, 0)].map(|(stream, peer)| {
            stream
                .set_nonblocking(true)
                .and(stream.set_nodelay(true))
                .unwrap();
            setsockopt(&stream, sockopt::SndBuf, &100_001).unwrap();
            Connection::new(TcpStream::from_std(stream), peer, Vec::new())
        })
    }

    fn window(id: u32, offset: usize) -> Window {
        Window {
            address: offset as u64,
            bytes: 0,
            key: 0,
            id,
        }
    }

    #[test]
    fn a_put_is_in_place_before_the_frame_that_follows_it() {
        for seed in 0..10 {
            let (mut random, [mut sender, mut receiver]) = (fastrand::Rng::with_seed(seed), pair());
            let (mut data, mut memory) = (vec![0u8; 2 << 20], vec![0u8; 2 << 20]);
            random.fill(&mut data);
            // SAFETY: both outlive the connections, and are used only through the spans.
            let (data, memory) = unsafe { (RawSpan::of(&data), RawSpanMut::of(&mut memory)) };
            let windows = Windows::from_iter([(0, (0, memory))]);
            let (mut sent, mut told, mut finished, mut checked) = (0, 0, 0, 0);
            while checked < data.len() {
                if sender.is_clogged() {
                    if let Some(Event::PutDone(token)) = sender.flush().unwrap() {
                        finished = token;
                    }
                } else if told < sent {
                    assert_eq!(finished, sent, "seed {seed}");
                    sender
                        .send(
                            &Header {
                                label: sent as u32,
                                ..Header::default()
                            },
                            b"put",
                        )
                        .unwrap();
                    told = sent;
                } else if sent < data.len() {
                    let end = data
                        .len()
                        .min(sent + 1 + (random.usize(..600_000) >> random.u8(..20)));
                    sender.lend(data.part(sent..end), window(0, sent), end);
                    sent = end;
                }
                let mut check = |event: Event| {
                    let Event::Frame(0, header, payload) = event else {
                        return assert!(matches!(event, Event::Progress), "seed {seed}");
                    };
                    let part = checked..header.label as usize;
                    let is_there = data
                        .part(part.clone())
                        .inspect(|a| memory.span().part(part).inspect(|b| a == b));
                    assert!(
                        is_there && payload.inspect(|payload| payload == b"put"),
                        "seed {seed}"
                    );
                    checked = header.label as usize;
                };
                if random.u8(..4) == 0 {
                    receiver.read(false, &windows, &mut check).unwrap();
                }
            }
        }
    }

    #[test]
    fn a_put_outside_the_senders_windows_is_refused() {
        let mut memory = [0u8; 16];
        // SAFETY: the memory outlives the windows, and is used only through them until then.
        let span = unsafe { RawSpanMut::of(&mut memory) };
        let windows = Windows::from_iter([(0, (0, span.part(0..8))), (1, (2, span.part(8..16)))]);
        for stray in [
            window(0, 5),
            window(0, usize::MAX),
            window(1, 0),
            window(2, 0),
        ] {
            let [mut sender, mut receiver] = pair();
            RawSpan::during(&[1; 4], |data| {
                sender.lend(data, stray, 7);
                assert!(matches!(sender.flush(), Ok(Some(Event::PutDone(7)))));
            });
            let mut reads = std::iter::repeat_with(|| receiver.read(false, &windows, &mut |_| {}));
            let read = reads.find(|read| !matches!(read, Ok(Some(false)))).unwrap();
            assert_eq!(read.unwrap_err().to_string(), "the stream is corrupt");
        }
        assert_eq!(memory, [0; 16]);
    }
}
