//! Carries the [exchanges of start-up](rmpi_control::exchange) round the ring. Every agent gets every rank's publication, so a
//! rank's look-up never leaves its node.

use rmpi_control::bootstrap_server::BootstrapServer;
use rmpi_control::exchange::Publication;

use super::ring::Ring;
use crate::protocol::{RingMessage, RingPosition, Start};

pub struct Exchange {
    position: RingPosition,
    local_size: usize,
    size: usize,
    /// Those of this node's ranks, until all of them have entered the exchange.
    local: Vec<Publication>,
}

impl Exchange {
    pub fn new(start: &Start) -> Self {
        Self {
            position: start.position,
            local_size: start.ranks.len(),
            size: start.size,
            local: Vec::new(),
        }
    }

    /// Takes the publication of one local rank.
    pub fn on_local(
        &mut self,
        publication: Publication,
        server: &mut BootstrapServer,
        ring: &mut Ring,
    ) {
        self.local.push(publication);
        if self.local.len() == self.local_size {
            let publications = std::mem::take(&mut self.local);
            self.on_node(self.position.node, publications, server, ring);
        }
    }

    /// Takes the publications of all the ranks on node `origin`.
    pub fn on_node(
        &self,
        origin: usize,
        publications: Vec<Publication>,
        server: &mut BootstrapServer,
        ring: &mut Ring,
    ) {
        // Forward before delivering: a local rank that leaves this exchange may enter the next, and its new publication
        // must not overtake these.
        if self.position.next() != origin {
            let publications = publications.clone();
            ring.send(RingMessage::Publications {
                origin,
                publications,
            });
        }
        server.publish(publications, self.size);
    }
}
