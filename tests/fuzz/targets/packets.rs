//! The packets that a rank's core takes from a peer, among sends and receives of its own.

#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|data: &[u8]| {
    rmpi_engine::fuzz::inject_packets(data);
});
