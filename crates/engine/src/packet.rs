//! The packets of the point-to-point protocols, and how each lies in a frame. `docs/protocols.md` shows them in use.
//!
//! | Packet | Label | Fields | Payload |
//! |---|---|---|---|
//! | `Eager` | see [`Envelope`] | the same; if it is synchronous, the third is the send | the first fragment |
//! | `Fragment` | | | the next fragment |
//! | `Rts` | see [`Envelope`] | the same | the send, its kind of [`Source`], and perhaps a key |
//! | `Cts` | the send | the receive and the kind of [`Wish`], offset, length | perhaps a key |
//! | `Data` | the receive | nothing, offset, and the length if it is written | a fragment, a key, or nothing |
//! | `Fin` | the send | [`Outcome`], offset, length | |
//! | `Cancel` | the send | the context | |
//! | `Throttle` | `is_on` | | |

use bytemuck::{Pod, Zeroable};
use rmpi_transport::{Header, Key, Span, WHOLE_BYTES};

use crate::envelope::{EAGER_KIND, Envelope};

/// A receiver refuses a longer eager message, so that a peer's mistake cannot make it allocate without bound.
pub const MAX_EAGER_BYTES: usize = 16 << 20;

/// The low byte of [`Header::detail`]. Its two low bits tell the transport what to count.
mod kind {
    use rmpi_transport::Header;

    pub const EAGER: u8 = super::EAGER_KIND;
    pub const EAGER_SYNC: u8 = 4 | EAGER;
    pub const FRAGMENT: u8 = Header::CARRIES_DATA as u8;
    pub const DATA: u8 = 4 | FRAGMENT;
    pub const RTS: u8 = Header::OPENS_MESSAGE as u8;
    pub const CTS: u8 = 4;
    pub const DATA_EXPOSED: u8 = 8;
    pub const FIN: u8 = 12;
    pub const THROTTLE: u8 = 16;
    pub const DATA_WRITTEN: u8 = 20;
    pub const CANCEL: u8 = 24;
}

/// A send or a receive is named by the id that its own rank gave it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Packet {
    /// Opens a message that is sent without waiting. If it names its send, that waits for a `Fin`.
    Eager {
        envelope: Envelope,
        send: Option<u32>,
    },
    /// Continues the sender's last eager message.
    Fragment,
    /// Request to send: opens a message whose data waits for its receive.
    Rts {
        envelope: Envelope,
        send: u32,
        source: Source,
    },
    /// Clear to send: the receive wants a part of the message.
    Cts {
        send: u32,
        receive: u32,
        part: Part,
        wish: Wish,
    },
    /// The next bytes of a part that was cleared.
    Data {
        receive: u32,
        offset: usize,
        content: Content,
    },
    /// The send is matched, and its receiver needs nothing more of this part.
    Fin {
        send: u32,
        part: Part,
        outcome: Outcome,
    },
    /// Asks for a send back, unless a receive has matched it.
    Cancel { send: u32, context: u64 },
    /// Whether the receiver is out of room for eager messages.
    Throttle { is_on: bool },
}

/// Some bytes of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Part {
    pub offset: usize,
    pub bytes: usize,
}

impl Part {
    pub fn first(bytes: usize) -> Self {
        Self { offset: 0, bytes }
    }

    /// Whether it lies within a message of `bytes`.
    pub fn is_within(self, bytes: usize) -> bool {
        self.offset <= bytes && self.bytes <= bytes - self.offset
    }

    pub fn range(self) -> std::ops::Range<usize> {
        self.offset..self.offset + self.bytes
    }
}

/// What an RTS says of the sender's data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// It must be packed, and so can come only in frames.
    Scattered,
    /// It lies in one block.
    Contiguous,
    /// The receiver may read it by this key.
    Exposed(Key),
    /// The same, and the send may not wait for its receive. Without one, the receiver reads it into memory of its own.
    Prompt(Key),
}

impl Source {
    pub fn key(self) -> Option<Key> {
        match self {
            Self::Scattered | Self::Contiguous => None,
            Self::Exposed(key) | Self::Prompt(key) => Some(key),
        }
    }
}

/// How a CTS would like its part. Frames will always do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wish {
    Frames,
    /// Exposed, for the receiver to read.
    Exposed,
    /// Written by this key.
    Written(Key),
}

