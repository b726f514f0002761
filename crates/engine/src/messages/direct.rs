//! Long messages within a node that the kernel copies straight from one buffer to the other.
//!
//! The sender's offer has the data's address. The receiver copies from there, and if both ranks have nothing else to
//! do, it gives the sender a window for the second half. A message that would otherwise not wait for its receive is
//! only lent: unless that receive claims it at once, the sender withdraws it and stages it after all.

use std::time::{Duration, Instant};

use rmpi_transport::{Bulk, Fabric, Fault};
use rustc_hash::FxHashMap;

use super::contest::Contest;
use super::receive::Opening;
use super::send::{Meanwhile, Outgoing, send_whole};
use super::{Backlog, Messages};
use crate::envelope::{Envelope, Offer, Source, header, kind};
use crate::tuning::{
    DIRECT_MIN_BYTES, direct_handicap, direct_trials, loan_patience, receivers_share,
};

#[derive(Default)]
pub struct Direct {
    /// `RMPI_KERNEL_COPY`.
    setting: Option<bool>,
    /// By peer and class: how many more messages this rank may send directly, and what it knows of those it receives.
    grants: FxHashMap<(usize, usize), usize>,
    contests: FxHashMap<(usize, usize), Contest>,
    /// A rank has one loan at a time: its send, and when to withdraw it.
    loan: Option<(usize, Instant)>,
    loans_made: u64,
    last_receiver: usize,
}

impl Direct {
    pub fn new(setting: Option<bool>) -> Self {
        Self {
            setting,
            ..Self::default()
        }
    }
}

/// Messages of one call and of about one length are likely to cost the same. A reduction's have no class, since they
/// are combined straight out of shared memory.
fn class(envelope: &Envelope) -> Option<usize> {
    let is_eligible = envelope.bytes() >= DIRECT_MIN_BYTES && !envelope.is_reduction();
    is_eligible.then(|| envelope.collective_code() << 8 | envelope.bytes().ilog2() as usize)
}

impl Messages {
    /// Offers or lends a message with its address, if that is wanted. Returns the id of its send if it did.
    pub fn send_directly(
        &mut self,
        fabric: &mut Fabric,
        outgoing: &Outgoing,
    ) -> Result<Option<usize>, Fault> {
        let &Outgoing {
            peer,
            ref envelope,
            data,
            is_sync,
            meanwhile,
            ..
        } = outgoing;
        let is_awaited = meanwhile != Meanwhile::Computes;
        let Some(class) = class(envelope).filter(|_| self.peers[peer].is_near) else {
            return Ok(None);
        };
        let is_loan = !(is_sync || self.sync_sends) && fabric.eager_bytes(peer, data) == data.len();
        // A loan needs a sender that is there to withdraw it, and a receiver that is running.
        let may_lend = is_awaited
            && self.direct.loan.is_none()
            && !fabric.is_crowded()
            && !fabric.repeats(data);
        let is_in_turn = self.peers[peer]
            .backlog
            .as_ref()
            .is_none_or(|backlog| backlog.openings.is_empty());
        if !is_in_turn || is_loan && !(may_lend && self.is_way_clear(peer)) {
            return Ok(None);
        }
        let grant = self
            .direct
            .grants
            .get_mut(&(peer, class))
            .filter(|grant| **grant > 0);
        if !self.direct.setting.unwrap_or(grant.is_some()) {
            return Ok(None);
        }
        // A sender that has others to serve, or that may be computing, would hold its half up.
        let can_help = if self.sends.is_empty() {
            is_awaited
        } else {
            self.direct.last_receiver == peer
        };
        let (id, loan) = (
            self.sends.vacant_key(),
            if is_loan {
                self.direct.loans_made + 1
            } else {
                0
            },
        );
        let source = Source {
            address: data.as_ptr().expose_provenance() as u64,
            key: 0,
            can_help: can_help.into(),
        };
        let offer = Offer {
            send: id as u32,
            eager_bytes: 0,
            loan,
            source,
        };
        if !fabric.can_visit(peer)
            || !send_whole(
                fabric,
                peer,
                &envelope.with_kind(kind::DIRECT).0,
                bytemuck::bytes_of(&offer),
            )?
        {
            return Ok(None);
        }
        grant.into_iter().for_each(|grant| *grant -= 1);
        self.direct.last_receiver = peer;
        self.keep_offered(outgoing, is_loan);
        if is_loan {
            (self.direct.loan, self.direct.loans_made) =
                (Some((id, Instant::now() + loan_patience(data.len()))), loan);
        } else {
            fabric.count_direct_message();
        }
        Ok(Some(id))
    }

