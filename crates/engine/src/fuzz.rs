//! Feeds a rank's core arbitrary packets, for `cargo fuzz`. It must refuse what breaks the protocol, and never panic.

use std::time::Duration;

use rmpi_control::settings::Settings;
use rmpi_transport::sim::{Model, Simulation};
use rmpi_transport::{Header, Key, Memory, RawSpanMut, Registration, Router, Transport};

use crate::comm::Group;
use crate::core::{Core, Duty};
use crate::element::Element;
use crate::envelope::Envelope;
use crate::error::{ErrorKind, Result};
use crate::matching::Pattern;
use crate::p2p::{Destination, Origin, Outgoing, SendMode};
use crate::packet::{Content, Packet, Part, Source, Wish};
use crate::request::Request;

/// Enough for a rendezvous on any simulated network.
const BUFFER_BYTES: usize = 40 << 10;

/// Runs rank 0 against a rank 1 that sends what `input` says. Its first byte seeds the network. Then each 8 bytes are
/// a packet, or an operation for rank 0 to post. Returns whether rank 0 has found a violation.
pub fn inject_packets(input: &[u8]) -> bool {
    let Some((&seed, input)) = input.split_first() else {
        return false;
    };
    let mut memory = vec![0u8; 2 * BUFFER_BYTES];
    // SAFETY: the memory outlives the ranks and their network, and is used only through spans.
    let memory = unsafe { RawSpanMut::of(&mut memory) };
    let model = Model {
        refusal_percent: 0,
        slots: 64,
        ..Model::random(seed.into())
    };
    let (network, mut routers) = Simulation::new(seed.into(), model, &[0, 1]);
    let mut peer = Peer::new(routers.remove(1), memory.part(0..BUFFER_BYTES));
    let settings = Settings {
        unexpected_budget: 1000,
        ..Settings::default()
    };
    let mut core = Core::new(routers.remove(0), &settings, None);
    let group = Group::new([0, 1].into(), core.router.topology());
    let _world = core.p2p.contexts.open(0, group.into());
    let mut requests = Vec::new();
    for &[action, arguments @ ..] in input.as_chunks::<8>().0 {
        let buffer = memory.part(BUFFER_BYTES..BUFFER_BYTES + length(arguments[0]));
        let step = || {
            match action {
                0..0xf0 => peer.send(action, arguments),
                _ => requests.push(post(&mut core, action, buffer)?),
            }
            network.advance(Duration::from_millis(1));
            core.progress(Duty::All).map(drop)
        };
        if let Err(error) = { step }() {
            assert!(matches!(
                error.kind(),
                ErrorKind::Transport | ErrorKind::CollectiveMismatch
            ));
            return true;
        }
        requests.retain(|&request| {
            let is_done = core.is_done(request);
            if is_done {
                let _ = core.collect(request);
            }
            !is_done
        });
    }
    core.p2p.drop_all_unexpected();
    false
}

/// One of few lengths, so that a fuzzer finds sums that agree.
fn length(code: u8) -> usize {
    [
        0,
        1,
        16,
        32,
        100,
        BUFFER_BYTES / 2,
        BUFFER_BYTES - 16,
        BUFFER_BYTES,
    ][usize::from(code % 8)]
}

fn post(core: &mut Core, action: u8, buffer: RawSpanMut) -> Result<Request> {
    let envelope = Envelope::new(0, 0, Element::OPAQUE, buffer.len());
    let send = |mode| Outgoing {
        is_overlapped: false,
        peer: 1,
        envelope,
        data: buffer.span().into(),
        mode,
    };
    match action % 4 {
        0 => core.post_send("send", send(SendMode::Standard)),
        1 => core.post_send("ssend", send(SendMode::Synchronous)),
        _ => {
            let pattern = Pattern {
                context: 0,
                source: Some(1),
                tag: Some(0).filter(|_| action % 4 == 2),
            };
            core.post_receive(
                "recv",
                Origin::Named(1),
                pattern,
                Destination::new(buffer, Element::OPAQUE, 1).within(0),
            )
        }
    }
}

/// Rank 1, which has no core.
struct Peer {
    router: Router,
    memory: RawSpanMut,
    source: Key,
    target: Key,
}

impl Peer {
    fn new(mut router: Router, memory: RawSpanMut) -> Self {
        let [source, target] =
            [Memory::Readable(memory.span()), Memory::Writable(memory)].map(|memory| {
                let key = router.expose(0, memory, Registration::Once);
                key.expect("nothing is refused")
            });
        Self {
            router,
            memory,
            source,
            target,
        }
    }

    fn send(&mut self, kind: u8, [label, element, first, second, third, payload, flags]: [u8; 7]) {
        // A field is a small number, a likely length, or near the end of its range.
        let field = |code: u8| match code {
            0..0x40 => u64::from(code % 4) << [0, 20, 32, 0][usize::from(code / 16)],
            0x40..0xf0 => length(code) as u64,
            _ => u64::MAX - u64::from(!code),
        };
        let detail = u32::from_le_bytes([kind % 32, element, 0, 0]);
        let header = Header {
            label: (label % 4).into(),
            detail,
            fields: [first, second, third].map(field),
        };
        // A forged key is for the adapter to refuse, so the keys here are true, and fit their packets.
        let send = u32::from(payload % 4);
        let source = [
            Source::Scattered,
            Source::Contiguous,
            Source::Exposed(self.source),
            Source::Prompt(self.source),
        ][usize::from(flags % 4)];
        let rts = Packet::Rts {
            envelope: Envelope::default(),
            send,
            source,
        };
        let cts = Packet::Cts {
            send,
            receive: 0,
            part: Part::default(),
            wish: Wish::Written(self.target),
        };
        let data = Packet::Data {
            receive: 0,
            offset: 0,
            content: Content::Exposed(self.source.from_offset(length(payload))),
        };
        let is_of_kind = |packet: &Packet| packet.header().detail as u8 == kind % 32;
        let body = [rts, cts, data]
            .into_iter()
            .find(is_of_kind)
            .map(|it| it.body());
        let payload = match &body {
            Some(body) if flags < 128 => body.as_bytes().into(),
            _ => rmpi_transport::Payload::Contiguous(self.memory.span().first(length(payload))),
        };
        let _ = self.router.send(0, &header, payload);
        let _ = self
            .router
            .poll(&mut |_| std::ops::ControlFlow::Continue(()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_packets_are_taken_or_refused() {
        let mut refused = 0;
        for seed in 0..20_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut input = vec![random.u8(..)];
            for _ in 0..random.usize(1..6) {
                input.push(
                    [0xf0, 0xf1, 0xf2, 1, 2, 3, 4, 6, 7, 8, 12, 16, 20, 24][random.usize(..14)],
                );
                input.extend([(); 7].map(|()| if random.bool() { 0 } else { random.u8(..) }));
            }
            let outcome = std::panic::catch_unwind(|| inject_packets(&input));
            refused += u32::from(outcome.unwrap_or_else(|_| panic!("seed {seed}")));
        }
        assert!((2000..18_000).contains(&refused), "{refused} were refused");
    }
}
