//! Messages of anything that serde can encode. Encoding and decoding happen outside the engine.

use std::io::{self, Read};
use std::panic::Location;

use rmpi_control::codec;
use rmpi_engine::{Call, Element, LentVec, Message, SendMode};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use crate::collective::calls;
use crate::pieces::Pieces;
use crate::point::{message, selector};
use crate::{Access, Comm, Error, ErrorKind, Result, Source, Status, Tag, TagFilter, Transfer};

/// Makes a value carry the names and the types of its fields, at some cost in size and time.
///
/// A type needs this if it has serde's `tag`, `untagged`, `flatten` or `skip_serializing_if`, or holds any JSON.
///
/// ```
/// use rmpi::SelfDescribing;
///
/// #[derive(serde::Serialize, serde::Deserialize, PartialEq, Debug)]
/// #[serde(tag = "kind")]
/// enum Solver { Direct, Iterative { steps: u32 } }
///
/// rmpi::local(2, |world| {
///     let mut solver = SelfDescribing(if world.rank() == 0 { Solver::Iterative { steps: 9 } } else { Solver::Direct });
///     world.broadcast_value(0, &mut solver)?;
///     assert_eq!(solver.0, Solver::Iterative { steps: 9 });
///     Ok(())
/// })?;
/// # Ok::<(), rmpi::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SelfDescribing<V>(pub V);

/// It is the bytes of the value in CBOR.
impl<V: Serialize> Serialize for SelfDescribing<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::new();
        ciborium::into_writer(&self.0, &mut bytes).map_err(ser::Error::custom)?;
        serializer.serialize_bytes(&bytes)
    }
}

impl<'de, V: DeserializeOwned> Deserialize<'de> for SelfDescribing<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes: Vec<u8> = serde_bytes::deserialize(deserializer)?;
        ciborium::from_reader(&bytes[..])
            .map(Self)
            .map_err(de::Error::custom)
    }
}

const ADVICE: &str = "If the type has serde's `tag`, `untagged`, `flatten` or `skip_serializing_if`, or holds any JSON, \
                      wrap it in rmpi::SelfDescribing on every rank.";

/// # Safety
/// As for [`message`].
unsafe fn value_message(to: usize, tag: Tag, bytes: &[u8]) -> Message {
    Message {
        element: Element::VALUE,
        // SAFETY: the caller's.
        ..unsafe { message(to, tag, bytes) }
    }
}

pub(crate) fn encode<V: Serialize + ?Sized>(
    value: &V,
    call: std::fmt::Arguments,
) -> Result<Vec<u8>> {
    codec::encode(value).map_err(|reason| cannot_encode(call, &reason))
}

fn cannot_encode(call: std::fmt::Arguments, reason: &str) -> Error {
    let message = format!("{call}: cannot encode the value: {reason}\n  {ADVICE}");
    Error::new(ErrorKind::InvalidArgument, message)
}

pub(crate) fn decode<V: DeserializeOwned>(bytes: &[u8], call: std::fmt::Arguments) -> Result<V> {
    codec::decode(bytes).map_err(|reason| cannot_decode::<V>(call, &reason))
}

fn cannot_decode<V>(call: std::fmt::Arguments, reason: &str) -> Error {
    let name = std::any::type_name::<V>();
    let advice = match reason {
        codec::NEEDS_NAMES => ADVICE,
        _ => "Receive it as the type that was sent, with the same fields and serde attributes.",
    };
    let message = format!("{call}: the value is no {name}: {reason}\n  {advice}");
    Error::new(ErrorKind::Decode, message)
}

fn decode_received<V: DeserializeOwned>(
    call: &str,
    bytes: &[u8],
    status: Status,
) -> Result<(V, Status)> {
    let from = selector(status.source, status.tag);
    Ok((decode(bytes, format_args!("{call} from {from}"))?, status))
}

fn decode_each<V: DeserializeOwned>(
    mut bytes: &[u8],
    lengths: &[usize],
    call: &str,
) -> Result<Vec<V>> {
    let next = |(rank, &length): (usize, &usize)| {
        decode(
            bytes.split_off(..length).unwrap_or_default(),
            format_args!("{call} from rank {rank}"),
        )
    };
    lengths.iter().enumerate().map(next).collect()
}

