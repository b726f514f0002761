//! Control connections: a magic number and a version, then frames of a 32-bit length and a bincode message. Sending
//! and receiving never block, so one thread serves any number of connections.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use mio::{Interest, Registry, Token, unix::SourceFd};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Serialize, de::DeserializeOwned};

use crate::{codec, system};

/// Room for the largest command line and environment that Linux accepts.
pub const MAX_FRAME_BYTES: usize = 16 << 20;
// `Connection::queue` gives an oversized frame the length `u32::MAX`, and relies on the peer refusing that.
const _: () = assert!(MAX_FRAME_BYTES < u32::MAX as usize);
const MAGIC_BYTES: usize = 8;
const PREAMBLE_BYTES: usize = MAGIC_BYTES + size_of::<u32>();
/// How much a login shell may print before the magic number.
const MAX_BANNER_BYTES: usize = 1 << 20;
/// The capacity of the write buffer that an idle connection keeps.
const KEPT_BYTES: usize = 32 << 10;

/// What a connection opens with. It stays outside bincode, so that any two releases can read each other's.
#[derive(Clone, Copy)]
pub struct Preamble {
    /// Says which protocol follows.
    pub magic: [u8; MAGIC_BYTES],
    /// The sender's [`identifier`] for it.
    pub version: u32,
}

/// Identifies the protocols of a crate with this `RMPI_SOURCE_HASH` (see `build.rs`), and of the crates `below` it.
///
/// Two processes work together only if they have the same identifier for the crates that they share: a rank and its agent
/// for this crate, agents for the launcher's too, and ranks for the transport's and the engine's.
pub const fn identifier(below: u32, source_hash: &str) -> u32 {
    let Ok(hash) = u32::from_str_radix(source_hash, 16) else {
        panic!("build.rs writes the hash in hexadecimal");
    };
    // The top bit keeps it from reading like a small version number.
    (below.rotate_left(7) ^ hash) | 1 << 31
}

/// Cuts a stream of bytes into messages. It holds no more than one frame and one read.
pub struct Decoder {
    magic: [u8; MAGIC_BYTES],
    version: Option<u32>,
    bytes: Vec<u8>,
    /// How many of `bytes` have been decoded already.
    start: usize,
}

impl Decoder {
    /// A decoder that skips whatever comes before `magic`, such as a login shell's banner.
    pub fn new(magic: [u8; MAGIC_BYTES]) -> Self {
        Self {
            magic,
            version: None,
            bytes: Vec::new(),
            start: 0,
        }
    }

    /// Takes the next bytes of the stream.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.bytes.drain(..self.start);
        self.start = 0;
        self.bytes.extend_from_slice(bytes);
    }

    /// The peer's version, once its preamble has been fed.
    pub fn version(&mut self) -> io::Result<Option<u32>> {
        if self.version.is_some() {
            return Ok(self.version);
        }
        let mut windows = self.bytes.windows(PREAMBLE_BYTES);
        match windows.position(|window| window.starts_with(&self.magic)) {
            Some(at) => {
                let version = self.bytes[at + MAGIC_BYTES..].first_chunk();
                self.version = version.copied().map(u32::from_le_bytes);
                self.start = at + PREAMBLE_BYTES;
                Ok(self.version)
            }
            None if self.bytes.len() > MAX_BANNER_BYTES => {
                Err(invalid("it does not speak rmpi".into()))
            }
            None => Ok(None),
        }
    }

    /// The next message, once its whole frame has been fed.
    pub fn message<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        if self.version()?.is_none() {
            return Ok(None);
        }
        let Some((length, rest)) = self.bytes[self.start..].split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(invalid(format!(
                "a control frame of {length} bytes passes the limit of {MAX_FRAME_BYTES}"
            )));
        }
        let Some(body) = rest.get(..length) else {
            return Ok(None);
        };
        self.start += size_of::<u32>() + length;
        codec::decode(body)
            .map(Some)
            .map_err(|reason| invalid(format!("a bad control frame: {reason}")))
    }
}

