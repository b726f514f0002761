//! What copying, registering and the wire cost on this node, and what follows for a long message.
//!
//! Times are whole picoseconds, since floating-point arithmetic would raise flags that are the program's.

use std::time::Duration;

use crate::remote;
use crate::tuning::{CACHE_USES, CHUNK_BYTES, READ_DELAY};

#[derive(Clone)]
pub struct Costs {
    /// To register one page, and to deregister it.
    pub register_ps: u64,
    pub deregister_ps: u64,
    /// What each further byte adds to a registration.
    pub pin_ps_per_byte: u64,
    /// To ask the kernel whether a cached buffer still has its pages.
    check_ps: u64,
    wire_ps_per_byte: u64,
    /// Copying memory that is in the cache.
    best_copy_ps_per_byte: u64,
    /// Copying as it has gone lately, by the logarithm of the message's length: long ones come from main memory.
    copy_ps_per_byte: [u64; usize::BITS as usize],
}

/// The times of a registration and of its end.
#[derive(Clone, Copy)]
pub struct Timing {
    pub register: Duration,
    pub deregister: Duration,
}

fn picoseconds(time: Duration) -> u64 {
    (time.as_nanos() as u64).saturating_mul(1000)
}

impl Costs {
    /// `page` is for one page. `sample` and `copy` are for `sample_bytes`.
    pub fn new(
        mbit_per_s: u64,
        page: Timing,
        sample: Timing,
        copy: Duration,
        sample_bytes: usize,
    ) -> Self {
        let per_byte = |time: Duration| picoseconds(time) / sample_bytes as u64;
        let whole = |timing: Timing| timing.register + timing.deregister;
        Self {
            register_ps: picoseconds(page.register),
            deregister_ps: picoseconds(page.deregister),
            pin_ps_per_byte: per_byte(whole(sample).saturating_sub(whole(page))),
            check_ps: 0,
            // A port that gives no rate is taken to be faster than any copy.
            wire_ps_per_byte: 8_000_000u64.checked_div(mbit_per_s).unwrap_or(0),
            best_copy_ps_per_byte: per_byte(copy),
            copy_ps_per_byte: [per_byte(copy); usize::BITS as usize],
        }
    }

    fn copy_rate(&mut self, message_bytes: usize) -> &mut u64 {
        &mut self.copy_ps_per_byte[message_bytes.max(1).ilog2() as usize]
    }

    /// Notes that copying `bytes` of a message took `time`. One interrupt must not spoil the estimate.
    pub fn note_copy(&mut self, message_bytes: usize, bytes: usize, time: Duration) {
        let rate = self.copy_rate(message_bytes);
        let sample = picoseconds(time) / bytes.max(1) as u64;
        *rate = (7 * *rate + sample.min(2 * *rate + 8)).div_ceil(8);
    }

    pub fn note_check(&mut self, time: Duration) {
        self.check_ps = picoseconds(time);
    }

    /// How much could be copied in the time that a read, with a check at each end, adds to a message's way.
    pub fn read_delay_bytes(&self) -> usize {
        let delay_ps = 2 * self.check_ps + picoseconds(READ_DELAY);
        (delay_ps / self.best_copy_ps_per_byte.max(1)) as usize
    }

    fn registration_ps(&self, bytes: usize) -> u64 {
        self.register_ps + self.pin_ps_per_byte * bytes as u64
    }

    /// What a message costs if it is copied, and if it is registered for one use in the best chunks of at most `most` bytes.
    pub fn quote(&mut self, bytes: usize, most: usize) -> remote::Costs {
        let wire_ps = self.wire_ps_per_byte * bytes as u64;
        // Both ends register the first chunk before anything moves. From then on the wire or the registering is the
        // slower, and a last deregistration follows.
        let registered_ps = |chunk: usize| {
            let chunk_ps = self.registration_ps(chunk.min(bytes));
            let all_ps = (chunk_ps + self.deregister_ps) * bytes.div_ceil(chunk) as u64;
            2 * chunk_ps + all_ps.max(wire_ps) + self.deregister_ps
        };
        let chunks = CHUNK_BYTES.into_iter().filter(|&chunk| chunk <= most);
        let Some((by_reads, part_bytes)) = chunks.map(|it| (registered_ps(it), it)).min() else {
            return remote::Costs::NO_READS;
        };
        let best_copy = self.best_copy_ps_per_byte;
        let copy_rate = self.copy_rate(bytes);
        let costs = remote::Costs {
            by_frames: wire_ps.max(*copy_rate * bytes as u64),
            by_reads,
            part_bytes,
        };
        // Without copies the estimate would stay as it is for ever, so it drifts down until copying is tried again.
        if costs.favour_reads() {
            *copy_rate -= copy_rate.saturating_sub(best_copy).div_ceil(64);
        }
        costs
    }

    /// After how many uses the copies of a buffer have cost as much as keeping it registered would.
    pub fn uses_to_cache(&mut self, bytes: usize) -> u32 {
        let caching_ps = self.registration_ps(bytes) + self.deregister_ps;
        let uses = caching_ps.div_ceil((*self.copy_rate(bytes) * bytes as u64).max(1));
        uses.clamp((*CACHE_USES.start()).into(), (*CACHE_USES.end()).into()) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With registration at 0.06 ns a byte beyond its fixed cost.
    fn costs(gbit_per_s: u64, register_us: u64, copy_us_per_mib: u64) -> Costs {
        let timing = |more_us| Timing {
            register: Duration::from_micros(register_us + more_us),
            deregister: Duration::from_micros(register_us),
        };
        let copy = Duration::from_micros(copy_us_per_mib);
        Costs::new(1000 * gbit_per_s, timing(0), timing(63), copy, 1 << 20)
    }

    #[test]
    fn the_choice_follows_the_wire_the_adapter_and_the_memory() {
        let registers = |mut costs: Costs, bytes| costs.quote(bytes, usize::MAX).favour_reads();
        assert!(!registers(costs(100, 16, 200), 256 << 10));
        assert!(registers(costs(100, 16, 200), 16 << 20));
        assert!(!registers(costs(25, 16, 200), 16 << 20), "a slow wire");
        assert!(!registers(costs(100, 280, 200), 16 << 20), "a slow adapter");
        assert!(!registers(costs(100, 16, 80), 16 << 20), "fast memory");
        assert!(!costs(100, 16, 200).quote(16 << 20, 4096).favour_reads());
    }

    #[test]
    fn slow_copies_turn_to_registering_but_not_for_ever() {
        let bytes = 16 << 20;
        let mut costs = costs(100, 16, 50);
        costs.note_copy(bytes, 1 << 20, Duration::from_secs(1));
        assert!(!costs.quote(bytes, bytes).favour_reads(), "one outlier");
        (0..20).for_each(|_| costs.note_copy(bytes, 1 << 20, Duration::from_micros(300)));
        let registered = (0..1000).take_while(|_| costs.quote(bytes, bytes).favour_reads());
        assert!((20..200).contains(&registered.count()));
    }
}
