//! A simulated fabric: the queues of each node, and the wire that carries their requests out.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmpi_verbs::Probe;
use slab::Slab;

use crate::span::{RawSpan, RawSpanMut, Span};
use crate::verbs::device::{Access, Action, Completion, Path, QpCapabilities, Service};
use crate::verbs::pool::GRH_BYTES;

#[derive(Clone)]
pub struct Model {
    /// Only the GID and the P_Key that it names work.
    pub probe: Probe,
    pub max_inline_bytes: usize,
}

pub(super) struct Request {
    pub(super) id: u64,
    pub(super) action: Action,
    /// Data that is not inline is read only when the request is carried out.
    pub(super) data: Result<(RawSpan, u32), Vec<u8>>,
    pub(super) is_signalled: bool,
}

pub(super) struct Queue {
    pub(super) number: u32,
    pub(super) capabilities: QpCapabilities,
    pub(super) service: Option<Service>,
    pub(super) receives: VecDeque<(u64, RawSpanMut)>,
    pub(super) requests: VecDeque<Request>,
    /// How many of the last requests wait for their doorbell.
    pub(super) unrung: usize,
    /// Entries in use, and how many of them are done but not yet covered by a signalled completion.
    pub(super) used: usize,
    pub(super) unsignalled: usize,
    /// The writes that its peer has made and that have not landed, each with its key and address. They are complete,
    /// and lie in the adapter until a send or a read follows them.
    pub(super) unlanded: Vec<(u32, usize, Vec<u8>)>,
}

#[derive(Default)]
pub struct Node {
    pub(super) queues: Slab<Queue>,
    pub(super) shared_receives: VecDeque<(u64, RawSpanMut)>,
    /// Each with its queue and the entries that polling it frees.
    pub(super) completions: VecDeque<(Completion, usize, usize)>,
    pub(super) capacity: usize,
    pub(super) regions: HashMap<u32, (Range<usize>, Access)>,
    pub(super) paths: Vec<Path>,
    pub(super) made: u32,
    /// The two ends of the completion channel, if a rank may sleep on it.
    pub(super) channel: Option<(UnixDatagram, UnixDatagram)>,
    pub(super) is_armed: bool,
    pub(super) is_closed: bool,
    pub outage: Option<&'static str>,
    pub locked_bytes: usize,
    pub most_connections: usize,
    /// How often an RC message has found no receive.
    pub not_ready: usize,
    pub doorbells: usize,
    pub requests: usize,
}

pub struct Fabric {
    pub now: Duration,
    pub random: fastrand::Rng,
    /// The chance that a datagram is lost, and that it is doubled or delayed.
    pub loss: f64,
    pub models: Vec<Model>,
    pub nodes: Vec<Node>,
    transmitted: u64,
    /// By when they arrive.
    wire: BTreeMap<(Duration, u64), Datagram>,
}

/// The node, queue pair and Q_Key that it is for, and its bytes.
type Datagram = (usize, u32, u32, Vec<u8>);

impl Node {
    #[cfg(feature = "simulator")]
    pub fn add_channel(&mut self) -> std::io::Result<()> {
        self.channel
            .insert(UnixDatagram::pair()?)
            .1
            .set_nonblocking(true)
    }

    pub(super) fn check_key(&self, key: u32, address: usize, len: usize, allowed: &[Access]) {
        let (region, access) = self.regions.get(&key).expect("the key is registered");
        assert!(
            region.start <= address && address + len <= region.end,
            "out of bounds"
        );
        assert!(allowed.contains(access), "{access:?} does not allow this");
    }

    fn land_writes(&mut self, queue: usize) {
        for (key, address, bytes) in std::mem::take(&mut self.queues[queue].unlanded) {
            self.check_key(key, address, bytes.len(), &[Access::Window]);
            // SAFETY: the memory is registered for this.
            unsafe { RawSpanMut::new(std::ptr::with_exposed_provenance_mut(address), bytes.len()) }
                .copy_from(bytes[..].into());
        }
    }