fn invalid(reason: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

fn wait_for(file: &File, event: PollFlags) -> io::Result<()> {
    match poll(&mut [PollFd::new(file.as_fd(), event)], PollTimeout::NONE) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// One end of a control connection, over a socket or a pair of pipes.
pub struct Connection {
    reader: File,
    /// Absent when `reader` is a socket, which serves both ways.
    writer: Option<File>,
    decoder: Decoder,
    own_version: u32,
    unsent: VecDeque<u8>,
    /// The preamble, while [`Self::send_before_preamble`] holds it back.
    held: VecDeque<u8>,
    /// How many more bytes may be written. It is unlimited unless the owner does flow control.
    pub credit_bytes: usize,
    /// Bytes read since the owner last set this to zero, for an owner that returns credit to its peer.
    pub bytes_read: usize,
}

impl Connection {
    /// Takes over the descriptors. `preamble` goes out with the first flush.
    pub fn new(reader: OwnedFd, writer: Option<OwnedFd>, preamble: Preamble) -> io::Result<Self> {
        for descriptor in writer.iter().chain([&reader]) {
            system::set_nonblocking(descriptor)?;
        }
        let unsent = preamble
            .magic
            .into_iter()
            .chain(preamble.version.to_le_bytes())
            .collect();
        Ok(Self {
            reader: reader.into(),
            writer: writer.map(File::from),
            decoder: Decoder::new(preamble.magic),
            own_version: preamble.version,
            unsent,
            held: VecDeque::new(),
            credit_bytes: usize::MAX,
            bytes_read: 0,
        })
    }

    /// Reports `token` whenever [`Self::receive`] or [`Self::flush`] may get further.
    pub fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        let watch = |file: &File, interest| {
            registry.register(&mut SourceFd(&file.as_raw_fd()), token, interest)
        };
        match &self.writer {
            Some(writer) => {
                watch(&self.reader, Interest::READABLE)?;
                watch(writer, Interest::WRITABLE)
            }
            None => watch(&self.reader, Interest::READABLE | Interest::WRITABLE),
        }
    }

    /// Sends raw `bytes` first, for a reader that precedes the peer's `Connection`. The preamble waits until
    /// [`Self::version`] has the peer's, so that this reader cannot consume it. Call it before the first flush.
    pub fn send_before_preamble(&mut self, bytes: &[u8]) {
        self.held = std::mem::replace(&mut self.unsent, bytes.to_vec().into());
    }

    /// Adds a message to those that the next flush writes.
    pub fn queue(&mut self, message: &impl Serialize) {
        let mut body = Vec::new();
        codec::encode_into(message, &mut body).expect("control messages are plain data");
        let length = u32::try_from(body.len()).unwrap_or(u32::MAX);
        self.unsent.extend(length.to_le_bytes());
        self.unsent.extend(&body);
    }

    /// Queues a message and flushes.
    pub fn send(&mut self, message: &impl Serialize) {
        self.queue(message);
        self.flush();
    }

    /// Writes what the kernel takes. A failure shows at the next [`Self::receive`], after the peer's last message.
    pub fn flush(&mut self) {
        while !self.unsent.is_empty() && self.credit_bytes > 0 {
            let (front, _) = self.unsent.as_slices();
            let length = front.len().min(self.credit_bytes);
            let mut writer = self.writer.as_ref().unwrap_or(&self.reader);
            match writer.write(&front[..length]) {
                Ok(written) => {
                    self.unsent.drain(..written);
                    self.credit_bytes -= written;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(_) => self.unsent.clear(),
            }
        }
        self.unsent.shrink_to(KEPT_BYTES.max(2 * self.unsent.len()));
    }

    /// Blocks until [`Self::flush`] may get further, for an owner that has nothing else to do.
    pub fn wait_for_room(&self) -> io::Result<()> {
        wait_for(
            self.writer.as_ref().unwrap_or(&self.reader),
            PollFlags::POLLOUT,
        )
    }

    /// Likewise for [`Self::receive`].
    pub fn wait_for_input(&self) -> io::Result<()> {
        wait_for(&self.reader, PollFlags::POLLIN)
    }

    /// How many bytes wait for a flush.
    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len()
    }

    /// The peer's version, once its preamble has arrived.
    pub fn version(&mut self) -> io::Result<Option<u32>> {
        let version = self.read_until(Decoder::version)?;
        if version.is_some() {
            self.unsent.append(&mut self.held);
        }
        Ok(version)
    }

    /// The peer's version, if its preamble has been read and is not this end's.
    pub fn other_version(&self) -> Option<u32> {
        self.decoder.version.filter(|&it| it != self.own_version)
    }

    /// The next message, if it has arrived. The end of the stream is an error, and so is a peer of another version.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        if self.read_until(Decoder::version)?.is_none() {
            return Ok(None);
        }
        if let Some(theirs) = self.other_version() {
            let ours = self.own_version;
            return Err(invalid(format!(
                "the other end is another build of rmpi, with protocol {theirs:08x} and not {ours:08x}"
            )));
        }
        self.read_until(Decoder::message)
    }

    /// What the peer has printed instead of a preamble.
    pub fn banner(&self) -> &[u8] {
        if self.decoder.version.is_none() {
            &self.decoder.bytes
        } else {
            &[]
        }
    }

    fn read_until<T>(
        &mut self,
        parse: fn(&mut Decoder) -> io::Result<Option<T>>,
    ) -> io::Result<Option<T>> {
        loop {
            if let Some(parsed) = parse(&mut self.decoder)? {
                return Ok(Some(parsed));
            }
            let mut bytes = [0; 16 << 10];
            match self.reader.read(&mut bytes) {
                Ok(0) => {
                    return Err(io::Error::new(
                        ErrorKind::UnexpectedEof,
                        "the connection closed",
                    ));
                }
                Ok(count) => {
                    self.decoder.feed(&bytes[..count]);
                    self.bytes_read += count;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::message::{FromRank, PREAMBLE, ToRank};

    fn opening() -> Vec<u8> {
        [&PREAMBLE.magic[..], &[1, 0, 0, 0]].concat()
    }

    fn frame(body: &[u8]) -> Vec<u8> {
        [&(body.len() as u32).to_le_bytes(), body].concat()
    }

    proptest! {
        #[test]
        fn messages_survive_a_banner_and_any_cuts(banner: String, texts: Vec<String>, cut in 1..50usize) {
            let mut stream = [banner.into_bytes(), opening()].concat();
            texts.iter().for_each(|text| stream.extend(frame(&codec::encode(text).unwrap())));
            let mut decoder = Decoder::new(PREAMBLE.magic);
            let mut got = Vec::new();
            for chunk in stream.chunks(cut) {
                decoder.feed(chunk);
                got.extend(std::iter::from_fn(|| decoder.message::<String>().unwrap()));
            }
            prop_assert_eq!(got, texts);
        }

        #[test]
        fn any_bytes_are_decoded_or_refused_in_bounded_memory(
            variant in 0..10u32,
            body in vec(prop_oneof![3 => Just(0), 1 => any::<u8>()], 0..200),
            tail: Vec<u8>,
        ) {
            let stream = [opening(), frame(&[&variant.to_le_bytes(), &body[..]].concat()), tail].concat();
            let [mut up, mut down] = [0, 1].map(|_| Decoder::new(PREAMBLE.magic));
            up.feed(&stream);
            down.feed(&stream);
            while let Ok(Some(_)) = up.message::<FromRank>() {}
            while let Ok(Some(_)) = down.message::<ToRank>() {}
            prop_assert!(up.start > 12 && down.start > 12, "a whole frame is always dealt with");
            prop_assert!(up.bytes.capacity() <= 2 * stream.len());
        }
    }

    #[test]
    fn an_oversized_frame_and_an_endless_banner_are_refused() {
        let mut decoder = Decoder::new(PREAMBLE.magic);
        decoder.feed(&[opening(), vec![0xff; 4]].concat());
        assert!(
            decoder
                .message::<String>()
                .unwrap_err()
                .to_string()
                .contains("passes the limit")
        );

        let mut decoder = Decoder::new(PREAMBLE.magic);
        decoder.feed(&vec![b'x'; MAX_BANNER_BYTES + 1]);
        assert!(decoder.version().is_err());
    }
}
