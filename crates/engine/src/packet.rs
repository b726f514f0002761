//! The packets of the point-to-point protocols, and how each lies in a frame. `docs/protocols.md` shows them in use.
//!
//! | Packet | Label | Fields | Payload |
//! |---|---|---|---|
//! | `Eager` | see [`Envelope`] | the same; if it is synchronous, the third is the send | the first fragment |
//! | `Fragment` | | | the next fragment |
//! | `Rts` | see [`Envelope`] | the same | the send, whether its data is contiguous, and perhaps a region |
//! | `Cts` | the send | the receive and `is_last`, offset, length | perhaps a region |
//! | `Data` | the receive | offset | a fragment |
//! | `PutFin` | the receive | bytes | |
//! | `Fin` | the send | | |
//! | `Credit` | `is_granted` | | |

use bytemuck::{Pod, Zeroable};
use rmpi_transport::{Header, Region, Span, WHOLE_BYTES};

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
    pub const PUT_FIN: u8 = 8;
    pub const FIN: u8 = 12;
    pub const CREDIT: u8 = 16;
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
    /// Clear to send: the receive wants the next part of the message.
    Cts(Cts),
    /// A fragment of a part that was cleared.
    Data { receive: u32, offset: usize },
    /// The sender is done with the oldest region that it was given, and has put this much there.
    PutFin { receive: u32, bytes: usize },
    /// The receive is matched, and needs nothing more from the send.
    Fin { send: u32 },
    /// Whether the receiver has room for eager messages.
    Credit { is_granted: bool },
}

/// What an RTS says of the sender's data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// It must be packed, and so can come only as fragments.
    Scattered,
    /// The sender can put it.
    Contiguous,
    /// The receiver can also get it from this region.
    Registered(Region),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cts {
    pub send: u32,
    pub receive: u32,
    pub offset: usize,
    pub bytes: usize,
    /// Where the sender may put the part. It may send fragments instead.
    pub target: Option<Region>,
    /// Whether the receive wants nothing after this part, even if the message goes on.
    pub is_last: bool,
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
    is_contiguous: u32,
}

const _: () = assert!(
    size_of::<RtsBody>() + size_of::<Region>() <= WHOLE_BYTES,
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
            Self::Cts(Cts {
                send,
                receive,
                offset,
                bytes,
                is_last,
                ..
            }) => plain(
                kind::CTS,
                send,
                [
                    u64::from(receive) | u64::from(is_last) << 32,
                    offset as u64,
                    bytes as u64,
                ],
            ),
            Self::Data { receive, offset } => plain(kind::DATA, receive, [offset as u64, 0, 0]),
            Self::PutFin { receive, bytes } => plain(kind::PUT_FIN, receive, [bytes as u64, 0, 0]),
            Self::Fin { send } => plain(kind::FIN, send, [0; 3]),
            Self::Credit { is_granted } => plain(kind::CREDIT, is_granted.into(), [0; 3]),
        }
    }

    pub fn body(&self) -> Body {
        let mut body = Body::default();
        match *self {
            Self::Rts { send, source, .. } => {
                body.push(RtsBody {
                    send,
                    is_contiguous: (source != Source::Scattered).into(),
                });
                if let Source::Registered(region) = source {
                    body.push(region);
                }
            }
            Self::Cts(Cts {
                target: Some(region),
                ..
            }) => body.push(region),
            _ => {}
        }
        body
    }

    #[inline]
    pub fn decode(header: &Header, payload: Span) -> Result<Self, Violation> {
        let [first, second, third] = header.fields;
        let mut envelope = Envelope(with_kind(*header, kind::EAGER));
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
                let RtsBody {
                    send,
                    is_contiguous,
                } = payload.read(0);
                let source =
                    match region(payload.part(size_of::<RtsBody>()..payload.len()), second)? {
                        Some(region) => Source::Registered(region),
                        None if is_contiguous != 0 => Source::Contiguous,
                        None => Source::Scattered,
                    };
                Self::Rts {
                    envelope,
                    send,
                    source,
                }
            }
            kind::CTS => Self::Cts(Cts {
                send: header.label,
                receive: first as u32,
                offset: second as usize,
                bytes: third as usize,
                target: region(payload, third)?,
                is_last: first >> 32 != 0,
            }),
            kind::DATA => Self::Data {
                receive: header.label,
                offset: first as usize,
            },
            kind::PUT_FIN => Self::PutFin {
                receive: header.label,
                bytes: first as usize,
            },
            kind::FIN => Self::Fin { send: header.label },
            kind::CREDIT => Self::Credit {
                is_granted: header.label != 0,
            },
            _ => return Err(Violation("a packet is of a known kind")),
        })
    }
}

/// The region that is all of `payload`, if there is one, for data of this length.
fn region(payload: Span, bytes: u64) -> Result<Option<Region>, Violation> {
    if payload.is_empty() {
        return Ok(None);
    }
    require(
        payload.len() == size_of::<Region>(),
        "a packet ends with a whole region or none",
    )?;
    let region: Region = payload.read(0);
    require(region.bytes >= bytes, "a region covers its data")?;
    Ok(Some(region))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Element;

    #[test]
    fn every_packet_survives_the_wire() {
        let envelope = Envelope::new(6, u32::MAX, Element::of::<f64>(), 5 << 32);
        let region = Region {
            address: u64::MAX,
            bytes: 5 << 32,
            key: 3,
            id: 4,
        };
        let cts = Cts {
            send: 1,
            receive: u32::MAX,
            offset: 7 << 32,
            bytes: 9,
            target: None,
            is_last: false,
        };
        for packet in [
            Packet::Eager {
                envelope,
                send: None,
            },
            Packet::Eager {
                envelope,
                send: Some(0),
            },
            Packet::Fragment,
            Packet::Rts {
                envelope,
                send: 8,
                source: Source::Scattered,
            },
            Packet::Rts {
                envelope,
                send: 8,
                source: Source::Contiguous,
            },
            Packet::Rts {
                envelope,
                send: 8,
                source: Source::Registered(region),
            },
            Packet::Cts(cts),
            Packet::Cts(Cts {
                target: Some(region),
                is_last: true,
                ..cts
            }),
            Packet::Data {
                receive: 2,
                offset: 1 << 40,
            },
            Packet::PutFin {
                receive: 2,
                bytes: 1 << 40,
            },
            Packet::Fin { send: 3 },
            Packet::Credit { is_granted: false },
            Packet::Credit { is_granted: true },
        ] {
            assert_eq!(
                Packet::decode(&packet.header(), packet.body().as_bytes().into()),
                Ok(packet)
            );
        }
    }
}
