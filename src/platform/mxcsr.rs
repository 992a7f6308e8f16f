//! x86-64's register MXCSR, which holds the traps, the rounding and the flags of all arithmetic in f32 and f64.

use std::arch::asm;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mxcsr(u32);

impl Mxcsr {
    const NO_TRAPS_AND_NEAREST: Self = Self(0x1f80);

    fn current() -> Self {
        let mut value = 0u32;
        // SAFETY: `stmxcsr` writes four bytes, the size of `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack)) };
        Self(value)
    }

    /// Gives this thread the default value, which Rust assumes, and returns the one that it had.
    pub fn reset() -> Self {
        let former = Self::current();
        Self::NO_TRAPS_AND_NEAREST.restore();
        former
    }

    /// Call this just before control goes back to the code that the value came from.
    pub fn restore(&self) {
        // SAFETY: MXCSR has held this value, or it is the default, so no reserved bit is set.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const self.0, options(nostack)) };
    }
}

#[cfg(test)]
mod tests {
    use super::Mxcsr;
    use crate::platform::FloatEnvironment;

    /// Game engines flush subnormals to zero with `_mm_setcsr`, which leaves the x87 unit's settings as they are.
    #[test]
    fn a_thread_that_changed_only_mxcsr_is_reset_and_restored() {
        const FLUSHES_TO_ZERO: Mxcsr = Mxcsr(0x9fc0);
        FLUSHES_TO_ZERO.restore();
        let (hosts, inside) = (FloatEnvironment::reset(), Mxcsr::current());
        hosts.restore();
        assert_eq!([inside, Mxcsr::reset()], [Mxcsr::NO_TRAPS_AND_NEAREST, FLUSHES_TO_ZERO]);
    }
}
