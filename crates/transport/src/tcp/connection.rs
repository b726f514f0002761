//! One TCP stream, as a series of records: a length, a header and a payload.
//!
//! Frames pass through an input buffer, since only the engine knows where they belong. A write names a key instead, so the
//! kernel copies it from the sender's buffer and, but for what came with its header, straight to the receiver's.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use mio::net::TcpStream;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, sendmsg};
use rmpi_control::gate::Call;
use slab::Slab;

use crate::Sink;
use crate::frame::{Event, Header};
use crate::remote::Key;
use crate::span::{RawSpan, RawSpanMut, Span};
use crate::tuning::{TCP_EAGER_BYTES, TCP_FRAME_BYTES};

const PREFIX_BYTES: usize = 4 + size_of::<Header>();
/// In place of a length: what follows comes after all that was sent on the peer's other connection.
const MOVED: [u8; 4] = [0xff; 4];
/// In place of a length: the header's fields are a key's id, an offset in it, and the length of what follows.
const WRITE: u32 = u32::MAX - 1;
const _: () = assert!(
    TCP_FRAME_BYTES < WRITE as usize,
    "a length must not look like a mark"
);
/// What a connection reads at once until a long frame comes.
const MIN_READ_BYTES: usize = 16 << 10;

/// By id: the rank that may write to each, and its memory.
pub type Exposed = Slab<(usize, RawSpanMut)>;

pub struct Connection {
    stream: TcpStream,
    /// The handshake, until the peer has proved itself. No record is written or read before that.
    call: Option<Box<Call>>,
    pub peer: usize,
    /// What the kernel has not taken yet: first these bytes, and then the rest of a write, with its token.
    unsent: Vec<u8>,
    write: Option<(RawSpan, usize)>,
    input: Vec<u8>,
    filled: usize,
    /// The key of the memory that the next bytes belong in, and where. It is looked up each time, as it may have been concealed.
    awaited: (usize, Range<usize>),
}

impl Connection {
    /// One that the gate has admitted, or that has yet to finish its `call`.
    pub fn new(stream: TcpStream, peer: usize, call: Option<Call>) -> Self {
        Self {
            stream,
            peer,
            call: call.map(Box::new),
            unsent: Vec::new(),
            write: None,
            input: Vec::new(),
            filled: 0,
            awaited: (0, 0..0),
        }
    }

