//! The datagrams that reach a rank's UD queue pair.

#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|datagrams: Vec<&[u8]>| {
    rmpi_transport::inject_datagrams(datagrams.into_iter());
});
