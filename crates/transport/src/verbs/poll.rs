//! One turn of the transport: take completions, do the work that needs no rank, and hand the rest to the rank.

use super::credit::COUNT_MASK;
use super::device::{Completion, Device, Doorbell};
use super::endpoint::Request;
use super::message::{Done, Kind, broken, require, split};
use super::peer::{Arrival, ConnectionState};
use super::pool::Slot;
use super::state::{Notice, Ready, Verbs};
use super::transfer::Ending;
use crate::Sink;
use crate::fault::Fault;
use crate::frame::{Event, Header, Payload};
use crate::rma::{Claim, Region};
use crate::span::{RawSpan, RawSpanMut};
use crate::tuning::{OUTAGE_GRACE, RECEIVE_BATCH, VERBS_EAGER_BYTES, ZERO_COPY_ALERT};

/// Completions.
impl<D: Device> Verbs<D> {
    /// Deals with a few completions, and says whether there were any.
    #[inline]
    pub(super) fn poll_device(&mut self) -> Result<bool, Fault> {
        self.endpoint.device.poll(&mut self.completions)?;
        let count = self.completions.len();
        for index in 0..count {
            self.on_completion(self.completions[index])?;
        }
        self.completions.clear();
        self.run_timers()?;
        Ok(count > 0)
    }

    #[inline]
    fn on_completion(&mut self, completion: Completion) -> Result<(), Fault> {
        match (Request::of(completion.id), completion.outcome) {
            (_, Err(reason)) => self.on_failure(completion.queue_number, reason),
            (Request::Receive(slot), Ok(bytes)) if slot.is_ud() => self.on_datagram(slot, bytes),
            (Request::Receive(slot), Ok(bytes)) => self.on_rc_message(completion, slot, bytes),
            (Request::Send { queue, number }, Ok(_)) => {
                if let Some(request) = self.endpoint.complete(queue, number) {
                    self.on_read(request);
                }
                Ok(())
            }
        }
    }

    #[cold]
    fn on_failure(&mut self, queue_number: u32, reason: &str) -> Result<(), Fault> {
        // A port that is down is the better explanation.
        self.check_port()?;
        if let Some(outage) = self.endpoint.device.outage() {
            return Err(self.job.port_fault(outage));
        }
        let Some(&rank) = self.rc_peers.get(&queue_number) else {
            return Err(self
                .job
                .port_fault(format!("the UD queue pair failed: {reason}")));
        };
        match self.connection(rank).map(|it| it.state) {
            // The peer may have left the job, which needs no connection closed. If it has not, and anything still has to
            // pass, termination detection names the link.
            Some(ConnectionState::Closing(_)) => Ok(()),
            _ => Err(self.job.unreachable(rank, reason)),
        }
    }

    /// Fails if the adapter has failed, or if the port has been down for longer than RC would have waited.
    pub(super) fn check_port(&mut self) -> Result<(), Fault> {
        let device = &mut self.endpoint.device;
        device
            .check_events()
            .map_err(|error| self.job.port_fault(error))?;
        let Some(outage) = device.outage() else {
            self.outage_since = None;
            return Ok(());
        };
        let now = (self.clock)();
        if now - *self.outage_since.get_or_insert(now) >= OUTAGE_GRACE {
            return Err(self.job.port_fault(outage));
        }
        Ok(())
    }

    /// Takes a datagram, and then all those of its sender that are now in order.
    fn on_datagram(&mut self, slot: Slot, bytes: usize) -> Result<(), Fault> {
        let Some(rank) = self.accept_datagram(slot, bytes) else {
            return Ok(());
        };
        while let Some((kind, arrival)) = self.peers[rank].receiver.pop() {
            let needs_rc = matches!(kind, Kind::ZeroCopy | Kind::Chunk | Kind::Last);
            require(!needs_rc, rank, "a region and `Last` come on RC")?;
            self.on_message(kind, arrival)?;
            if matches!(kind, Kind::Frame | Kind::Data) {
                self.count_demand(rank, arrival.end - arrival.start)?;
            }
        }
        self.set_timer(rank);
        Ok(())
    }

    #[inline]
    fn on_rc_message(
        &mut self,
        completion: Completion,
        slot: Slot,
        end: usize,
    ) -> Result<(), Fault> {
        let Some(&rank) = self.rc_peers.get(&completion.queue_number) else {
            return Ok(self.endpoint.post_receives([slot].into_iter())?);
        };
        if let Some(connection) = &mut self.peers[rank].connection {
            connection.window.on_received();
            connection.credits.update(completion.immediate);
            connection.last_used = self.unconnected_datagrams;
        }
        let kind = Kind::from_code((completion.immediate >> COUNT_MASK.count_ones()) as u8);
        let arrival = Arrival {
            rank,
            slot,
            start: 0,
            end,
        };
        self.on_message(kind.unwrap_or(Kind::Ack), arrival)
    }