    fn complete(&mut self, id: u64, queue: usize, bytes: usize, immediate: u32, frees: usize) {
        assert!(
            self.completions.len() < self.capacity,
            "the completion queue overran"
        );
        self.completions.push_back((
            Completion {
                id,
                queue_number: self.queues[queue].number,
                outcome: Ok(bytes),
                immediate,
            },
            queue,
            frees,
        ));
        if let Some((ours, _)) = self
            .channel
            .as_ref()
            .filter(|_| std::mem::take(&mut self.is_armed))
        {
            ours.send(&[0]).unwrap();
        }
    }

    fn queue_numbered(&self, number: u32) -> Option<usize> {
        self.queues
            .iter()
            .find(|(_, queue)| queue.number == number)
            .map(|(handle, _)| handle)
    }
}

fn land(slot: RawSpanMut, bytes: &[u8]) {
    assert!(bytes.len() <= slot.len(), "the receive is too short");
    slot.copy_from(bytes.into());
}

pub(super) fn to_vec(memory: Span) -> Vec<u8> {
    let mut bytes = Vec::new();
    memory.append_to(&mut bytes);
    bytes
}

impl Fabric {
    pub fn new(seed: u64, loss: f64, models: Vec<Model>) -> Arc<Mutex<Self>> {
        let nodes = models.iter().map(|_| Node::default()).collect();
        Arc::new(Mutex::new(Self {
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
            loss,
            models,
            nodes,
            transmitted: 0,
            wire: BTreeMap::new(),
        }))
    }

    fn mtu(&self, node: usize) -> usize {
        self.models[node].probe.address.mtu.into()
    }

    fn destination(&self, from: usize, path: &Path) -> usize {
        let own = &self.models[from].probe;
        let to = if own.address.is_infiniband {
            usize::from(path.lid) - 1
        } else {
            u16::from_be_bytes([0, 1].map(|i| path.global.expect("RoCE needs a route").gid[14 + i]))
                .into()
        };
        let other = &self.models[to].probe.address;
        match path.global {
            Some(route) => {
                assert!(
                    route.gid == other.gid
                        && route.source_gid_index == own.gid_index
                        && route.hop_limit > 1
                )
            }
            None => {
                assert!(!own.address.needs_global_route && !other.needs_global_route)
            }
        }
        to
    }

    /// Puts a datagram on the wire, where anything may happen to it.
    pub fn transmit(&mut self, to: usize, number: u32, qkey: u32, bytes: Vec<u8>) {
        let copies = usize::from(self.random.f64() >= self.loss)
            + usize::from(self.random.f64() < self.loss / 4.0);
        for _ in 0..copies {
            let delay = if self.random.f64() < self.loss / 2.0 {
                self.random.u64(..30_000)
            } else {
                1
            };
            self.transmitted += 1;
            let key = (self.now + Duration::from_micros(delay), self.transmitted);
            self.wire.insert(key, (to, number, qkey, bytes.clone()));
        }
    }

    /// Lets time pass, and the adapters work.
    pub fn advance(&mut self, time: Duration) {
        self.now += time;
        while let Some(entry) = self
            .wire
            .first_entry()
            .filter(|entry| entry.key().0 <= self.now)
        {
            let (to, number, qkey, bytes) = entry.remove();
            let node = &mut self.nodes[to];
            let Some(queue) = node.queue_numbered(number) else {
                continue;
            };
            if matches!(node.queues[queue].service, Some(Service::Ud { qkey: own }) if own == qkey)
                && let Some((id, slot)) = node.queues[queue].receives.pop_front()
            {
                land(slot, &[&[0xa5; GRH_BYTES], &bytes[..]].concat());
                node.complete(id, queue, GRH_BYTES + bytes.len(), 0, 0);
            }
        }
        for from in 0..self.nodes.len() {
            let busy: Vec<usize> = self.nodes[from]
                .queues
                .iter()
                .filter(|(_, it)| !it.requests.is_empty())
                .map(|(handle, _)| handle)
                .collect();
            for queue in busy {
                (0..self.random.usize(..40)).all(|_| self.carry_out(from, queue).is_some());
            }
        }
    }

