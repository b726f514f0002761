//! RDMA writes to a peer's published memory.
//!
//! A short one is copied, as a frame is. A long one goes straight from its source, if that is worth keeping registered.

use slab::Slab;

use super::device::{Action, Data, Device, Doorbell};
use super::endpoint::Transfer;
use super::memory::{Reference, Registry};
use super::port::OpenPort;
use crate::MIN_EAGER_BYTES;
use crate::fault::Fault;
use crate::remote::{Key, Start};
use crate::span::RawSpan;
use crate::tuning::RC_FRAME_BYTES;

const _: () = assert!(
    RC_FRAME_BYTES >= MIN_EAGER_BYTES,
    "a short write must fit a slot"
);

/// One call of [`Transport::write`](crate::Transport::write).
pub struct Write {
    pub rank: usize,
    pub token: usize,
    pub key: Key,
    pub data: RawSpan,
}

#[derive(Default)]
pub struct Writes {
    /// The long ones that are under way, each with the registration of its source.
    pending: Slab<(Write, Reference)>,
    /// Whether one has found no room since the last completion.
    pub is_blocked: bool,
    /// All that has been written, and what of it has not been copied.
    pub bytes: u64,
    pub zero_copy_bytes: u64,
}

impl Writes {
    /// Starts `write` on the send queue of its peer.
    pub fn start(
        &mut self,
        port: &mut OpenPort<impl Device>,
        registry: &mut Registry,
        queue: usize,
        write: Write,
    ) -> Result<Start, Fault> {
        let Write { key, data, .. } = write;
        let action = Action::Write {
            address: key.address,
            remote_key: key.remote_key,
        };
        let endpoint = &mut port.endpoint;
        let start = if data.len() <= RC_FRAME_BYTES {
            let payload = crate::Payload::Contiguous(data);
            match endpoint.try_send(queue, action, &[], payload)? {
                true => Start::Done,
                false => Start::Full,
            }
        } else if !endpoint.has_room(queue) {
            Start::Full
        } else if data.len() <= port.local.probe.max_message_bytes
            && let Some(reference) = registry.lasting(&mut endpoint.device, data)
        {
            let memory = Data::Registered {
                memory: data,
                local_key: reference.keys.local_key,
            };
            let id = Transfer::Write(self.pending.insert((write, reference)));
            endpoint.transfer(queue, action, memory, id, Doorbell::Now)?;
            self.zero_copy_bytes += data.len() as u64;
            Start::Pending
        } else {
            return Ok(Start::Refused);
        };
        match start {
            Start::Full => self.is_blocked = true,
            _ => self.bytes += data.len() as u64,
        }
        Ok(start)
    }

    /// Takes the completion of a long one.
    pub fn end(&mut self, device: &mut impl Device, registry: &mut Registry, id: usize) -> Write {
        let (write, reference) = self.pending.remove(id);
        registry.release(device, reference);
        write
    }
}
