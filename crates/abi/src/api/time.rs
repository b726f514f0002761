//! The clock. It is converted to seconds without rounding, which would raise the program's
//! floating-point "inexact" flag, or kill a program that traps it.

use std::time::Duration;

use nix::time::ClockId;
use rmpi_engine::system;

const NS_PER_SECOND: u64 = 1_000_000_000;
const FRACTION_BITS: u32 = 32;

// The fraction must tell nanoseconds apart, and its numerator must not overflow.
const _: () = assert!(1 << FRACTION_BITS >= NS_PER_SECOND);
const _: () = assert!(NS_PER_SECOND.leading_zeros() >= FRACTION_BITS);

/// Divides in fixed point, and cuts the quotient to the digits that an `f64` has. The conversion
/// and the division by a power of two are then exact. It holds for 136 years.
fn seconds(ns: u64) -> f64 {
    let whole = (ns / NS_PER_SECOND) << FRACTION_BITS;
    let fraction = ((ns % NS_PER_SECOND) << FRACTION_BITS) / NS_PER_SECOND;
    let fixed = whole | fraction;
    let excess_bits = (u64::BITS - fixed.leading_zeros()).saturating_sub(f64::MANTISSA_DIGITS);
    let exact = (fixed >> excess_bits) << excess_bits;
    exact as f64 / (1_u64 << FRACTION_BITS) as f64
}

pub fn wtime() -> f64 {
    seconds(system::clock_ns())
}

pub fn wtick() -> f64 {
    let resolution = ClockId::CLOCK_MONOTONIC.res().map(Duration::from);
    match resolution.map_or(1, |tick| tick.as_nanos() as u64) {
        // The usual resolution is too small for the fixed point to give it precisely.
        1 => 1e-9,
        ns => seconds(ns),
    }
}
