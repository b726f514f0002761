//! Authentication: the job's secret, and a TCP listener that admits a connection only once it has shown that secret.
//!
//! The first bytes on a connection are a greeting: a magic number, the secret, and the numbers of both ends. A member
//! is a rank or, in the agents' ring, a node.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::{fmt, fs::File};

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use serde::{Deserialize, Serialize};

const MAGIC_AND_VERSION: [u8; 12] = *b"\0rmpi-gt\x01\0\0\0";
/// The length of what [`Secret::greeting`] returns.
pub const GREETING_BYTES: usize = 36;
const STREAM_KEY_BYTES: usize = 16;
const _: () =
    assert!(GREETING_BYTES == MAGIC_AND_VERSION.len() + STREAM_KEY_BYTES + 2 * size_of::<u32>());
// A greeting has 32 bits for each member's number.
const _: () = assert!(crate::MAX_RANKS <= u32::MAX as usize);
/// Connections that may be waiting to authenticate at once, besides one for each real peer. Past that the oldest is
/// closed, so that strangers cannot use up the descriptors.
const SPARE_CANDIDATES: usize = 64;

/// Random bytes known only to one job's processes.
#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct Secret {
    /// Shown on connections.
    pub stream_key: [u8; STREAM_KEY_BYTES],
    /// Shown in each datagram.
    pub datagram_key: u64,
    /// Seeds the numbers that the fabric itself checks, such as the Q_Key.
    pub fabric_seed: u64,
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

    /// What member `from` of the job writes first on a connection to member `to`.
    pub fn greeting(&self, from: usize, to: usize) -> Vec<u8> {
        [
            &MAGIC_AND_VERSION[..],
            &self.stream_key,
            &(to as u32).to_le_bytes(),
            &(from as u32).to_le_bytes(),
        ]
        .concat()
    }

    /// Who sent `greeting`, if it has the secret and is meant for member `to`.
    pub fn greeter(&self, greeting: &[u8; GREETING_BYTES], to: usize) -> Option<usize> {
        let (proof, from) = greeting.split_last_chunk::<4>()?;
        // No early exit: the time taken must not tell how much was right.
        let difference = proof
            .iter()
            .zip(self.greeting(0, to))
            .fold(0, |sum, (got, wanted)| sum | (got ^ wanted));
        (difference == 0).then_some(u32::from_le_bytes(*from) as usize)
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
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// A listener, and the connections to it that have not yet shown the secret.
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
    greeting: [u8; GREETING_BYTES],
    filled: usize,
}

impl Gate {
    /// Guards `listener` for `member`, to whom up to `peers` others may connect. An event for `token` means that
    /// [`Self::admit`] may have a connection.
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
        for candidate in std::mem::take(&mut self.candidates) {
            self.authenticate(candidate, registry, &mut admitted)?;
        }
        loop {
            match self.listener.accept() {
                Ok((mut stream, _)) => {
                    registry.register(&mut stream, self.token, Interest::READABLE)?;
                    let candidate = Candidate {
                        stream,
                        greeting: [0; GREETING_BYTES],
                        filled: 0,
                    };
                    self.authenticate(candidate, registry, &mut admitted)?;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(admitted),
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::Interrupted | ErrorKind::ConnectionAborted
                    ) => {}
                // The process may be out of descriptors: close the oldest unauthenticated connection and try again.
                Err(_) if self.candidates.pop_front().is_some() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Reads more of a candidate's greeting, and then admits it, closes it, or keeps it for later.
    fn authenticate(
        &mut self,
        mut candidate: Candidate,
        registry: &Registry,
        admitted: &mut Vec<(usize, TcpStream)>,
    ) -> io::Result<()> {
        while candidate.filled < GREETING_BYTES {
            match candidate
                .stream
                .read(&mut candidate.greeting[candidate.filled..])
            {
                Ok(count @ 1..) => candidate.filled += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    if self.candidates.len() == self.max_candidates {
                        self.candidates.pop_front();
                    }
                    self.candidates.push_back(candidate);
                    return Ok(());
                }
                _ => return Ok(()),
            }
        }
        if let Some(from) = self.secret.greeter(&candidate.greeting, self.member) {
            registry.deregister(&mut candidate.stream)?;
            admitted.push((from, candidate.stream));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_works_only_with_its_secret_and_at_its_addressee() {
        let secret = Secret::generate().unwrap();
        let greeting = secret.greeting(3, 5).try_into().unwrap();
        assert_eq!(secret.greeter(&greeting, 5), Some(3));
        assert_eq!(secret.greeter(&greeting, 4), None);
        assert_eq!(Secret::generate().unwrap().greeter(&greeting, 5), None);
    }
}
