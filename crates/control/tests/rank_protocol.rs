//! The bytes of every message between a rank and its agent. Programs that have been built already write and expect
//! exactly these, so a pin here is never edited: a failure means that the change to the protocol must be undone.
//!
//! Bytes are in hexadecimal, with a space between fields. Integers are little-endian; a variant's index has 32 bits, a
//! length or a `usize` 64, and the tag of an `Option` 8.

use std::fmt::Debug;
use std::io::{Read, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;

use rmpi_control::call_slot::SlotAddress;
use rmpi_control::codec;
use rmpi_control::fence::{Column, Digest, RankMap};
use rmpi_control::framing::Connection;
use rmpi_control::gate::Secret;
use rmpi_control::message::{
    AddressRecord, CollectiveCall, Failure, FromRank, PREAMBLE, Profile, Query, RdmaSummary,
    SiteWait, Summary, ToRank, TraceEvent, Traffic, Volume, Waiting, Welcome,
};
use rmpi_control::termination::Tally;
use serde::{Serialize, de::DeserializeOwned};

fn bytes(hexadecimal: &str) -> Vec<u8> {
    let digits: String = hexadecimal.split_whitespace().collect();
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

#[track_caller]
fn assert_pinned<T: Serialize + DeserializeOwned + Debug>(message: &T, hexadecimal: &str) {
    let pinned = bytes(hexadecimal);
    assert_eq!(codec::encode(message).unwrap(), pinned, "{message:?}");
    let decoded: T = codec::decode(&pinned).unwrap();
    assert_eq!(format!("{decoded:?}"), format!("{message:?}"));
    // `Debug` hides the secret, so compare the bytes too.
    assert_eq!(codec::encode(&decoded).unwrap(), pinned, "{message:?}");
}

/// Checks one or more examples of each variant of an enum. The patterns form a `match` with no default arm, so a
/// variant without an example does not compile.
macro_rules! pin_every_variant {
    ($($variant:pat => { $($example:expr => $bytes:expr;)+ })+) => {
        let pattern_of = |message: &_| match *message {
            $($variant => stringify!($variant),)+
        };
        $($(
            let example = $example;
            assert_eq!(pattern_of(&example), stringify!($variant));
            assert_pinned(&example, $bytes);
        )+)+
    };
}

#[test]
fn a_connection_opens_with_the_preamble_and_frames_have_a_length() {
    let magic = "00726d70692d726b";
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let mut connection = Connection::new(ours.into(), None, PREAMBLE).unwrap();

    theirs
        .write_all(&bytes(&format!("{magic} 01000000 04000000 03000000")))
        .unwrap();
    assert_eq!(connection.version().unwrap(), Some(1));
    assert!(matches!(connection.receive(), Ok(Some(ToRank::Release))));

    connection.send(&FromRank::Join);
    drop(connection);
    let mut written = Vec::new();
    theirs.read_to_end(&mut written).unwrap();
    assert_eq!(
        written,
        bytes(&format!("{magic} 03000000 04000000 00000000"))
    );
}

fn welcome(address: Option<IpAddr>, traced: bool) -> ToRank {
    ToRank::Welcome(Welcome {
        rank: 1,
        size: 2,
        node: 3,
        host: "n7".into(),
        address,
        traced,
        secret: Secret {
            stream_key: *b"0123456789abcdef",
            datagram_key: 4,
            fabric_seed: 5,
        },
    })
}

#[test]
fn messages_to_a_rank() {
    pin_every_variant! {
        ToRank::Welcome(_) => {
            welcome(None, false) =>
                "00000000 0100000000000000 0200000000000000 0300000000000000 0200000000000000 6e37
                 00 00
                 30313233343536373839616263646566 0400000000000000 0500000000000000";
            welcome("10.0.1.2".parse().ok(), true) =>
                "00000000 0100000000000000 0200000000000000 0300000000000000 0200000000000000 6e37
                 01 00000000 0a000102 01
                 30313233343536373839616263646566 0400000000000000 0500000000000000";
            welcome("fd00::102".parse().ok(), false) =>
                "00000000 0100000000000000 0200000000000000 0300000000000000 0200000000000000 6e37
                 01 01000000 fd000000000000000000000000000102 00
                 30313233343536373839616263646566 0400000000000000 0500000000000000";
        }
        ToRank::AddressRecords(_) => {
            ToRank::AddressRecords(vec![
                AddressRecord { rank: 5, bytes: vec![0xaa, 0xbb] },
                AddressRecord { rank: 6, bytes: vec![] },
            ]) =>
                "01000000 0200000000000000
                 0500000000000000 0200000000000000 aabb
                 0600000000000000 0000000000000000";
        }
        ToRank::Query(_) => {
            ToRank::Query(Query { number: 7, traffic: false }) => "02000000 0700000000000000 00";
            ToRank::Query(Query { number: 0x0102, traffic: true }) => "02000000 0201000000000000 01";
        }
        ToRank::Release => {
            ToRank::Release => "03000000";
        }
        ToRank::Stop(_) => {
            ToRank::Stop("é!".into()) => "04000000 0300000000000000 c3a921";
        }
        ToRank::Variables(_) => {
            ToRank::Variables(vec![("A".into(), "1".into())]) =>
                "05000000 0100000000000000 0100000000000000 41 0100000000000000 31";
        }
        ToRank::Digest(_) => {
            ToRank::Digest(Digest { node_of: RankMap::of(&[0, 0, 1, 1]), classes: Column::of([&vec![0xaa]; 4]) }) =>
                "06000000 04000000 0100000000000000 00000000 02000000 02000000 \
                 0100000000000000 0100000000000000 aa 04000000 0100000000000000 00000000 01000000 04000000";
        }
        ToRank::CallSlot(_) => {
            ToRank::CallSlot(SlotAddress { path: "p".into(), identity: (1, 2), index: 3 }) =>
                "08000000 0100000000000000 70 0100000000000000 0200000000000000 0300000000000000";
        }
        ToRank::Records(_) => {
            ToRank::Records(vec![vec![0xaa]]) => "07000000 0100000000000000 0100000000000000 aa";
        }
    }
}

/// Every field has a value of its own, so that two fields cannot swap places unnoticed.
fn full_waiting() -> Waiting {
    Waiting {
        tally: Tally {
            sent: 1,
            received: 2,
            pending: 3,
            blocked: 4,
        },
        call: "c".into(),
        peer: Some(5),
        detail: "d".into(),
        site: "s".into(),
        needs: vec![6, 7],
        collective: Some(CollectiveCall {
            id: (8, 9, 10),
            fingerprint: [11, 12],
            description: "w".into(),
        }),
        hints: vec!["h".into()],
        traffic: vec![Traffic {
            host: "n".into(),
            sent: 13,
            received: 14,
        }],
    }
}

fn full_summary() -> Summary {
    let volume = Volume {
        messages: 1,
        bytes: 2,
    };
    Summary {
        sent: vec![("shm".into(), volume)],
        connections: 3,
        resends: 4,
        elapsed_ns: 5,
        waited_ns: 6,
        unreceived: Some((7, "u".into())),
        rdma: None,
    }
}

#[test]
fn messages_from_a_rank() {
    pin_every_variant! {
        FromRank::Join => {
            FromRank::Join => "00000000";
        }
        FromRank::AddressRecord(_) => {
            FromRank::AddressRecord(vec![0xaa, 0xbb, 0xcc]) => "01000000 0300000000000000 aabbcc";
        }
        FromRank::Waiting(..) => {
            FromRank::Waiting(15, full_waiting().into()) =>
                "02000000 0f00000000000000
                 0100000000000000 0200000000000000 0300000000000000 0400000000000000
                 0100000000000000 63
                 01 0500000000000000
                 0100000000000000 64
                 0100000000000000 73
                 0200000000000000 0600000000000000 0700000000000000
                 01 0800000000000000 0900000000000000 0a000000 0b00000000000000 0c00000000000000 0100000000000000 77
                 0100000000000000 0100000000000000 68
                 0100000000000000 0100000000000000 6e 0d00000000000000 0e00000000000000";
            FromRank::Waiting(1, Box::default()) =>
                "02000000 0100000000000000
                 0000000000000000 0000000000000000 0000000000000000 0000000000000000
                 0000000000000000 00 0000000000000000 0000000000000000
                 0000000000000000 00 0000000000000000 0000000000000000";
        }
        FromRank::Finalizing => {
            FromRank::Finalizing => "03000000";
        }
        FromRank::Finished(_) => {
            FromRank::Finished(full_summary()) =>
                "04000000
                 0100000000000000 0300000000000000 73686d 0100000000000000 0200000000000000
                 0300000000000000 0400000000000000 0500000000000000 0600000000000000
                 01 0700000000000000 0100000000000000 75";
            FromRank::Finished(Summary::default()) =>
                "04000000
                 0000000000000000
                 0000000000000000 0000000000000000 0000000000000000 0000000000000000
                 00";
        }
        FromRank::Failed(_) => {
            FromRank::Failed(Failure { message: "no".into(), is_echo: false }) =>
                "05000000 0200000000000000 6e6f 00";
            FromRank::Failed(Failure { message: "no".into(), is_echo: true }) =>
                "05000000 0200000000000000 6e6f 01";
        }
        FromRank::Warning(_) => {
            FromRank::Warning("w".into()) => "06000000 0100000000000000 77";
        }
        FromRank::Attached(_) => {
            FromRank::Attached("shm".into()) => "07000000 0300000000000000 73686d";
        }
        FromRank::Rdma(_) => {
            FromRank::Rdma(RdmaSummary {
                zero_copy_bytes: 1, cache_hits: 2, cache_misses: 3, cache_invalidations: 4, cache_off: Some("o".into()),
                registrations: 5, failed_registrations: 6, stalls: 7, evictions: 8, registration_ns: 9,
                registration_ns_per_mib: 10, lock_limit: Some(11),
            }) =>
                "09000000
                 0100000000000000 0200000000000000 0300000000000000 0400000000000000 01 0100000000000000 6f
                 0500000000000000 0600000000000000 0700000000000000 0800000000000000 0900000000000000
                 0a00000000000000 01 0b00000000000000";
        }
        FromRank::Publish { .. } => {
            FromRank::Publish { class: vec![0xaa], record: vec![0xbb] } =>
                "0a000000 0100000000000000 aa 0100000000000000 bb";
        }
        FromRank::Computing(..) => {
            FromRank::Computing(1, Box::default()) =>
                "0c000000 0100000000000000
                 0000000000000000 0000000000000000 0000000000000000 0000000000000000
                 0000000000000000 00 0000000000000000 0000000000000000
                 0000000000000000 00 0000000000000000 0000000000000000";
        }
        FromRank::Profile(_) => {
            FromRank::Profile(Profile {
                sites: vec![SiteWait { call: "c".into(), site: "s".into(), waited_ns: 1 }],
                peers: vec![(2, 3)],
            }) =>
                "0d000000 0100000000000000 0100000000000000 63 0100000000000000 73 0100000000000000 \
                 0100000000000000 0200000000000000 0300000000000000";
        }
        FromRank::LookUp { .. } => {
            FromRank::LookUp { fence: 1, ranks: vec![7] } => "0b000000 01000000 0100000000000000 0700000000000000";
        }
        FromRank::Trace(_) => {
            FromRank::Trace(vec![]) => "08000000 0000000000000000";
            FromRank::Trace(vec![TraceEvent::Matched { peer: 1, ordinal: 2, at_ns: 3 }]) =>
                "08000000 0100000000000000 02000000 0100000000000000 0200000000000000 0300000000000000";
        }
    }
}

#[test]
fn trace_events() {
    pin_every_variant! {
        TraceEvent::Call { .. } => {
            TraceEvent::Call { name: "send".into(), site: "s".into(), start_ns: 1, end_ns: 2 } =>
                "00000000 0400000000000000 73656e64 0100000000000000 73 0100000000000000 0200000000000000";
        }
        TraceEvent::Sent { .. } => {
            TraceEvent::Sent { peer: 1, ordinal: 2, bytes: 3, at_ns: 4 } =>
                "01000000 0100000000000000 0200000000000000 0300000000000000 0400000000000000";
        }
        TraceEvent::Matched { .. } => {
            TraceEvent::Matched { peer: 1, ordinal: 2, at_ns: 3 } =>
                "02000000 0100000000000000 0200000000000000 0300000000000000";
        }
    }
}
