//! Authentication: the job's secret, and the handshake in which both ends of a TCP connection prove that they have it.
//!
//! A member is a rank or, in the agents' ring, a node. The secret is never sent. Each tag is an HMAC-SHA-256 of its
//! purpose, both members' numbers, the address that was called, and the nonces so far:
//!
//! ```text
//! Call ── challenge: magic, caller, nonce, tag ──► Gate     a stranger gets no answer
//!      ◄─ answer: nonce, tag ─────────────────────          the listener is the member that was meant
//!      ── proof: tag ────────────────────────────►          the challenge was no replay
//! ```
//!
//! The address is in the tags so that whoever listens at a wrong one cannot relay the handshake to the right one.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsFd;

use hmac::{Hmac, KeyInit, Mac};
use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

const MAGIC: &[u8] = b"\0rmpi-gt\x02\0\0\0";
const NUMBER_BYTES: usize = size_of::<u32>();
const NONCE_BYTES: usize = 16;
const TAG_BYTES: usize = 32;
const CHALLENGE_BYTES: usize = MAGIC.len() + NUMBER_BYTES + NONCE_BYTES + TAG_BYTES;
const ANSWER_BYTES: usize = NONCE_BYTES + TAG_BYTES;
/// The length of what [`Secret::greeting`] returns.
pub const GREETING_BYTES: usize = NUMBER_BYTES + TAG_BYTES;
const _: () = assert!(crate::MAX_RANKS <= u32::MAX as usize);
/// Connections that may be waiting to authenticate at once, besides one for each real peer. Past that one is closed,
/// so that strangers cannot use up the descriptors.
const SPARE_CANDIDATES: usize = 64;

/// Random bytes known only to one job's processes. No part of it follows from the others.
#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct Secret {
    /// The key of all tags.
    pub stream_key: [u8; 16],
    /// Shown in each datagram, and good for nothing else.
    pub datagram_key: u64,
    /// Seeds the numbers that the fabric itself checks, such as the Q_Key.
    pub fabric_seed: u64,
}

/// Keeps a tag from serving in another's place.
#[derive(Clone, Copy)]
enum Purpose {
    Greeting,
    Challenge,
    Answer,
    Proof,
}

/// All that the next tag between two members depends on.
#[derive(Clone)]
struct Transcript(Hmac<Sha256>);

impl Transcript {
    fn new(secret: &Secret, from: usize, to: usize) -> Self {
        let mac = Hmac::new_from_slice(&secret.stream_key).expect("HMAC takes a key of any length");
        Self(mac).with(&number(from)).with(&number(to))
    }

    fn with(self, bytes: &[u8]) -> Self {
        Self(self.0.chain_update(bytes))
    }

    fn with_address(self, address: SocketAddr) -> Self {
        // A listener on all addresses sees an IPv4 address in its IPv6 form.
        let ip = match address {
            SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
            SocketAddr::V6(address) => *address.ip(),
        };
        self.with(&ip.octets()).with(&address.port().to_le_bytes())
    }

    fn mac(&self, purpose: Purpose) -> Hmac<Sha256> {
        self.0.clone().chain_update([purpose as u8])
    }

    fn tag(&self, purpose: Purpose) -> [u8; TAG_BYTES] {
        self.mac(purpose).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    fn has_tag(&self, purpose: Purpose, tag: &[u8]) -> bool {
        self.mac(purpose).verify_slice(tag).is_ok()
    }
}

fn number(member: usize) -> [u8; NUMBER_BYTES] {
    (member as u32).to_le_bytes()
}

fn split_number(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (member, rest) = bytes.split_first_chunk()?;
    Some((u32::from_le_bytes(*member) as usize, rest))
}

impl Secret {
    /// A new secret from the kernel.
    pub fn generate() -> io::Result<Self> {
        Ok(Self {
            stream_key: random()?,
            datagram_key: u64::from_ne_bytes(random()?),
            fabric_seed: u64::from_ne_bytes(random()?),
        })
    }

    /// What member `from` shows member `to`, once, on a Unix socket that also checks the user. It opens no [`Gate`].
    pub fn greeting(&self, from: usize, to: usize) -> Vec<u8> {
        let tag = Transcript::new(self, from, to).tag(Purpose::Greeting);
        [&number(from)[..], &tag].concat()
    }

