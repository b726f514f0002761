//! A thread's floating-point mode: rounding, flushing of denormals, and traps.
//!
//! A reduction may run in whichever thread polls, and must give the bits that it would have given in its caller's.

/// The bits of the processor's control registers.
#[derive(Clone, Copy, PartialEq)]
pub struct FloatMode(u32);

impl FloatMode {
    /// This thread's.
    #[inline]
    pub fn current() -> Self {
        Self(registers::read() & !registers::FLAGS)
    }

    /// Makes it this thread's until the result is dropped. If it differs from the thread's own, nothing traps meanwhile,
    /// since the signal would go to the wrong thread.
    #[inline]
    pub fn adopt(self) -> Adopted {
        let own = registers::read();
        if own & !registers::FLAGS == self.0 {
            return Adopted(None);
        }
        registers::write(registers::without_traps(self.0));
        Adopted(Some(own))
    }

    /// For a thread that blocks all signals, where a trap would kill the process.
    pub fn turn_traps_off() {
        registers::write(registers::without_traps(registers::read()));
    }
}

/// Has what the registers held before, if they were changed.
pub struct Adopted(Option<u32>);

impl Drop for Adopted {
    #[inline]
    fn drop(&mut self) {
        if let Some(own) = self.0 {
            registers::write(own);
        }
    }
}

/// MXCSR, and above it the x87 control word, which `long double` follows.
#[cfg(target_arch = "x86_64")]
mod registers {
    use std::arch::asm;

    pub const FLAGS: u32 = 0x3f;

    #[inline]
    pub fn read() -> u32 {
        let (mut sse, mut x87) = (0u32, 0u16);
        // SAFETY: each instruction only fills its variable.
        unsafe {
            asm!("stmxcsr [{}]", "fnstcw [{}]", in(reg) &mut sse, in(reg) &mut x87, options(nostack, preserves_flags));
        }
        sse | u32::from(x87) << 16
    }

    #[cold]
    pub fn write(bits: u32) {
        let (sse, x87) = (bits & 0xffff, (bits >> 16) as u16);
        // SAFETY: the reserved bits are as `read` has found them, and the program has computed in this mode itself.
        unsafe { asm!("ldmxcsr [{}]", "fldcw [{}]", in(reg) &sse, in(reg) &x87, options(nostack)) };
    }

    pub fn without_traps(bits: u32) -> u32 {
        bits | 0x1f80 | 0x3f << 16
    }
}

/// FPCR. The flags are in another register.
#[cfg(target_arch = "aarch64")]
mod registers {
    use std::arch::asm;

    pub const FLAGS: u32 = 0;

    #[inline]
    pub fn read() -> u32 {
        let bits: u64;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nomem, nostack, preserves_flags)) };
        bits as u32
    }

    #[cold]
    pub fn write(bits: u32) {
        // SAFETY: the reserved bits are as `read` has found them, and the program has computed in this mode itself.
        unsafe { asm!("msr fpcr, {}", in(reg) u64::from(bits), options(nostack)) };
    }

    pub fn without_traps(bits: u32) -> u32 {
        bits & !0x9f00
    }
}

/// Elsewhere only the rounding mode is carried over, through the C library.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod registers {
    // SAFETY: these are the declarations of <fenv.h>, and both functions accept any argument.
    unsafe extern "C" {
        #[link_name = "fegetround"]
        pub safe fn read() -> u32;
        #[link_name = "fesetround"]
        pub safe fn write(mode: u32) -> i32;
    }

    pub const FLAGS: u32 = 0;

    pub fn without_traps(bits: u32) -> u32 {
        bits
    }
}