    /// Carries out the oldest request of a queue, unless its receiver is not ready.
    fn carry_out(&mut self, from: usize, handle: usize) -> Option<()> {
        let queue = &self.nodes[from].queues[handle];
        let request = queue
            .requests
            .front()
            .filter(|_| queue.requests.len() > queue.unrung)?;
        let number = queue.number;
        let service = queue.service.expect("it has been started");
        let action = request.action;
        let own = request.data.as_ref().ok().map(|(data, _)| *data);
        let bytes = request
            .data
            .as_ref()
            .map_or_else(Vec::clone, |(data, key)| {
                let allowed = &[Access::Target, Access::Lasting, Access::Pool];
                self.nodes[from].check_key(*key, data.as_ptr().addr(), data.len(), allowed);
                to_vec(*data)
            });
        match (service, action) {
            (
                Service::Ud { .. },
                Action::SendDatagram {
                    address_handle,
                    remote_number,
                    qkey,
                },
            ) => {
                let to = self.destination(from, &self.nodes[from].paths[address_handle]);
                assert!(
                    bytes.len() <= self.mtu(from).min(self.mtu(to)),
                    "the datagram is too long"
                );
                self.transmit(to, remote_number, qkey, bytes);
            }
            (
                Service::Rc {
                    path,
                    mtu,
                    reads,
                    remote_number,
                    psn,
                    ..
                },
                _,
            ) => {
                let to = self.destination(from, &path);
                assert!(
                    mtu <= self.mtu(from)
                        && bytes.len() <= self.models[from].probe.max_message_bytes
                );
                let node = Some(&mut self.nodes[to]).filter(|node| !node.is_closed)?;
                let other = node
                    .queue_numbered(remote_number)
                    .expect("the peer's queue pair exists");
                let Some(Service::Rc {
                    mtu: their_mtu,
                    reads: served,
                    remote_number: back,
                    remote_psn,
                    ..
                }) = node.queues[other].service
                else {
                    panic!("the peer cannot receive yet");
                };
                assert_eq!((their_mtu, back, remote_psn), (mtu, number, psn));
                if !matches!(action, Action::Write { .. }) {
                    node.land_writes(other);
                }
                match action {
                    Action::Write {
                        address,
                        remote_key,
                    } => {
                        let unlanded = &mut node.queues[other].unlanded;
                        // Two writes may land in either order.
                        let place = self.random.usize(..=unlanded.len());
                        unlanded.insert(place, (remote_key, address as usize, bytes));
                    }
                    Action::Read {
                        address,
                        remote_key,
                    } => {
                        assert!(
                            (1..=served).contains(&reads),
                            "the peer cannot serve that many reads"
                        );
                        let address = address as usize;
                        node.check_key(
                            remote_key,
                            address,
                            bytes.len(),
                            &[Access::Source, Access::Lasting, Access::Window],
                        );
                        let target = own.expect("a read cannot be inline");
                        // SAFETY: both are registered, the target for writing, and are the device's until the completion.
                        unsafe {
                            let source = RawSpan::new(
                                std::ptr::with_exposed_provenance(address),
                                bytes.len(),
                            );
                            RawSpanMut::new(target.as_ptr().cast_mut(), target.len())
                                .copy_from(source);
                        }
                    }
                    Action::Send { immediate } => {
                        node.not_ready += usize::from(node.shared_receives.is_empty());
                        let (id, slot) = node.shared_receives.pop_front()?;
                        land(slot, &bytes);
                        node.complete(id, other, bytes.len(), immediate, 0);
                    }
                    Action::SendDatagram { .. } => panic!("a datagram on RC"),
                }
            }
            _ => panic!("a UD queue pair can only send datagrams"),
        }
        let queue = &mut self.nodes[from].queues[handle];
        let request = queue.requests.pop_front()?;
        queue.unsignalled += 1;
        if request.is_signalled {
            let frees = std::mem::take(&mut queue.unsignalled);
            self.nodes[from].complete(request.id, handle, 0, 0, frees);
        }
        Some(())
    }
}
