//! A collective as direct messages, on the communicator's twin. Derived datatypes are packed as they go.

use std::rc::Rc;

use rmpi_engine::{Element, Message, Request, Selector, SendMode};

use crate::buffer::Buffer;
use crate::call::Mpi;
use crate::communicator::Comm;
use crate::failure::Outcome;
use crate::overlap::Footprint;
use crate::request::{Pending, Role};
use crate::scratch::Scratch;

/// The other end of a message. The rank is absent beyond the edge of a grid.
pub struct Peer {
    pub rank: Option<usize>,
    pub tag: u32,
}

/// The messages in one direction. Each buffer goes with the peer of its index.
#[derive(Default)]
pub struct Messages {
    pub peers: Vec<Peer>,
    pub buffers: Vec<Buffer>,
}

impl Messages {
    fn each(&self) -> impl Iterator<Item = (usize, u32, &Buffer)> {
        let pairs = self.peers.iter().zip(&self.buffers);
        pairs.filter_map(|(peer, buffer)| Some((peer.rank?, peer.tag, buffer)))
    }
}

/// Replaces each of `sent` that a receive might overwrite with a copy, and gives the memory of the copies.
fn copy_overlapping(sent: &mut [Buffer], received: &[Buffer]) -> Outcome<Vec<Scratch>> {
    let written = Footprint::of(received.iter().map(Buffer::bounds));
    // The footprint spares most buffers the comparison with each receive.
    let is_at_risk = |buffer: &Buffer| {
        written.overlaps(buffer.bounds()) && received.iter().any(|it| it.may_overlap(buffer))
    };
    let mut copies = Vec::new();
    for buffer in sent.iter_mut().filter(|it| is_at_risk(it)) {
        let copy = Scratch::copy_of(buffer.data.readable())?;
        *buffer = Buffer::of_bytes(copy.bytes);
        copies.push(copy);
    }
    Ok(copies)
}

pub fn start(mpi: Mpi, comm: Rc<Comm>, mut sent: Messages, received: Messages) -> Outcome<Pending> {
    let copies = copy_overlapping(&mut sent.buffers, &received.buffers)?;
    let twin = comm.twin();
    let requests = mpi.call(|engine| {
        let mut requests = Vec::with_capacity(sent.buffers.len() + received.buffers.len());
        for (rank, tag, buffer) in received.each() {
            let from = Selector {
                source: Some(rank),
                tag: Some(tag),
            };
            requests.push(engine.irecv(twin, from, buffer.destination())?);
        }
        for (to, tag, buffer) in sent.each() {
            let message = Message {
                to,
                tag,
                element: Element::OPAQUE,
                data: buffer.data.readable(),
            };
            requests.push(engine.isend(twin, message, SendMode::Standard)?);
        }
        Ok(requests)
    })?;
    let pending = Pending::new(Request::Done, Role::Collective, comm);
    Ok(pending
        .and(requests)
        .keeping(Rc::new((sent, received, copies))))
}