/// Where the bytes of a `Data` packet are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    /// They are its payload.
    Carried,
    /// The receiver reads them by this key, and answers with a FIN, or with a CTS if it cannot.
    Exposed(Key),
    /// So many have been written into the receive's buffer.
    Written(usize),
}

/// What has become of a message that a FIN is about.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Received,
    /// It was [prompt](Source::Prompt) and found no receive, so it has cost a copy after all.
    Unexpected,
    /// It is gone, as a `Cancel` has asked.
    Cancelled,
}

/// The rule of the protocol that a peer has broken.
#[derive(Debug, PartialEq)]
pub struct Violation(pub &'static str);

/// `Ok` if a peer has kept to `rule`.
#[inline]
pub fn require(is_kept: bool, rule: &'static str) -> Result<(), Violation> {
    if is_kept {
        Ok(())
    } else {
        Err(Violation(rule))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RtsBody {
    send: u32,
    /// The place of its variant in [`Source`].
    source: u32,
}

const _: () = assert!(
    size_of::<RtsBody>() + size_of::<Key>() <= WHOLE_BYTES,
    "no transport may cut an RTS"
);

/// The payload of a packet that carries no data.
#[derive(Default)]
pub struct Body {
    bytes: [u8; WHOLE_BYTES],
    len: usize,
}

impl Body {
    fn push<T: Pod>(&mut self, value: T) {
        self.bytes[self.len..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        self.len += size_of::<T>();
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// Whether a frame opens a standard eager message, so that its header is an [`Envelope`] as it stands.
#[inline(always)]
pub fn is_plain_eager(header: &Header) -> bool {
    header.detail as u8 == kind::EAGER
}

#[inline(always)]
fn with_kind(mut header: Header, kind: u8) -> Header {
    header.detail = header.detail & !0xff | u32::from(kind);
    header
}

impl Packet {
    #[inline]
    pub fn header(&self) -> Header {
        let plain = |kind: u8, label: u32, fields: [u64; 3]| Header {
            label,
            detail: kind.into(),
            fields,
        };
        let with_part = |first: u64, part: Part| [first, part.offset as u64, part.bytes as u64];
        match *self {
            Self::Eager {
                envelope,
                send: None,
            } => envelope.0,
            Self::Eager {
                mut envelope,
                send: Some(send),
            } => {
                debug_assert_eq!(envelope.0.fields[2], 0, "the send takes the third field");
                envelope.0.fields[2] = send.into();
                with_kind(envelope.0, kind::EAGER_SYNC)
            }
            Self::Fragment => plain(kind::FRAGMENT, 0, [0; 3]),
            Self::Rts { envelope, .. } => with_kind(envelope.0, kind::RTS),
            Self::Cts {
                send,
                receive,
                part,
                wish,
            } => {
                let first = u64::from(receive) | u64::from(wish == Wish::Exposed) << 32;
                plain(kind::CTS, send, with_part(first, part))
            }
            Self::Data {
                receive,
                offset,
                content,
            } => {
                let (kind, bytes) = match content {
                    Content::Carried => (kind::DATA, 0),
                    Content::Exposed(_) => (kind::DATA_EXPOSED, 0),
                    Content::Written(bytes) => (kind::DATA_WRITTEN, bytes),
                };
                plain(kind, receive, with_part(0, Part { offset, bytes }))
            }
            Self::Fin {
                send,
                part,
                outcome,
            } => plain(kind::FIN, send, with_part(outcome as u64, part)),
            Self::Cancel { send, context } => plain(kind::CANCEL, send, [context, 0, 0]),
            Self::Throttle { is_on } => plain(kind::THROTTLE, is_on.into(), [0; 3]),
        }
    }

    pub fn body(&self) -> Body {
        let mut body = Body::default();
        match *self {
            Self::Rts { send, source, .. } => {
                let kind = match source {
                    Source::Scattered => 0,
                    Source::Contiguous => 1,
                    Source::Exposed(_) => 2,
                    Source::Prompt(_) => 3,
                };
                body.push(RtsBody { send, source: kind });
                if let Some(key) = source.key() {
                    body.push(key);
                }
            }
            Self::Cts {
                wish: Wish::Written(key),
                ..
            }
            | Self::Data {
                content: Content::Exposed(key),
                ..
            } => body.push(key),
            _ => {}
        }
        body
    }

    #[inline]
    pub fn decode(header: &Header, payload: Span) -> Result<Self, Violation> {
        let [first, second, third] = header.fields;
        let mut envelope = Envelope(with_kind(*header, kind::EAGER));
        let part = Part {
            offset: second as usize,
            bytes: third as usize,
        };
        let data = |content| Self::Data {
            receive: header.label,
            offset: part.offset,
            content,
        };
        Ok(match header.detail as u8 {
            kind::EAGER => Self::Eager {
                envelope,
                send: None,
            },
            kind::EAGER_SYNC => {
                envelope.0.fields[2] = 0;
                Self::Eager {
                    envelope,
                    send: Some(third as u32),
                }
            }
            kind::FRAGMENT => Self::Fragment,
            kind::RTS => {
                require(
                    payload.len() >= size_of::<RtsBody>(),
                    "an RTS names its send",
                )?;
                let RtsBody { send, source } = payload.read(0);
                let rest = payload.part(size_of::<RtsBody>()..payload.len());
                let source = match source {
                    0 => Source::Scattered,
                    1 => Source::Contiguous,
                    2 => Source::Exposed(key(rest, envelope.bytes())?),
                    _ => Source::Prompt(key(rest, envelope.bytes())?),
                };
                Self::Rts {
                    envelope,
                    send,
                    source,
                }
            }
            kind::CTS => Self::Cts {
                send: header.label,
                receive: first as u32,
                part,
                wish: match first >> 32 {
                    0 if payload.is_empty() => Wish::Frames,
                    0 => Wish::Written(key(payload, part.bytes)?),
                    _ => Wish::Exposed,
                },
            },
            kind::DATA => data(Content::Carried),
            kind::DATA_EXPOSED => data(Content::Exposed(key(payload, 1)?)),
            kind::DATA_WRITTEN => data(Content::Written(part.bytes)),
            kind::FIN => Self::Fin {
                send: header.label,
                part,
                outcome: match first {
                    0 => Outcome::Received,
                    1 => Outcome::Unexpected,
                    _ => Outcome::Cancelled,
                },
            },
            kind::CANCEL => Self::Cancel {
                send: header.label,
                context: first,
            },
            kind::THROTTLE => Self::Throttle {
                is_on: header.label != 0,
            },
            _ => return Err(Violation("a packet is of a known kind")),
        })
    }
}

/// The key that is all of `payload`, for data of this length.
fn key(payload: Span, bytes: usize) -> Result<Key, Violation> {
    require(payload.len() == size_of::<Key>(), "a key comes whole")?;
    let key: Key = payload.read(0);
    require(key.bytes() >= bytes, "a key covers its data")?;
    Ok(key)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Element;

    #[test]
    fn every_packet_survives_the_wire() {
        let envelope = Envelope::new(6, u32::MAX, Element::of::<f64>(), 5 << 32);
        let key: Key = bytemuck::cast([0x77u8; size_of::<Key>()]);
        let (send, receive) = (1, u32::MAX);
        let part = Part {
            offset: 7 << 32,
            bytes: 9,
        };
        let sources = [
            Source::Scattered,
            Source::Contiguous,
            Source::Exposed(key),
            Source::Prompt(key),
        ];
        let contents = [
            Content::Carried,
            Content::Exposed(key),
            Content::Written(1 << 40),
        ];
        let outcomes = [Outcome::Received, Outcome::Unexpected, Outcome::Cancelled];
        let mut packets = vec![Packet::Fragment, Packet::Cancel { send, context: 6 }];
        packets.extend([None, Some(0)].map(|send| Packet::Eager { envelope, send }));
        packets.extend([false, true].map(|is_on| Packet::Throttle { is_on }));
        packets.extend(sources.map(|source| Packet::Rts {
            envelope,
            send,
            source,
        }));
        packets.extend(
            [Wish::Frames, Wish::Exposed, Wish::Written(key)].map(|wish| Packet::Cts {
                send,
                receive,
                part,
                wish,
            }),
        );
        packets.extend(contents.map(|content| Packet::Data {
            receive,
            offset: 1 << 40,
            content,
        }));
        packets.extend(outcomes.map(|outcome| Packet::Fin {
            send,
            part,
            outcome,
        }));
        for packet in packets {
            assert_eq!(
                Packet::decode(&packet.header(), packet.body().as_bytes().into()),
                Ok(packet)
            );
        }
    }
}
