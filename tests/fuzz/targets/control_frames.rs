//! The framing and the codec of every control protocol, and the diagnosis that is made from what ranks send.

#![no_main]

use libfuzzer_sys::fuzz_target;
use rmpi_control::codec;
use rmpi_control::diagnosis::{self, RankState};
use rmpi_control::framing::{Decoder, Preamble};
use rmpi_control::message::{self, FromRank, ToRank};
use serde::{Serialize, de::DeserializeOwned};

// The launcher is a program and not a library, so its source is compiled in.
#[allow(dead_code)]
#[path = "../../../launcher/src/protocol.rs"]
mod protocol;

/// How the fuzzer's bytes become a stream.
#[derive(Clone, Copy)]
enum Shape {
    /// They are the whole stream, so the preamble and the lengths may be wrong.
    Raw,
    /// They are cut at [`FRAME_SEPARATOR`] into the bodies of valid frames, so the fuzzer need not keep lengths right.
    Framed,
}

const FRAME_SEPARATOR: u8 = 0xfe;

struct Input<'a> {
    shape: Shape,
    /// The size of the reads in which the stream arrives.
    read_bytes: usize,
    bytes: &'a [u8],
}

impl Input<'_> {
    fn stream(&self, preamble: Preamble) -> Vec<u8> {
        if let Shape::Raw = self.shape {
            return self.bytes.to_vec();
        }
        let mut stream = preamble.magic.to_vec();
        stream.extend(preamble.version.to_le_bytes());
        for body in self.bytes.split(|&byte| byte == FRAME_SEPARATOR) {
            stream.extend((body.len() as u32).to_le_bytes());
            stream.extend(body);
        }
        stream
    }

    /// The messages before the first error. They must not depend on how the stream is cut into reads.
    fn messages<T: Serialize + DeserializeOwned>(&self, preamble: Preamble) -> Vec<T> {
        let stream = self.stream(preamble);
        let at_once: Vec<T> = decode(preamble, [&stream[..]]);
        let in_reads: Vec<T> = decode(preamble, stream.chunks(self.read_bytes));
        let encoded = codec::encode(&at_once).unwrap();
        assert_eq!(codec::encode(&in_reads).unwrap(), encoded);
        // An agent passes messages on, so whatever decodes must survive being encoded and decoded again.
        let again: Vec<T> = codec::decode(&encoded).unwrap();
        assert_eq!(codec::encode(&again).unwrap(), encoded);
        at_once
    }
}

fn decode<'a, T: DeserializeOwned>(
    preamble: Preamble,
    reads: impl IntoIterator<Item = &'a [u8]>,
) -> Vec<T> {
    let mut decoder = Decoder::new(preamble.magic);
    let mut messages = Vec::new();
    for read in reads {
        decoder.feed(read);
        loop {
            match decoder.message() {
                Ok(Some(message)) => messages.push(message),
                Ok(None) => break,
                Err(_) => return messages,
            }
        }
    }
    messages
}

/// Takes each `Waiting` as the answer of one more rank. No contents may make a report panic.
fn diagnose(messages: &[FromRank]) {
    let mut ranks = Vec::new();
    let mut summaries = Vec::new();
    for message in messages {
        match message {
            FromRank::Waiting(_, waiting) => ranks.push(RankState {
                host: ["a", "b"][ranks.len() % 2],
                state: Ok(waiting),
            }),
            FromRank::Finished(summary) => summaries.push(&**summary),
            _ => {}
        }
    }
    let deadlock = diagnosis::deadlock(&ranks);
    assert!(deadlock.is_from_error || deadlock.report.starts_with("deadlock: "));
    assert!(diagnosis::fabric_failure(&ranks).starts_with("the fabric has failed: "));
    let has_unreceived = summaries.iter().any(|summary| summary.unreceived.is_some());
    assert_eq!(diagnosis::unreceived(summaries).is_some(), has_unreceived);
}

fuzz_target!(|data: &[u8]| {
    let [selector, read_bytes, bytes @ ..] = data else {
        return;
    };
    let input = Input {
        shape: [Shape::Framed, Shape::Raw][usize::from(selector >> 7)],
        read_bytes: usize::from(*read_bytes) + 1,
        bytes,
    };
    match selector % 5 {
        0 => diagnose(&input.messages::<FromRank>(message::PREAMBLE)),
        1 => drop(input.messages::<ToRank>(message::PREAMBLE)),
        2 => drop(input.messages::<protocol::FromAgent>(protocol::PREAMBLE)),
        3 => drop(input.messages::<protocol::ToAgent>(protocol::PREAMBLE)),
        _ => drop(input.messages::<protocol::RingMessage>(protocol::PREAMBLE)),
    }
});