/// A value can be received only as a value. Its type is not checked, but bytes that do not fit it exactly are
/// [`ErrorKind::Decode`]. The encoding is compact, and some types need [`SelfDescribing`].
impl<A: Access> Comm<A> {
    /// Sends one value.
    ///
    /// ```
    /// rmpi::local(2, |world| {
    ///     if world.rank() == 0 {
    ///         return world.send_value(1, rmpi::Tag(0), &("job", vec![1u32, 2]));
    ///     }
    ///     let (value, _) = world.recv_value::<(String, Vec<u32>)>(0, rmpi::Tag(0))?;
    ///     assert_eq!(value, ("job".into(), vec![1, 2]));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn send_value<V: Serialize + ?Sized>(&self, to: usize, tag: Tag, value: &V) -> Result<()> {
        let bytes = encode(
            value,
            format_args!("send_value to rank {to}, tag {}", tag.0),
        )?;
        // SAFETY: the vector outlasts the call.
        let message = unsafe { value_message(to, tag, &bytes) };
        self.call("send_value", |engine, comm| {
            engine.send(comm, message, SendMode::Standard)
        })
    }

    /// Receives one value.
    #[track_caller]
    pub fn recv_value<V: DeserializeOwned>(
        &self,
        from: impl Source,
        tag: impl TagFilter,
    ) -> Result<(V, Status)> {
        let (bytes, status) = self.recv_sized("recv_value", selector(from, tag), Element::VALUE)?;
        decode_received("recv_value", &bytes, status)
    }

    /// Starts a [`send_value`](Self::send_value). The value is encoded at once.
    #[track_caller]
    pub fn start_send_value<V: Serialize + ?Sized>(
        &self,
        to: usize,
        tag: Tag,
        value: &V,
    ) -> Result<Transfer<(), A>> {
        self.start_value("start_send_value", to, tag, value)
    }

    #[track_caller]
    fn start_value<V: Serialize + ?Sized>(
        &self,
        name: &'static str,
        to: usize,
        tag: Tag,
        value: &V,
    ) -> Result<Transfer<(), A>> {
        let bytes = encode(value, format_args!("{name} to rank {to}, tag {}", tag.0))?;
        self.start(
            name,
            bytes,
            None,
            |engine, comm, bytes| {
                // SAFETY: the transfer keeps the bytes.
                engine.isend(
                    comm,
                    unsafe { value_message(to, tag, bytes) },
                    SendMode::Standard,
                )
            },
            |_, _| Ok(()),
        )
    }

    /// Starts a [`recv_value`](Self::recv_value). The value is decoded by whoever waits for it.
    #[track_caller]
    pub fn start_recv_value<V: DeserializeOwned + 'static>(
        &self,
        from: impl Source,
        tag: impl TagFilter,
    ) -> Result<Transfer<(V, Status), A>> {
        self.start(
            "start_recv_value",
            Vec::new(),
            None,
            |engine, comm, bytes| {
                // SAFETY: the transfer keeps the vector.
                engine.irecv_vec(comm, selector(from, tag), Element::VALUE, unsafe {
                    LentVec::new(bytes)
                })
            },
            |bytes, status| decode_received("start_recv_value", &bytes, status),
        )
    }

    /// Sends one value and receives another, so that ranks can do it to each other without a deadlock.
    #[track_caller]
    pub fn sendrecv_value<V: Serialize + ?Sized, W: DeserializeOwned>(
        &self,
        to: usize,
        value: &V,
        from: impl Source,
        tag: Tag,
    ) -> Result<(W, Status)> {
        const NAME: &str = "sendrecv_value";
        let from = selector(from, tag);
        self.call(NAME, |engine, comm| engine.check_source(comm, from))?;
        let send = self.start_value(NAME, to, tag, value)?;
        let (bytes, status) = self.recv_sized(NAME, from, Element::VALUE)?;
        send.wait()?;
        decode_received(NAME, &bytes, status)
    }

    /// Replaces every other rank's `value` with the root's. Collective.
    ///
    /// It goes in pieces as it is encoded, so no rank needs memory for a second copy. The root encodes it twice, at first
    /// only for its length.
    #[track_caller]
    pub fn broadcast_value<V: Serialize + DeserializeOwned>(
        &self,
        root: usize,
        value: &mut V,
    ) -> Result<()> {
        const NAME: &str = "broadcast_value";
        let call = Call {
            name: NAME,
            site: Some(Location::caller()),
        };
        let is_root = self.rank() == root;
        let len = is_root
            .then(|| codec::encode_into(value, &mut io::sink()))
            .transpose();
        let len = len.map_err(|reason| cannot_encode(format_args!("{NAME}"), &reason))?;
        let _turn = self.take_turn(NAME)?;
        let (mut pieces, len) = Pieces::open(self, call, root, len.unwrap_or(0))?;
        let is_whole = is_root && codec::encode_into(value, &mut pieces).is_ok();
        let decoded = (!is_root).then(|| codec::decode_from((&mut pieces).take(len as u64), len));
        if !pieces.close(is_whole)? {
            let message =
                format!("{NAME}: the value of rank {root} has changed while it was encoded");
            return Err(Error::new(ErrorKind::Decode, message));
        }
        if let Some(decoded) = decoded {
            *value = decoded.map_err(|reason| {
                cannot_decode::<V>(format_args!("{NAME} from rank {root}"), &reason)
            })?;
        }
        Ok(())
    }

    /// Gives the root every rank's value, in rank order, and the others `None`. Collective.
    #[track_caller]
    pub fn gather_value<V: Serialize + DeserializeOwned>(
        &self,
        root: usize,
        value: &V,
    ) -> Result<Option<Vec<V>>> {
        const NAME: &str = "gather_value";
        let mine = encode(value, format_args!("{NAME}"))?;
        let mut lengths = vec![0; if self.rank() == root { self.size() } else { 0 }];
        let _turn = self.take_turn(NAME)?;
        self.step_of_values(
            NAME,
            Some(&[mine.len()]),
            &mut lengths,
            calls::gather(root, None),
        )?;
        let mut all = vec![0; lengths.iter().sum()];
        self.step_of_values(
            NAME,
            Some(&mine),
            &mut all,
            calls::gather(root, Some(&lengths)),
        )?;
        (self.rank() == root)
            .then(|| decode_each(&all, &lengths, NAME))
            .transpose()
    }

    /// Gives every rank every rank's value, in rank order. Collective.
    #[track_caller]
    pub fn allgather_value<V: Serialize + DeserializeOwned>(&self, value: &V) -> Result<Vec<V>> {
        const NAME: &str = "allgather_value";
        let mine = encode(value, format_args!("{NAME}"))?;
        let mut lengths = vec![0; self.size()];
        let _turn = self.take_turn(NAME)?;
        self.step_of_values(
            NAME,
            Some(&[mine.len()]),
            &mut lengths,
            calls::allgather(None),
        )?;
        let mut all = vec![0; lengths.iter().sum()];
        self.step_of_values(
            NAME,
            Some(&mine),
            &mut all,
            calls::allgather(Some(&lengths)),
        )?;
        decode_each(&all, &lengths, NAME)
    }

    /// Gives each rank its own of the root's `values`, which has one for each. Elsewhere they are not looked at. Collective.
    #[track_caller]
    pub fn scatter_value<V: Serialize + DeserializeOwned>(
        &self,
        root: usize,
        values: Option<Vec<V>>,
    ) -> Result<V> {
        const NAME: &str = "scatter_value";
        let values = values.filter(|_| self.rank() == root).unwrap_or_default();
        if self.rank() == root && values.len() != self.size() {
            let message = format!(
                "{NAME}: the root has {} values, but must have {}",
                values.len(),
                self.size()
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let parts = values
            .iter()
            .map(|value| encode(value, format_args!("{NAME}")));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let lengths: Vec<usize> = parts.iter().map(Vec::len).collect();
        let _turn = self.take_turn(NAME)?;
        let mut length = [0];
        self.step_of_values(
            NAME,
            Some(&lengths),
            &mut length,
            calls::scatter(root, None),
        )?;
        let mut mine = vec![0; length[0]];
        self.step_of_values(
            NAME,
            Some(&parts.concat()),
            &mut mine,
            calls::scatter(root, Some(&lengths)),
        )?;
        decode(&mine, format_args!("{NAME} from rank {root}"))
    }
}
