//! What the agents do together round the ring for their ranks: the exchange of cards, the census, and the closing
//! barrier. The first node starts each token and judges it when it comes back.

use std::time::Instant;

use rmpi_control::message::{RankCard, ToRank};
use rmpi_control::roster::Roster;
use rmpi_control::termination::{Detector, Tally, Verdict};

use super::ring::{Ring, RingMessage};
use crate::protocol::{Patience, Start};

pub struct Meeting {
    node: usize,
    nodes: usize,
    local_ranks: usize,
    size: usize,
    own_cards: Vec<RankCard>,
    /// Cards of the current exchange that the ranks have not been given yet, and how many they have.
    cards: Vec<RankCard>,
    cards_given: usize,
    patience: Patience,
    /// Only on the first node, once there is something to count.
    census: Option<Detector>,
    /// The wave that waits here: the number of its query, and its sums so far.
    wave: Option<(u64, Tally)>,
    holds_closing: bool,
}

/// Cards go to the ranks in batches, so that they wake seldom and no frame is too long.
const BATCH: usize = 4096;

impl Meeting {
    pub fn new(start: &Start, patience: Patience) -> Self {
        let ((node, nodes), local_ranks, size) = (start.node, start.ranks.len(), start.size);
        let (own_cards, cards) = (Vec::new(), Vec::new());
        Self {
            node,
            nodes,
            local_ranks,
            size,
            own_cards,
            cards,
            cards_given: 0,
            patience,
            census: None,
            wave: None,
            holds_closing: node == 0,
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.census.as_ref()?.due()
    }

    pub fn on_card(&mut self, card: RankCard, roster: &mut Roster, ring: &mut Ring) {
        self.own_cards.push(card);
        if self.own_cards.len() == self.local_ranks {
            let cards = std::mem::take(&mut self.own_cards);
            self.on_cards(self.node, cards, roster, ring);
        }
    }

    fn on_cards(
        &mut self,
        origin: usize,
        cards: Vec<RankCard>,
        roster: &mut Roster,
        ring: &mut Ring,
    ) {
        // Passed on first, so that no card of a later exchange can overtake these.
        if (self.node + 1) % self.nodes != origin {
            ring.send(RingMessage::Cards(origin, cards.clone()));
        }
        self.cards.extend(cards);
        if self.cards.len() >= BATCH.min(self.size - self.cards_given) {
            self.cards_given = (self.cards_given + self.cards.len()) % self.size;
            roster.broadcast(&ToRank::Cards(std::mem::take(&mut self.cards)));
            if self.node == 0 {
                self.census
                    .get_or_insert_with(|| Detector::new(self.patience.silence(), Instant::now()));
            }
        }
    }

    /// Returns a verdict that ends the job.
    pub fn on_ring(
        &mut self,
        message: RingMessage,
        roster: &mut Roster,
        ring: &mut Ring,
    ) -> Option<Verdict> {
        match (message, &mut self.census) {
            (RingMessage::Cards(origin, cards), _) => self.on_cards(origin, cards, roster, ring),
            (RingMessage::Wave(sums), Some(census)) => match census.judge(sums, Instant::now())? {
                Verdict::Finished => ring.send(RingMessage::Release),
                verdict => return Some(verdict),
            },
            (RingMessage::Wave(sums), None) => self.wave = Some((roster.ask(false), sums)),
            (RingMessage::Closing, Some(census)) => census.close(Instant::now()),
            (RingMessage::Closing, None) => self.holds_closing = true,
            (RingMessage::Release, census) => {
                if census.is_none() {
                    ring.send(RingMessage::Release);
                }
                roster.broadcast(&ToRank::Release);
            }
            (RingMessage::Heartbeat, _) => {}
        }
        None
    }

    /// Passes on the tokens that may go, and says whether there was one.
    pub fn advance(&mut self, roster: &mut Roster, ring: &mut Ring) -> bool {
        if self
            .census
            .as_mut()
            .is_some_and(|census| census.start_wave(Instant::now()))
        {
            self.wave = Some((roster.ask(false), Tally::default()));
        }
        let sums = self
            .wave
            .and_then(|(query, sums)| Some(sums + roster.tally(query)?));
        if let Some(sums) = sums {
            self.wave = None;
            ring.send(RingMessage::Wave(sums));
        }
        let is_closing = self.holds_closing && roster.all_finalizing();
        if is_closing {
            self.holds_closing = false;
            ring.send(RingMessage::Closing);
        }
        sums.is_some() || is_closing
    }
}