    /// Who sent `greeting`, if it was made with the secret and for member `to`.
    pub fn greeter(&self, greeting: &[u8; GREETING_BYTES], to: usize) -> Option<usize> {
        let (from, tag) = split_number(greeting)?;
        let is_genuine = Transcript::new(self, from, to).has_tag(Purpose::Greeting, tag);
        is_genuine.then_some(from)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Unpredictable bytes.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}

/// Reads until `received` has `wanted` bytes, and says whether it has. What follows them stays in the stream.
fn fill(stream: &TcpStream, received: &mut Vec<u8>, wanted: usize) -> io::Result<bool> {
    let missing = wanted - received.len();
    match stream.take(missing as u64).read_to_end(received) {
        Ok(count) if count == missing => Ok(true),
        Ok(_) => Err(io::Error::new(
            ErrorKind::UnexpectedEof,
            "it closed the connection without proving that it belongs to this job",
        )),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
        Err(error) => Err(error),
    }
}

/// The calling end of a handshake. It never blocks. The stream is not for other use until [`Self::advance`] says so.
pub struct Call {
    transcript: Transcript,
    /// What the kernel has yet to take of the challenge.
    unsent: Vec<u8>,
    answer: Vec<u8>,
}

impl Call {
    /// Starts to connect member `from` to member `to`, which should be listening at `address`.
    pub fn start(
        address: SocketAddr,
        secret: &Secret,
        from: usize,
        to: usize,
    ) -> io::Result<(TcpStream, Self)> {
        let nonce = random::<NONCE_BYTES>()?;
        let transcript = Transcript::new(secret, from, to)
            .with_address(address)
            .with(&nonce);
        let tag = transcript.tag(Purpose::Challenge);
        let call = Self {
            transcript,
            unsent: [MAGIC, &number(from), &nonce, &tag].concat(),
            answer: Vec::new(),
        };
        Ok((TcpStream::connect(address)?, call))
    }