    /// Whether a send is lent and undecided. Nothing may overtake it, since it may yet be sent again.
    pub(super) fn is_on_loan(&mut self, id: usize, fabric: &mut Fabric) -> bool {
        let Some((_, deadline)) = self.direct.loan.filter(|(lent, _)| *lent == id) else {
            return false;
        };
        let send = &mut self.sends[id];
        if send.is_unmatched() && Instant::now() < deadline {
            return true;
        }
        if send.is_unmatched() && fabric.settle_loan(self.rank, self.direct.loans_made) {
            send.start_again();
            // One late receive is no reason to stop, but a dozen are.
            let grant = class(&send.envelope)
                .and_then(|class| self.direct.grants.get_mut(&(send.peer, class)));
            grant.into_iter().for_each(|grant| *grant /= 2);
        } else {
            fabric.count_direct_message();
        }
        self.direct.loan = None;
        false
    }

    /// Gives a lent message to its receive, if that is posted and the message is still to be had.
    pub(super) fn claim(&mut self, opening: &Opening, loan: u64, fabric: &mut Fabric) {
        if self.posted.find(&opening.pattern()).is_some()
            && fabric.can_visit(opening.peer)
            && fabric.settle_loan(opening.peer, loan)
            && let Some(id) = self.posted.take(&opening.pattern())
        {
            self.join(id, opening, crate::RawSpan::EMPTY);
        }
    }

    /// Copies a message that was offered with its address. What it cannot copy, it clears to come as frames.
    pub(super) fn fetch(
        &mut self,
        id: usize,
        backlog: &mut Backlog,
        fabric: &mut Fabric,
    ) -> Result<(), Fault> {
        let Some((transfer, destination)) = self.receives[id].transfer() else {
            return Ok(());
        };
        let Opening {
            peer,
            envelope,
            offered_by: Some(send),
            source,
            ..
        } = transfer.opening
        else {
            return Ok(());
        };
        let (target, send, bytes) = (
            destination.buffer.part(0..envelope.bytes()),
            send as usize,
            envelope.bytes(),
        );
        let is_busy = !self.sends.is_empty() || fabric.is_crowded();
        let mut own_bytes = bytes;
        if source.can_help != 0 && !is_busy {
            let half = receivers_share(bytes).min(bytes);
            if let Some(window) = fabric.expose_nearby(peer, target.part(half..bytes)) {
                backlog.control.push_back((
                    header(kind::CLEAR, send, [id, half, bytes - half]),
                    Some(window),
                ));
                (backlog.open_windows, transfer.holds, own_bytes) =
                    (backlog.open_windows + 1, transfer.holds + 1, half);
                backlog.send_control(peer, fabric)?;
            }
        }
        let start = Instant::now();
        let is_taken =
            fabric.get(peer, (source.address, 0), target.part(0..own_bytes), id)? == Bulk::Done;
        let answer = header(
            if is_taken { kind::TAKEN } else { kind::CLEAR },
            send,
            [id, 0, own_bytes],
        );
        backlog.control.push_back((answer, None));
        backlog.send_control(peer, fabric)?;
        transfer.finish_clearing(if is_taken { own_bytes } else { 0 });

        // A busy core pays for both copies of a staged message, of which only one is timed.
        let handicap = direct_handicap(bytes, fabric.cache(), fabric.is_crowded())
            / if is_busy { 2.0 } else { 1.0 };
        let cost = if is_taken {
            start.elapsed().as_secs_f32() / bytes as f32 * handicap
        } else {
            f32::INFINITY
        };
        let news = self
            .contest(peer, &envelope)
            .and_then(|(class, contest)| Some((class, contest.on_direct(cost)?)));
        backlog.control.extend(news.map(grant_frame));
        Ok(())
    }

    fn contest(&mut self, peer: usize, envelope: &Envelope) -> Option<(usize, &mut Contest)> {
        let class = class(envelope)
            .filter(|_| self.peers[peer].is_near && self.direct.setting.is_none())?;
        Some((
            class,
            self.direct.contests.entry((peer, class)).or_default(),
        ))
    }

    /// Whether to time the copies of a message that is about to come through shared memory.
    #[inline]
    pub fn should_time(&mut self, opening: &Opening) -> bool {
        opening.source.address == 0
            && self
                .contest(opening.peer, &opening.envelope)
                .is_some_and(|(_, contest)| contest.should_time())
    }

    /// Takes the time that those copies took.
    #[cold]
    pub(super) fn on_timed(&mut self, peer: usize, envelope: &Envelope, time: Duration) {
        let (cost, trials) = (
            time.as_secs_f32() / envelope.bytes() as f32,
            direct_trials(time),
        );
        let news = self
            .contest(peer, envelope)
            .and_then(|(class, contest)| Some((class, contest.on_staged(cost, trials)?)));
        news.into_iter()
            .for_each(|news| self.backlog(peer).control.push_back(grant_frame(news)));
    }

    pub(super) fn on_grant(&mut self, peer: usize, class: usize, messages: usize) -> Option<()> {
        self.direct.grants.insert((peer, class), messages);
        Some(())
    }
}

fn grant_frame((class, messages): (usize, usize)) -> super::Control {
    (header(kind::GRANT, class, [messages, 0, 0]), None)
}
