//! Turns datagrams into an ordered, reliable stream: sequence numbers, selective acknowledgements, a flight limit that backs
//! off, and resends. It does no I/O and reads no clock.
//!
//! It never gives up. A silent peer may only be stopped, and only the control plane can tell.

use std::collections::VecDeque;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::message::Kind;
use crate::tuning::{
    UD_ACK_DELAY, UD_FIRST_IN_FLIGHT, UD_MAX_IN_FLIGHT, UD_MAX_TIMEOUT, UD_MIN_TIMEOUT,
};

/// All that is under way fits an ACK's mask. Handshakes and credits may pass the flight limit, but not this.
const MAX_UNDER_WAY: usize = u32::BITS as usize;
const _: () = assert!(UD_MAX_IN_FLIGHT <= MAX_UNDER_WAY);

/// Which datagrams a receiver has.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Ack {
    /// Everything before this number.
    next: u32,
    /// And for each bit set, the datagram that many after it.
    mask: u32,
}

/// A datagram that is kept until its ACK comes.
pub struct Kept {
    pub kind: Kind,
    pub body: Vec<u8>,
    /// Absent while it waits to be sent, or sent again.
    sent_at: Option<Duration>,
    transmissions: u32,
    has_arrived: bool,
}

pub struct Sender {
    /// The sequence number of the first datagram in `kept`.
    first: u32,
    kept: VecDeque<Kept>,
    flight_limit: usize,
    /// ACKs since the flight limit last grew.
    growth: usize,
    /// Losses before this number have already shrunk the flight limit.
    recovery_end: u32,
    round_trip: Duration,
    timeout: Duration,
    pub resends: u64,
}

impl Sender {
    pub fn new(first: u32) -> Self {
        Self {
            first,
            kept: VecDeque::new(),
            flight_limit: UD_FIRST_IN_FLIGHT,
            growth: 0,
            recovery_end: first,
            round_trip: Duration::ZERO,
            timeout: UD_MIN_TIMEOUT,
            resends: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.kept.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.kept.len() < self.flight_limit
    }

    /// The sequence number of the next datagram.
    pub fn end(&self) -> u32 {
        self.first.wrapping_add(self.kept.len() as u32)
    }

    /// Whether every datagram before `end` has its ACK.
    pub fn has_delivered(&self, end: u32) -> bool {
        self.end().wrapping_sub(end) as usize >= self.kept.len()
    }

    /// Adds a datagram for [`Self::transmit`].
    pub fn push(&mut self, kind: Kind, body: Vec<u8>) {
        self.kept.push_back(Kept {
            kind,
            body,
            sent_at: None,
            transmissions: 0,
            has_arrived: false,
        });
    }

    /// Offers `send` each datagram that is due, with its number and whether its ACK is urgent, until it declines.
    pub fn transmit<E>(
        &mut self,
        now: Duration,
        mut send: impl FnMut(u32, &Kept, bool) -> Result<bool, E>,
    ) -> Result<(), E> {
        if self
            .oldest_sent()
            .is_some_and(|sent_at| now >= sent_at + self.timeout)
        {
            self.timeout = (2 * self.timeout).min(UD_MAX_TIMEOUT);
            self.shrink(2);
            // The oldest go again, even if they have arrived: the ACK that they draw shows what else is missing.
            self.kept
                .iter_mut()
                .take(2)
                .for_each(|kept| kept.sent_at = None);
        }
        for (index, kept) in self
            .kept
            .iter_mut()
            .enumerate()
            .take(MAX_UNDER_WAY)
            .filter(|(_, kept)| kept.sent_at.is_none())
        {
            let is_resend = kept.transmissions > 0;
            let is_urgent = is_resend
                || index + 1 >= self.flight_limit
                || index > 0 && index + 1 == self.flight_limit / 2;
            if !send(self.first.wrapping_add(index as u32), kept, is_urgent)? {
                break;
            }
            kept.sent_at = Some(now);
            kept.transmissions = kept.transmissions.saturating_add(1);
            self.resends += u64::from(is_resend);
        }
        Ok(())
    }

    fn oldest_sent(&self) -> Option<Duration> {
        self.kept.front()?.sent_at
    }

    /// When [`Self::transmit`] next has something to do.
    pub fn deadline(&self) -> Option<Duration> {
        match self
            .kept
            .iter()
            .take(MAX_UNDER_WAY)
            .any(|kept| kept.sent_at.is_none())
        {
            true => Some(Duration::ZERO),
            false => self.oldest_sent().map(|sent_at| sent_at + self.timeout),
        }
    }

    /// Takes an ACK, and puts the bodies that are no longer needed in `spare`.
    pub fn acknowledge(&mut self, ack: Ack, now: Duration, spare: &mut Vec<Vec<u8>>) {
        let count = ack.next.wrapping_sub(self.first) as usize;
        if count > self.kept.len() {
            return; // A newer ACK has overtaken this one.
        }
        let mut newest_arrival = None;
        for (index, kept) in self.kept.iter_mut().enumerate() {
            let has_arrived =
                index < count || ack.mask.checked_shr((index - count) as u32).unwrap_or(0) & 1 == 1;
            if has_arrived && !kept.has_arrived {
                if let (1, Some(sent_at)) = (kept.transmissions, kept.sent_at) {
                    self.round_trip = (7 * self.round_trip + now.saturating_sub(sent_at)) / 8;
                }
                kept.has_arrived = true;
                kept.sent_at.get_or_insert(now);
                newest_arrival = newest_arrival.max(kept.sent_at.map(|sent_at| (sent_at, index)));
            }
        }
        // Fabrics seldom reorder, so what was sent before something that has arrived is taken for lost.
        let mut has_lost = false;
        for (index, kept) in self
            .kept
            .iter_mut()
            .enumerate()
            .filter(|(_, kept)| !kept.has_arrived)
        {
            has_lost |= kept
                .sent_at
                .take_if(|sent_at| Some((*sent_at, index)) < newest_arrival)
                .is_some();
        }
        let has_recovered = self.recovery_end.wrapping_sub(self.first) as i32 <= 0;
        if has_lost && has_recovered {
            self.shrink(self.flight_limit / 2);
        }
        if count > 0 {
            spare.extend(self.kept.drain(..count).map(|kept| kept.body));
            self.first = ack.next;
            self.timeout = (3 * self.round_trip).clamp(UD_MIN_TIMEOUT, UD_MAX_TIMEOUT);
            self.growth += count;
            if has_recovered && !has_lost {
                self.recovery_end = self.first;
                if self.growth >= self.flight_limit {
                    self.flight_limit = (self.flight_limit + 1).min(UD_MAX_IN_FLIGHT);
                    self.growth = 0;
                }
            }
        }
    }

    fn shrink(&mut self, flight_limit: usize) {
        self.flight_limit = flight_limit.max(2);
        self.growth = 0;
        self.recovery_end = self.end();
    }
}

/// Puts datagrams, here known as `T`, back in order.
pub struct Receiver<T> {
    next: u32,
    /// The datagrams from `next` on that have come.
    waiting: VecDeque<Option<T>>,
    /// When the sender must have an ACK.
    pub ack_due: Option<Duration>,
}

impl<T> Receiver<T> {
    pub fn new(first: u32) -> Self {
        Self {
            next: first,
            waiting: VecDeque::new(),
            ack_due: None,
        }
    }