    /// Whether the kernel has yet to take something.
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty() || self.write.is_some() || self.is_calling()
    }

    /// Whether the handshake is under way, so that no record has left.
    pub fn is_calling(&self) -> bool {
        self.call.is_some()
    }

    /// Whether [`Self::send`] may be called. During the handshake this connection buffers in the kernel's place, so that
    /// the first sends do not wait for a peer that computes.
    pub fn has_room(&self) -> bool {
        if self.is_calling() {
            self.write.is_none() && self.unsent.len() < TCP_EAGER_BYTES
        } else {
            !self.has_unsent()
        }
    }

    /// Gives up the call, and takes the `stream` on which the peer has called in its place.
    pub fn replace_call(&mut self, stream: TcpStream) {
        self.stream = stream;
        self.call = None;
    }

    /// Sends a frame, and keeps what the kernel does not take. No write may be under way.
    pub fn send(&mut self, header: &Header, payload: Span) -> io::Result<()> {
        let prefix = prefix(payload.len() as u32, header);
        let written = if self.has_unsent() {
            0
        } else {
            write(&self.stream, &prefix, payload)?
        };
        self.unsent
            .extend_from_slice(&prefix[written.min(PREFIX_BYTES)..]);
        payload
            .part(written.saturating_sub(PREFIX_BYTES)..payload.len())
            .append_to(&mut self.unsent);
        Ok(())
    }

    /// Leaves a write for [`Self::flush`] to send. No other may be under way.
    pub fn start_write(&mut self, data: RawSpan, key: Key, token: usize) {
        let fields = [key.id.into(), key.address, data.len() as u64];
        self.unsent.extend(prefix(
            WRITE,
            &Header {
                fields,
                ..Header::default()
            },
        ));
        self.write = Some((data, token));
    }

    /// Writes what the kernel takes, and says what that has done for a write.
    pub fn flush(&mut self) -> io::Result<Option<Event<'static>>> {
        if let Some(call) = &mut self.call
            && !call.advance(&self.stream)?
        {
            return Ok(None);
        }
        self.call = None;
        let mut has_moved = false;
        loop {
            let data = self.write.map_or(RawSpan::EMPTY, |(data, _)| data);
            let fragment = data.first(TCP_FRAME_BYTES);
            let written = write(&self.stream, &self.unsent, fragment)?;
            let taken = written.saturating_sub(self.unsent.len());
            self.unsent.drain(..written - taken);
            self.write = self
                .write
                .map(|(_, token)| (data.part(taken..data.len()), token));
            has_moved |= taken > 0;
            // Only a full socket says when it has room again, so the writes go on until it is full.
            if !self.unsent.is_empty() || taken < fragment.len() {
                return Ok(has_moved.then_some(Event::Progress));
            }
            if taken == data.len() {
                // Only during the handshake does more than one frame wait here.
                self.unsent.shrink_to(PREFIX_BYTES + TCP_FRAME_BYTES);
                return Ok(self.write.take().map(|(_, token)| Event::Written(token)));
            }
        }
    }

    /// Ends this direction if all has been sent, and says whether it did.
    pub fn close(&self) -> bool {
        !self.has_unsent() && self.stream.shutdown(Shutdown::Write).is_ok()
    }

    /// Makes what is sent from now on wait for the end of the connection that was closed in favour of this one.
    pub fn mark_as_moved(&mut self) {
        self.unsent.extend(MOVED);
    }

    /// Says whether there was anything, or `None` at the end. `may_follow` lets it go past a [`MOVED`].
    pub fn read(
        &mut self,
        may_follow: bool,
        exposed: &Exposed,
        sink: &mut Sink,
    ) -> io::Result<Option<bool>> {
        if self.is_calling() {
            return Ok(Some(false));
        }
        if !self.input[..self.filled].starts_with(&MOVED) {
            let was_in_write = !self.awaited.1.is_empty();
            match self.read_once(exposed) {
                Ok(0) => return Ok(None),
                Ok(_) if was_in_write => _ = sink(Event::Progress),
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
        let mut offset = match self.input[..self.filled].starts_with(&MOVED) {
            true if !may_follow => return Ok(Some(false)),
            true => MOVED.len(),
            false => 0,
        };
        while let Some(bytes) = self
            .frame_bytes(offset)?
            .filter(|bytes| offset + bytes <= self.filled)
        {
            let is_write = self.input[offset..].starts_with(&WRITE.to_le_bytes());
            let (header, payload) =
                self.input[offset + 4..offset + bytes].split_at(size_of::<Header>());
            let header: Header = bytemuck::pod_read_unaligned(header);
            offset += bytes;
            if is_write {
                offset += self.begin_write(&header, offset, exposed)?;
                let _ = sink(Event::Progress);
            } else {
                let _ = sink(Event::Frame {
                    peer: self.peer,
                    header: &header,
                    payload: payload.into(),
                });
            }
        }
        if offset > 0 {
            self.input.copy_within(offset..self.filled, 0);
            self.filled -= offset;
        }
        Ok(Some(true))
    }

    fn read_once(&mut self, exposed: &Exposed) -> io::Result<usize> {
        if !self.awaited.1.is_empty() {
            return self
                .target(exposed)?
                .read_from(self.stream.as_fd())
                .inspect(|count| self.awaited.1.start += count);
        }
        // Stopping just after a long frame leaves little to move to the front.
        let wanted = MIN_READ_BYTES.max(self.frame_bytes(0)?.unwrap_or(0) + PREFIX_BYTES);
        self.input.resize(wanted.max(self.input.len()), 0);
        self.stream
            .read(&mut self.input[self.filled..wanted])
            .inspect(|count| self.filled += count)
    }

    /// Copies what the input buffer has of a write, from `offset` on, and says how much that was.
    fn begin_write(
        &mut self,
        header: &Header,
        offset: usize,
        exposed: &Exposed,
    ) -> io::Result<usize> {
        let [id, start, len] = header.fields.map(|field| field as usize);
        self.awaited = (id, start..start.saturating_add(len));
        let early = len.min(self.filled - offset);
        self.target(exposed)?
            .copy_from(self.input[offset..offset + early].into());
        self.awaited.1.start += early;
        Ok(early)
    }

    fn target(&self, exposed: &Exposed) -> io::Result<RawSpanMut> {
        let (id, range) = self.awaited.clone();
        let open = exposed
            .get(id)
            .filter(|(peer, memory)| *peer == self.peer && range.end <= memory.len());
        open.map(|(_, memory)| memory.part(range))
            .ok_or_else(corrupt)
    }

    /// How much of the record at `offset` passes through the input buffer, once that is known.
    fn frame_bytes(&self, offset: usize) -> io::Result<Option<usize>> {
        match self.input[offset..self.filled]
            .first_chunk()
            .map(|length| u32::from_le_bytes(*length))
        {
            Some(WRITE) => Ok(Some(PREFIX_BYTES)),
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
fn write(stream: &TcpStream, head: &[u8], tail: Span) -> io::Result<usize> {
    // SAFETY: only the kernel reads the slice, during the call.
    let tail = unsafe { tail.as_slice() };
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
    use std::ops::ControlFlow;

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
            Connection::new(TcpStream::from_std(stream), peer, None)
        })
    }

    fn key(id: u32, offset: usize) -> Key {
        Key {
            address: offset as u64,
            bytes: 0,
            remote_key: 0,
            id,
        }
    }

    #[test]
    fn a_write_is_in_place_before_the_frame_that_follows_it() {
        for seed in 0..10 {
            let mut random = fastrand::Rng::with_seed(seed);
            let [mut sender, mut receiver] = pair();
            let mut data = vec![0u8; 2 << 20];
            let mut memory = vec![0u8; 2 << 20];
            random.fill(&mut data);
            // SAFETY: both outlive the connections, and are used only through the spans.
            let (data, memory) = unsafe { (RawSpan::of(&data), RawSpanMut::of(&mut memory)) };
            let exposed = Exposed::from_iter([(0, (0, memory))]);
            let mut sent = 0;
            let mut told = 0;
            let mut finished = 0;
            let mut checked = 0;
            while checked < data.len() {
                if sender.has_unsent() {
                    if let Some(Event::Written(token)) = sender.flush().unwrap() {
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
                            b"put"[..].into(),
                        )
                        .unwrap();
                    told = sent;
                } else if sent < data.len() {
                    let end = data
                        .len()
                        .min(sent + 1 + (random.usize(..600_000) >> random.u8(..20)));
                    sender.start_write(data.part(sent..end), key(0, sent), end);
                    sent = end;
                }
                let mut check = |event: Event| {
                    if let Event::Frame {
                        peer,
                        header,
                        payload,
                    } = event
                    {
                        let part = checked..header.label as usize;
                        // SAFETY: nothing writes to these during the event.
                        let [sent, got, payload] =
                            [data.part(part.clone()), memory.span().part(part), payload]
                                .map(|span| unsafe { span.as_slice() });
                        assert!(peer == 0 && sent == got && payload == b"put", "seed {seed}");
                        checked = header.label as usize;
                    }
                    ControlFlow::Continue(())
                };
                if random.u8(..4) == 0 {
                    receiver.read(false, &exposed, &mut check).unwrap();
                }
            }
        }
    }

    #[test]
    fn a_write_outside_the_senders_keys_is_refused() {
        let mut memory = [0u8; 16];
        // SAFETY: the memory outlives the exposed, and is used only through them until then.
        let span = unsafe { RawSpanMut::of(&mut memory) };
        let exposed = Exposed::from_iter([(0, (0, span.part(0..8))), (1, (2, span.part(8..16)))]);
        for stray in [key(0, 5), key(0, usize::MAX), key(1, 0), key(2, 0)] {
            let [mut sender, mut receiver] = pair();
            sender.start_write([1; 4][..].into(), stray, 7);
            assert!(matches!(sender.flush(), Ok(Some(Event::Written(7)))));
            let mut reads = std::iter::repeat_with(|| {
                receiver.read(false, &exposed, &mut |_| ControlFlow::Continue(()))
            });
            let read = reads.find(|read| !matches!(read, Ok(Some(false)))).unwrap();
            assert_eq!(read.unwrap_err().to_string(), "the stream is corrupt");
        }
        assert_eq!(memory, [0; 16]);
    }
}