    /// Goes on, after any event on `stream`. True ends the call: the listener has proved itself, and will admit it.
    pub fn advance(&mut self, mut stream: &TcpStream) -> io::Result<bool> {
        while !self.unsent.is_empty() {
            match stream.write(&self.unsent) {
                Ok(count) => _ = self.unsent.drain(..count),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        if !fill(stream, &mut self.answer, ANSWER_BYTES)? {
            return Ok(false);
        }
        let (nonce, tag) = self.answer.split_at(NONCE_BYTES);
        let transcript = self.transcript.clone().with(nonce);
        if !transcript.has_tag(Purpose::Answer, tag) {
            return Err(io::Error::other(
                "what listens there does not belong to this job",
            ));
        }
        // The answer has acknowledged all that was sent, so the socket has room.
        stream.write_all(&transcript.tag(Purpose::Proof))?;
        Ok(true)
    }
}

/// A listener, and the connections to it that have not yet proved that they have the secret.
pub struct Gate {
    listener: TcpListener,
    token: Token,
    secret: Secret,
    member: usize,
    max_candidates: usize,
    candidates: VecDeque<Candidate>,
}

struct Candidate {
    stream: TcpStream,
    received: Vec<u8>,
    /// The caller's number and the transcript, once its challenge has been answered.
    answered: Option<(usize, Transcript)>,
}

impl Candidate {
    /// Goes on with the handshake of `member`, and gives the caller's number once that is proved.
    fn advance(&mut self, secret: &Secret, member: usize) -> io::Result<Option<usize>> {
        if let Some((caller, transcript)) = &self.answered {
            return match fill(&self.stream, &mut self.received, TAG_BYTES)? {
                true if transcript.has_tag(Purpose::Proof, &self.received) => Ok(Some(*caller)),
                true => Err(ErrorKind::PermissionDenied.into()),
                false => Ok(None),
            };
        }
        let is_whole = fill(&self.stream, &mut self.received, CHALLENGE_BYTES)?;
        // Another protocol's first message may be shorter than a challenge, and its sender should not be kept waiting.
        let has_magic = self.received.iter().zip(MAGIC).all(|(got, own)| got == own);
        if has_magic && !is_whole {
            return Ok(None);
        }
        let challenge = std::mem::take(&mut self.received);
        let (caller, rest) = challenge
            .strip_prefix(MAGIC)
            .and_then(split_number)
            .ok_or(ErrorKind::InvalidData)?;
        let (their_nonce, tag) = rest.split_at(NONCE_BYTES);
        let transcript = Transcript::new(secret, caller, member)
            .with_address(self.stream.local_addr()?)
            .with(their_nonce);
        if !transcript.has_tag(Purpose::Challenge, tag) {
            return Err(ErrorKind::PermissionDenied.into());
        }
        let nonce = random::<NONCE_BYTES>()?;
        let transcript = transcript.with(&nonce);
        let answer = [&nonce[..], &transcript.tag(Purpose::Answer)].concat();
        // Nothing has been sent yet, so the socket has room.
        self.stream.write_all(&answer)?;
        self.answered = Some((caller, transcript));
        Ok(None)
    }
}

impl Gate {
    /// Guards `listener` for `member`, to whom up to `peers` others may connect. An event for `token` means that
    /// [`Self::admit`] has something to do.
    pub fn new(
        mut listener: TcpListener,
        registry: &Registry,
        token: Token,
        secret: Secret,
        member: usize,
        peers: usize,
    ) -> io::Result<Self> {
        registry.register(&mut listener, token, Interest::READABLE)?;
        Ok(Self {
            listener,
            token,
            secret,
            member,
            max_candidates: peers + SPARE_CANDIDATES,
            candidates: VecDeque::new(),
        })
    }

    /// The members that have just authenticated, with their connections, which are no longer registered.
    pub fn admit(&mut self, registry: &Registry) -> io::Result<Vec<(usize, TcpStream)>> {
        let mut admitted = Vec::new();
        let have_input = self.candidates_with_input();
        for (candidate, has_input) in std::mem::take(&mut self.candidates)
            .into_iter()
            .zip(have_input)
        {
            if has_input {
                self.authenticate(candidate, registry, &mut admitted)?;
            } else {
                self.candidates.push_back(candidate);
            }
        }
        loop {
            match self.listener.accept() {
                Ok((mut stream, _)) => {
                    registry.register(&mut stream, self.token, Interest::READABLE)?;
                    let candidate = Candidate {
                        stream,
                        received: Vec::new(),
                        answered: None,
                    };
                    self.authenticate(candidate, registry, &mut admitted)?;
                    if self.candidates.len() > self.max_candidates && !self.close_stranger() {
                        self.candidates.pop_front();
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(admitted),
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::Interrupted | ErrorKind::ConnectionAborted
                    ) => {}
                // The process may be out of descriptors.
                Err(_) if self.close_stranger() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// One system call in place of a read for each candidate, since all the ranks of a job may be calling at once.
    fn candidates_with_input(&self) -> Vec<bool> {
        let streams = self.candidates.iter().map(|it| it.stream.as_fd());
        let mut streams: Vec<_> = streams
            .map(|stream| PollFd::new(stream, PollFlags::POLLIN))
            .collect();
        let has_failed = poll(&mut streams, PollTimeout::ZERO).is_err();
        let has_input = |stream: &PollFd| has_failed || stream.any() != Some(false);
        streams.iter().map(has_input).collect()
    }

    /// Closes the oldest connection that has shown no valid challenge, if there is one.
    fn close_stranger(&mut self) -> bool {
        let oldest = self.candidates.iter().position(|it| it.answered.is_none());
        oldest.and_then(|at| self.candidates.remove(at)).is_some()
    }

    /// Admits a candidate, closes it, or keeps it for later.
    fn authenticate(
        &mut self,
        mut candidate: Candidate,
        registry: &Registry,
        admitted: &mut Vec<(usize, TcpStream)>,
    ) -> io::Result<()> {
        match candidate.advance(&self.secret, self.member) {
            Ok(Some(caller)) => {
                registry.deregister(&mut candidate.stream)?;
                admitted.push((caller, candidate.stream));
            }
            Ok(None) => self.candidates.push_back(candidate),
            Err(error) => tracing::debug!(%error, "closed a connection before it was admitted"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::{self, Ipv4Addr};

    use mio::Poll;

    use super::*;
    use crate::network;

    /// Member 5, on the loopback interface.
    struct Listener {
        secret: Secret,
        address: SocketAddr,
        poll: Poll,
        gate: Gate,
    }

    impl Listener {
        fn new() -> Self {
            let secret = Secret::generate().unwrap();
            let (listener, port) = network::listen(Some(Ipv4Addr::LOCALHOST.into()), None).unwrap();
            let poll = Poll::new().unwrap();
            Self {
                secret,
                address: (Ipv4Addr::LOCALHOST, port).into(),
                gate: Gate::new(listener, poll.registry(), Token(0), secret, 5, 1).unwrap(),
                poll,
            }
        }

        fn admit(&mut self) -> Vec<(usize, TcpStream)> {
            self.gate.admit(self.poll.registry()).unwrap()
        }

        /// Serves a call until it ends, and admits nobody meanwhile.
        fn answer(&mut self, (stream, mut call): (TcpStream, Call)) -> io::Result<TcpStream> {
            while !call.advance(&stream)? {
                assert!(self.admit().is_empty());
            }
            Ok(stream)
        }

        /// Gives the gate `bytes` on a new connection, and returns what it has sent when it closes that.
        fn refuse(&mut self, bytes: &[u8]) -> Vec<u8> {
            let stream = net::TcpStream::connect(self.address).unwrap();
            (&stream).write_all(bytes).unwrap();
            stream.set_nonblocking(true).unwrap();
            let stream = TcpStream::from_std(stream);
            let mut received = Vec::new();
            while fill(&stream, &mut received, 1000).is_ok() {
                assert!(self.admit().is_empty());
            }
            received
        }
    }

    #[test]
    fn a_member_is_admitted_however_many_strangers_come_during_its_handshake() {
        let mut listener = Listener::new();
        let (stream, mut call) = Call::start(listener.address, &listener.secret, 3, 5).unwrap();
        while !call.unsent.is_empty() {
            assert!(!call.advance(&stream).unwrap());
        }
        let _strangers = [(); 2 * SPARE_CANDIDATES].map(|()| {
            assert!(listener.admit().is_empty());
            net::TcpStream::connect(listener.address).unwrap()
        });
        let mut stream = listener.answer((stream, call)).unwrap();
        stream.write_all(b"frame").unwrap();
        let mut admissions = std::iter::repeat_with(|| listener.admit());
        let (caller, theirs) = admissions.find_map(|mut it| it.pop()).unwrap();
        let mut received = Vec::new();
        while !fill(&theirs, &mut received, 5).unwrap() {}
        assert_eq!((caller, &received[..]), (3, &b"frame"[..]));
        assert!(listener.gate.candidates.len() <= SPARE_CANDIDATES + 1);
    }

    #[test]
    fn another_job_another_member_and_another_protocol_get_no_answer() {
        let mut listener = Listener::new();
        for (secret, to) in [(Secret::generate().unwrap(), 5), (listener.secret, 4)] {
            let call = Call::start(listener.address, &secret, 3, to).unwrap();
            let error = listener.answer(call).unwrap_err().to_string();
            assert!(error.contains("without proving"), "{error}");
        }
        assert_eq!(listener.refuse(b"GET /\r\n"), []);
    }

    #[test]
    fn a_wrong_listener_learns_nothing_that_opens_the_gate() {
        let mut listener = Listener::new();
        let wrong = net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (stream, mut call) =
            Call::start(wrong.local_addr().unwrap(), &listener.secret, 3, 5).unwrap();
        let (mut theirs, _) = wrong.accept().unwrap();
        theirs.write_all(&[0; ANSWER_BYTES]).unwrap();
        let mut steps = std::iter::repeat_with(|| call.advance(&stream));
        let error = steps.find(|it| !matches!(it, Ok(false))).unwrap();
        assert!(error.unwrap_err().to_string().contains("does not belong"));
        drop(stream);
        let mut heard = Vec::new();
        theirs.read_to_end(&mut heard).unwrap();
        assert_eq!(heard.len(), CHALLENGE_BYTES);
        assert!(!heard.windows(16).any(|it| it == listener.secret.stream_key));
        assert_eq!(listener.refuse(&heard), []);
    }

    #[test]
    fn a_recorded_handshake_is_not_admitted_again() {
        let mut listener = Listener::new();
        let (stream, mut call) = Call::start(listener.address, &listener.secret, 3, 5).unwrap();
        let challenge = call.unsent.clone();
        while !call.advance(&stream).unwrap() {
            listener.admit();
        }
        while listener.admit().is_empty() {}
        let transcript = call.transcript.with(&call.answer[..NONCE_BYTES]);
        let recording = [&challenge[..], &transcript.tag(Purpose::Proof)].concat();
        assert_eq!(listener.refuse(&recording).len(), ANSWER_BYTES);
    }

    #[test]
    fn a_greeting_works_only_with_its_secret_and_at_its_addressee() {
        let secret = Secret::generate().unwrap();
        let greeting: [u8; GREETING_BYTES] = secret.greeting(3, 5).try_into().unwrap();
        assert!(!greeting.windows(16).any(|it| it == secret.stream_key));
        assert_eq!(secret.greeter(&greeting, 5), Some(3));
        assert_eq!(secret.greeter(&greeting, 4), None);
        assert_eq!(Secret::generate().unwrap().greeter(&greeting, 5), None);
    }
}
