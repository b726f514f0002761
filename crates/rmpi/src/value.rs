//! Messages of anything that serde can encode. Encoding and decoding happen outside the engine.

use rmpi_engine::{Element, Message, RawSpanMut, SendMode, codec};
use serde::{Serialize, de::DeserializeOwned};

use crate::point::{message, selector};
use crate::{Comm, Error, ErrorKind, Result, Source, Status, Tag, TagFilter};

fn encode<V: Serialize + ?Sized>(value: &V, call: std::fmt::Arguments) -> Result<Vec<u8>> {
    codec::encode(value).map_err(|reason| {
        Error::new(
            ErrorKind::InvalidArgument,
            format!("{call}: cannot encode the value: {reason}"),
        )
    })
}

fn decode<V: DeserializeOwned>(bytes: &[u8], call: std::fmt::Arguments) -> Result<V> {
    let name = std::any::type_name::<V>();
    codec::decode(bytes).map_err(|reason| {
        Error::new(
            ErrorKind::Decode,
            format!("{call}: the value is no {name}: {reason}"),
        )
    })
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
/// [`ErrorKind::Decode`]. The encoding does not describe itself, so `untagged` and `flatten` do not work.
impl Comm {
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
        let message = Message {
            element: Element::VALUE,
            ..unsafe { message(to, tag, &bytes) }
        };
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
        Ok((
            decode(
                &bytes,
                format_args!("recv_value from {}", selector(status.source, status.tag)),
            )?,
            status,
        ))
    }

    /// Replaces every other rank's `value` with the root's. Collective.
    #[track_caller]
    pub fn broadcast_value<V: Serialize + DeserializeOwned>(
        &self,
        root: usize,
        value: &mut V,
    ) -> Result<()> {
        const NAME: &str = "broadcast_value";
        let mut bytes = if self.rank() == root {
            encode(value, format_args!("{NAME}"))?
        } else {
            Vec::new()
        };
        let mut length = [bytes.len()];
        // SAFETY: the array outlasts the call.
        let span = unsafe { RawSpanMut::of(&mut length) };
        self.call(NAME, |engine, comm| {
            engine.broadcast(comm, root, Element::VALUE, span)
        })?;
        bytes.resize(length[0], 0);
        // SAFETY: the vector outlasts the call.
        let span = unsafe { RawSpanMut::of(&mut bytes) };
        self.call(NAME, |engine, comm| {
            engine.broadcast(comm, root, Element::VALUE, span)
        })?;
        if self.rank() != root {
            *value = decode(&bytes, format_args!("{NAME} from rank {root}"))?;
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
        self.gather_as(
            NAME,
            Element::VALUE,
            root,
            &[mine.len()],
            &mut lengths,
            None,
        )?;
        let mut all = vec![0; lengths.iter().sum()];
        self.gather_as(NAME, Element::VALUE, root, &mine, &mut all, Some(&lengths))?;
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
        self.allgather_as(NAME, Element::VALUE, &[mine.len()], &mut lengths, None)?;
        let mut all = vec![0; lengths.iter().sum()];
        self.allgather_as(NAME, Element::VALUE, &mine, &mut all, Some(&lengths))?;
        decode_each(&all, &lengths, NAME)
    }
}