    pub fn is_next(&self, number: u32) -> bool {
        number == self.next
    }

    /// Takes a datagram, and says whether it was new. Then [`Self::pop`] may have more.
    pub fn accept(&mut self, number: u32, datagram: T, is_urgent: bool, now: Duration) -> bool {
        let ahead = number.wrapping_sub(self.next) as usize;
        // A gap or a repeat means a loss, which the sender should hear of at once.
        let due = if is_urgent || ahead != 0 {
            Duration::ZERO
        } else {
            now + UD_ACK_DELAY
        };
        self.ack_due = Some(self.ack_due.map_or(due, |earlier| earlier.min(due)));
        if ahead >= MAX_UNDER_WAY {
            return false;
        }
        self.waiting
            .resize_with(self.waiting.len().max(ahead + 1), || None);
        let is_new = self.waiting[ahead].is_none();
        self.waiting[ahead].get_or_insert(datagram);
        is_new
    }

    /// The next datagram in order.
    pub fn pop(&mut self) -> Option<T> {
        let datagram = self.waiting.front_mut()?.take()?;
        self.waiting.pop_front();
        self.next = self.next.wrapping_add(1);
        Some(datagram)
    }

    pub fn ack(&self) -> Ack {
        Ack {
            next: self.next,
            mask: self
                .waiting
                .iter()
                .rev()
                .fold(0, |mask, slot| mask << 1 | u32::from(slot.is_some())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fills the flight limit and delivers all but the datagram at index `lost`. Returns how many were sent.
    fn round(sender: &mut Sender, receiver: &mut Receiver<()>, lost: Option<usize>) -> usize {
        while sender.has_room() {
            sender.push(Kind::Frame, Vec::new());
        }
        let mut sent = 0;
        let deliver = |number, _: &Kept, is_urgent| {
            if lost != Some(sent) {
                receiver.accept(number, (), is_urgent, Duration::ZERO);
            }
            sent += 1;
            Ok::<_, ()>(true)
        };
        sender.transmit(Duration::ZERO, deliver).unwrap();
        while receiver.pop().is_some() {}
        sender.acknowledge(receiver.ack(), Duration::ZERO, &mut Vec::new());
        sent
    }

    #[test]
    fn the_flight_limit_grows_across_a_wrap_and_halves_on_a_loss() {
        let mut sender = Sender::new(u32::MAX - 20);
        let mut receiver = Receiver::new(u32::MAX - 20);
        let sizes: Vec<usize> = (0..30)
            .map(|_| round(&mut sender, &mut receiver, None))
            .collect();
        assert_eq!(
            (sizes[0], sizes[29]),
            (UD_FIRST_IN_FLIGHT, UD_MAX_IN_FLIGHT)
        );
        round(&mut sender, &mut receiver, Some(3));
        assert_eq!(
            round(&mut sender, &mut receiver, None),
            1,
            "only the lost one goes again"
        );
        assert_eq!(
            round(&mut sender, &mut receiver, None),
            UD_MAX_IN_FLIGHT / 2
        );
        assert_eq!(sender.resends, 1);
    }
}
