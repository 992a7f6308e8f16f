//! Fallible allocation, for host memory whose size comes from input. Rust's usual allocations abort the process when
//! they fail, and in a container one that succeeds can get the process killed as it is written.

use crate::memory_limits::FreeMemory;
use crate::{Result, ensure, error};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Left free for the small allocations that cannot report a failure, the host program's among them.
const HEADROOM: usize = 64 << 20;
/// Asking the system reads several files, so small requests are added up to this size first.
const UNCHECKED_BYTES: usize = 8 << 20;

/// The host memory that a plan may count on: what the machine, the container and the process's limits leave, without swap.
pub fn available_host_memory() -> usize {
    FreeMemory::now().without_swap().saturating_sub(HEADROOM)
}

/// Fails unless the host can give this many more bytes. Call it before a library that allocates infallibly.
pub fn check_host_memory(bytes: usize) -> Result<()> {
    static UNCHECKED: AtomicUsize = AtomicUsize::new(0);
    if bytes < UNCHECKED_BYTES && UNCHECKED.fetch_add(bytes, Relaxed) + bytes < UNCHECKED_BYTES {
        return Ok(());
    }
    let (free, limit) = FreeMemory::now().with_swap();
    let free = free.saturating_sub(HEADROOM);
    // The sum stays high while memory is short, so that small requests cannot use up the headroom.
    if free >= UNCHECKED_BYTES {
        UNCHECKED.store(0, Relaxed);
    }
    ensure!(bytes <= free, OutOfMemory, "the host cannot give {bytes} more bytes; {limit} leaves {free}");
    Ok(())
}

/// An empty vector that takes `count` items without growing.
pub fn try_with_capacity<T>(count: usize) -> Result<Vec<T>> {
    let (bytes, mut items) = (count.saturating_mul(size_of::<T>()), Vec::new());
    check_host_memory(bytes)?;
    items.try_reserve_exact(count).map_err(|_| error!(OutOfMemory, "the host cannot give {bytes} more bytes"))?;
    Ok(items)
}

/// As `vec![value; count]`.
pub fn try_filled<T: Clone>(value: T, count: usize) -> Result<Vec<T>> {
    let mut items = try_with_capacity(count)?;
    items.resize(count, value);
    Ok(items)
}

/// As `items.to_vec()`.
pub fn try_to_vec<T: Clone>(items: &[T]) -> Result<Vec<T>> {
    let mut copy = try_with_capacity(items.len())?;
    copy.extend_from_slice(items);
    Ok(copy)
}

/// As `items.collect()`, for at most `count` items.
pub fn try_collect<T>(count: usize, items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let mut collected = try_with_capacity(count)?;
    collected.extend(items);
    Ok(collected)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn a_size_that_cannot_be_had_is_an_error() {
        for count in [1 << 50, usize::MAX] {
            assert_eq!(try_filled(0f32, count).unwrap_err().kind, ErrorKind::OutOfMemory);
        }
        assert_eq!(try_filled(7, 3).unwrap(), [7, 7, 7]);
        assert_eq!(try_to_vec(&[1, 2]).unwrap(), [1, 2]);
    }
}