    #[inline]
    fn on_message(&mut self, kind: Kind, arrival: Arrival) -> Result<(), Fault> {
        match kind {
            Kind::Frame => self.ready.push_back(Ready::Frame(arrival)),
            Kind::ZeroCopy => {
                self.ready.push_back(Ready::ZeroCopy(arrival));
                self.zero_copy_alert = ZERO_COPY_ALERT;
            }
            Kind::Data => self.on_data(arrival)?,
            _ => {
                self.on_control(kind, arrival.rank, self.body(arrival))?;
                self.release(arrival);
            }
        }
        Ok(())
    }

    fn on_control(&mut self, kind: Kind, rank: usize, body: RawSpan) -> Result<(), Fault> {
        match kind {
            Kind::Pull => self.on_pull(rank, split(body, rank)?.0)?,
            Kind::Chunk => self.on_chunk(rank, body)?,
            Kind::Done => self.on_done(rank, body)?,
            Kind::Credit => {
                let (freed, _) = split(body, rank)?;
                if let Some(connection) = self.connection(rank) {
                    connection.credits.update(freed);
                }
            }
            Kind::Hello => {
                self.greeters.push(rank);
                self.peers[rank].receiver.ack_due = Some(std::time::Duration::ZERO);
            }
            Kind::Connect => self.on_connect(rank, split(body, rank)?.0)?,
            Kind::Connected => self.on_connected(rank)?,
            Kind::Refuse => self.on_refuse(rank)?,
            Kind::Last => self.on_last(rank),
            Kind::Closed => self.on_closed(rank)?,
            _ => return Err(broken(rank, "a message is of a known kind")),
        }
        Ok(())
    }
}

/// The work that needs no rank.
impl<D: Device> Verbs<D> {
    /// Posts the spent receive slots again, once they are a batch or the rank `is_idle`, and returns credits for them.
    #[inline]
    pub(super) fn repost(&mut self, is_idle: bool) -> Result<(), Fault> {
        let batch = if is_idle { 1 } else { RECEIVE_BATCH };
        if self.spent_ud_slots.len() >= batch {
            self.endpoint.post_receives(self.spent_ud_slots.drain(..))?;
        }
        if self.spent_rc_slots.len() >= batch.min(self.endpoint.sizes.window / 4).max(1) {
            self.repost_rc()?;
        }
        Ok(())
    }

    fn repost_rc(&mut self) -> Result<(), Fault> {
        let mut spent = std::mem::take(&mut self.spent_rc_slots);
        self.endpoint
            .post_receives(spent.iter().map(|it| it.slot))?;
        for arrival in &spent {
            match self.connection(arrival.rank) {
                Some(connection) => connection.window.on_freed(),
                None => self.orphaned_receives -= 1,
            }
        }
        let window = self.endpoint.sizes.window as u32;
        for Arrival { rank, .. } in spent.drain(..) {
            if let Some(connection) = self.connection(rank)
                && connection.window.is_due(window)
            {
                let count = connection.window.count();
                connection.window.on_told();
                // On RC it would need a credit itself.
                self.send_datagram(rank, Kind::Credit, &[bytemuck::bytes_of(&count).into()])?;
            }
        }
        self.spent_rc_slots = spent;
        Ok(())
    }

    /// Sends and reads what the transport itself has queued, as far as there is room, behind one doorbell.
    #[inline]
    pub(super) fn work(&mut self) -> Result<(), Fault> {
        if self.busy_peers.is_empty() {
            return Ok(());
        }
        let mut position = 0;
        while let Some(&rank) = self.busy_peers.get(position) {
            if self.work_for(rank)? {
                self.peers[rank].is_busy = false;
                self.busy_peers.swap_remove(position);
            } else {
                position += 1;
            }
        }
        Ok(self.endpoint.device.ring()?)
    }

    /// Says whether nothing is left to do.
    fn work_for(&mut self, rank: usize) -> Result<bool, Fault> {
        self.go_on_closing(rank)?;
        self.flush_outbox(rank)?;
        self.post_reads(rank)?;
        self.serve(rank)?;
        let peer = &self.peers[rank];
        let is_connection_idle = peer.connection.as_ref().is_none_or(|it| {
            it.reads.is_empty() && !matches!(it.state, ConnectionState::Closing(_))
        });
        Ok(is_connection_idle && peer.outbox.is_empty())
    }

    fn flush_outbox(&mut self, rank: usize) -> Result<(), Fault> {
        let nothing = Payload::Contiguous(RawSpan::EMPTY);
        let mut dones = std::mem::take(&mut self.peers[rank].outbox.dones);
        while !dones.is_empty()
            && let body = bytemuck::cast_slice::<Done, u8>(&dones).into()
            && let Some(bytes) = self.try_send(rank, Kind::Done, &[], body, Doorbell::Later)?
        {
            dones.drain(..bytes / size_of::<Done>());
        }
        self.peers[rank].outbox.dones = dones;
        while let Some(&pull) = self.peers[rank].outbox.pulls.front()
            && let head = bytemuck::bytes_of(&pull)
            && self
                .try_send(rank, Kind::Pull, head, nothing, Doorbell::Later)?
                .is_some()
        {
            self.peers[rank].outbox.pulls.pop_front();
        }
        while let Some(&fin) = self.peers[rank].outbox.fins.front()
            && let head = bytemuck::bytes_of(&fin)
            && self
                .try_send(rank, Kind::Frame, head, nothing, Doorbell::Later)?
                .is_some()
        {
            self.peers[rank].outbox.fins.pop_front();
        }
        Ok(())
    }

