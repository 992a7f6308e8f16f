//! Reading and writing the elements of a tensor that is on the host.

use crate::access::held;
use crate::{AccessGuard, Permission, Result, Tensor, ensure, ffi, read_floats, try_to_vec, write_floats};
use bytemuck::Pod;
use std::ops::RangeInclusive;

impl Tensor {
    /// Keeps writers out until the guard drops. With `beside_own_writes`, an [`Access`](crate::Access) of this thread serves
    /// instead, even one that writes.
    fn guard_reading(&self, beside_own_writes: bool) -> Result<Option<AccessGuard>> {
        ensure!(self.permission() >= Permission::Read, InvalidArgument, "{self:?} has no elements to read");
        let lock = self.lock().filter(|lock| !(lock.is_frozen() || beside_own_writes && held(lock).is_some()));
        let guard = lock.map(|lock| lock.shared().map_err(|error| error.within(format!("{self:?}")))).transpose()?;
        ensure!(self.is_valid(), State, "{}", self.ended_loan());
        Ok(guard)
    }

    #[inline]
    #[track_caller]
    fn host_run(&self, index: &[usize], count: usize) -> *mut u8 {
        let (address, last) = (self.address(index), self.rank() - 1);
        let room = self.shape()[last] - index.get(last).copied().unwrap_or(0);
        assert!(self.on_host() && count <= room && (count < 2 || self.strides()[last] == 1));
        address
    }

    /// Reads host floats along the dense last axis, from `index` on.
    #[inline]
    #[track_caller]
    pub fn read(&self, index: &[usize], to: &mut [f32]) {
        // The CPU's kernels read runs of a few elements, so a tensor with nothing to guard must not pay for the call.
        let needs_guard = self.lock().is_some() || self.permission() < Permission::Read;
        let _reading =
            needs_guard.then(|| self.guard_reading(true).unwrap_or_else(|error| panic!("{}", error.message)));
        // SAFETY: `host_run` checks that the run lies in this host tensor, and the guard keeps writers out.
        unsafe { read_floats(self.host_run(index, to.len()), self.dtype(), to) }
    }

    /// Writes host floats along the dense last axis, from `index` on.
    ///
    /// # Safety
    /// No other view of the memory exists yet, or an [`Access`](crate::Access) that writes this tensor is running. No other
    /// thread is using this run of it.
    #[inline]
    #[track_caller]
    pub unsafe fn write(&self, index: &[usize], from: &[f32]) {
        // SAFETY: `host_run` checks the bounds; the caller promises the rest.
        unsafe { write_floats(from, self.host_run(index, from.len()), self.dtype()) }
    }

    /// # Safety
    /// The memory stays valid, and nothing writes it, while the slice lives.
    #[track_caller]
    unsafe fn slice_unchecked<T: Pod>(&self) -> &[T] {
        let same_size = size_of::<T>() == self.dtype().size();
        assert!(self.on_host() && self.is_dense() && same_size, "cannot list {self:?}");
        // SAFETY: dense, aligned host memory of this many elements, and any bits are a valid `T`.
        unsafe { ffi::slice(self.data().cast::<T>(), self.elements(), "data") }.unwrap_or_default()
    }

    /// Lends `body` the elements of a dense host tensor, as the plain type `T` of the same size. Meanwhile, writing any view of
    /// the memory is an error.
    #[track_caller]
    pub fn with_slice<T: Pod, R>(&self, body: impl FnOnce(&[T]) -> R) -> Result<R> {
        let _reading = self.guard_reading(false)?;
        // SAFETY: the guard keeps writers out, and a loan that frees memory waits for it.
        Ok(body(unsafe { self.slice_unchecked() }))
    }

    /// The elements of a dense host tensor that owns its memory. This makes the memory read-only for good, in every view.
    /// For a borrowed tensor, or one that is written again, use [`Self::with_slice`] or [`Self::to_vec`].
    #[track_caller]
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        assert!(!self.is_borrowed(), "{self:?} is borrowed, so a slice could outlive it; use `with_slice`");
        let frozen = self.guard_reading(false).and_then(|_reading| self.lock().map_or(Ok(()), |lock| lock.freeze()));
        frozen.unwrap_or_else(|error| panic!("{}", error.message));
        // SAFETY: `self` owns the memory, which is now read-only. Whoever made a tensor with no lock has promised the same.
        unsafe { self.slice_unchecked() }
    }

    /// A copy of the elements of a dense host tensor.
    #[track_caller]
    pub fn to_vec<T: Pod>(&self) -> Vec<T> {
        self.try_to_vec().unwrap_or_else(|error| panic!("{}", error.message))
    }

    /// As [`Self::to_vec`], with an error if the host has no room for the copy.
    #[track_caller]
    pub fn try_to_vec<T: Pod>(&self) -> Result<Vec<T>> {
        let _reading = self.guard_reading(true)?;
        // SAFETY: the guard keeps other threads' writers out, and this thread only copies.
        try_to_vec(unsafe { self.slice_unchecked() })
    }

    /// Refuses a caller's values that leave their stated range by more than bf16's rounding. The tensor is dense f32 on the host.
    pub fn check_range(&self, name: &str, range: RangeInclusive<f32>) -> Result<()> {
        let (least, most) = range.into_inner();
        let slack = least.abs().max(most.abs()) / 128.0;
        let is_outside = |value: &f32| !(least - slack..=most + slack).contains(value);
        match self.with_slice(|values: &[f32]| values.iter().copied().find(is_outside))? {
            Some(value) => {
                crate::bail!(InvalidArgument, "`{name}` holds {value}; its values must be from {least} to {most}")
            }
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    #![forbid(unsafe_code)]

    use super::*;

    #[test]
    fn a_value_outside_its_range_is_named() {
        let check = |value| Tensor::from_f32(vec![-1.0, value], &[2]).check_range("image", -1.0..=1.0);
        assert!(check(1.0 + f32::EPSILON).is_ok() && check(f32::NAN).is_err());
        assert_eq!(check(255.0).unwrap_err().message, "`image` holds 255; its values must be from -1 to 1");
    }
}