    /// Reads the payload of each waiting zero-copy frame into memory of its own, so that its send can end without a
    /// receive.
    pub(super) fn fetch_zero_copy_frames(&mut self) -> Result<(), Fault> {
        for index in 0..self.ready.len() {
            if let Ready::ZeroCopy(arrival) = self.ready[index] {
                let (_, payload) = self.zero_copy_frame(arrival)?;
                let mut memory = vec![0; payload.bytes as usize];
                // SAFETY: the get owns the vector, and is removed only when its reads have completed.
                let target = unsafe { RawSpanMut::of(&mut memory) };
                let get =
                    self.get_payload(arrival.rank, payload, Some(target), Ending::Keep(memory))?;
                self.ready[index] = Ready::Fetched(arrival, get);
            }
        }
        Ok(())
    }

    fn zero_copy_frame(&self, arrival: Arrival) -> Result<(Header, Region), Fault> {
        let (header, rest) = split(self.body(arrival), arrival.rank)?;
        let (payload, _) = split::<Region>(rest, arrival.rank)?;
        let is_short = payload.bytes <= VERBS_EAGER_BYTES as u64;
        require(is_short, arrival.rank, "a zero-copy frame is short")?;
        Ok((header, payload))
    }
}

/// The rank's part.
impl<D: Device> Verbs<D> {
    /// Says whether there was anything.
    #[inline]
    pub(super) fn hand_over(&mut self, sink: &mut Sink) -> Result<bool, Fault> {
        let mut has_news = !self.notices.is_empty();
        while let Some(notice) = self.notices.pop_front() {
            self.hand_over_notice(notice, sink)?;
        }
        while let Some(&ready) = self.ready.front() {
            let arrival = match ready {
                Ready::Frame(arrival) => {
                    let (header, payload) = split(self.body(arrival), arrival.rank)?;
                    let _ = sink(Event::Frame {
                        peer: arrival.rank,
                        header: &header,
                        payload,
                    });
                    arrival
                }
                Ready::ZeroCopy(arrival) if self.let_rank_claim(arrival, sink)? => arrival,
                // The rank may post the receive once it has seen the earlier news.
                Ready::ZeroCopy(_) if has_news => break,
                Ready::ZeroCopy(_) => {
                    self.fetch_zero_copy_frames()?;
                    break;
                }
                // Later frames wait for it, which takes only the adapters' time.
                Ready::Fetched(_, get) if self.gets[get].missing > 0 => break,
                Ready::Fetched(arrival, get) => {
                    if let Ending::Keep(payload) = self.gets.remove(get).ending {
                        let _ = sink(Event::Frame {
                            peer: arrival.rank,
                            header: &self.zero_copy_frame(arrival)?.0,
                            payload: payload[..].into(),
                        });
                    }
                    arrival
                }
            };
            self.ready.pop_front();
            self.release(arrival);
            has_news = true;
        }
        if std::mem::take(&mut self.has_progressed) {
            let _ = sink(Event::Progress);
            has_news = true;
        }
        Ok(has_news)
    }

    fn hand_over_notice(&mut self, notice: Notice, sink: &mut Sink) -> Result<(), Fault> {
        match notice {
            Notice::GetDone(token) => _ = sink(Event::GetDone(token)),
            Notice::PutDone(token) => _ = sink(Event::PutDone(token)),
            Notice::Data {
                token,
                offset,
                bytes,
                holder,
            } => {
                let _ = sink(Event::GetData {
                    token,
                    offset,
                    bytes,
                });
                // The next read travels while the rank works on the next buffer.
                self.release_holder(holder);
                self.work()?;
            }
        }
        Ok(())
    }

    /// Lets the rank say where the payload of a zero-copy frame goes, and says whether it has.
    fn let_rank_claim(&mut self, arrival: Arrival, sink: &mut Sink) -> Result<bool, Fault> {
        let (header, payload) = self.zero_copy_frame(arrival)?;
        let mut claim = None;
        let _ = sink(Event::ZeroCopyFrame {
            peer: arrival.rank,
            header: &header,
            bytes: payload.bytes as usize,
            claim: &mut claim,
        });
        let Some(Claim {
            bytes,
            target,
            token,
            ..
        }) = claim
        else {
            return Ok(false);
        };
        let wanted = Region {
            bytes: payload.bytes.min(bytes as u64),
            ..payload
        };
        self.get_payload(
            arrival.rank,
            wanted,
            target,
            Ending::Report { token, fin: None },
        )?;
        Ok(true)
    }
}
