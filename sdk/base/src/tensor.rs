//! Strided views of host or device memory.

use crate::{Dtype, Result, ensure, ffi, read_floats, try_filled, write_floats};
use rillet_abi::{self as abi, Device};
use std::any::Any;
use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

pub const MAX_RANK: usize = 8;
pub const HOST: Device = Device { kind: abi::DEVICE_CPU, index: 0 };

/// Whatever keeps some memory alive.
pub type Owner = Arc<dyn Any + Send + Sync>;

/// A view of memory, which clones and sub-views share. Operations write through shared references, as kernels do, so a
/// tensor that is being written must not be in use on another thread.
///
/// The methods that make views panic when the shapes do not fit, since that is a fault in the calling code.
#[derive(Clone)]
pub struct Tensor {
    data: *mut u8,
    device: Device,
    dtype: Dtype,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
    _owner: Option<Owner>,
}

// SAFETY: a tensor is an address and a shape; its owner is `Send + Sync`.
unsafe impl Send for Tensor {}
// SAFETY: as above; the descriptor itself is never changed through `&self`.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// A dense view.
    ///
    /// # Safety
    /// `data` is aligned memory of this size on `device`, valid while `owner` lives or, with no owner, while any view
    /// of it is used.
    pub unsafe fn from_raw(data: *mut u8, device: Device, dtype: Dtype, shape: &[usize], owner: Option<Owner>) -> Self {
        let mut tensor =
            Self { data, device, dtype, rank: 0, shape: [1; MAX_RANK], strides: [0; MAX_RANK], _owner: owner };
        tensor.set_dense(shape);
        tensor
    }

    /// A host tensor that owns `values`, which are of `dtype`.
    pub fn from_vec<T: Copy + Send + Sync + 'static>(mut values: Vec<T>, dtype: Dtype, shape: &[usize]) -> Self {
        assert_eq!((size_of::<T>(), values.len()), (dtype.size(), shape.iter().product()));
        let data = values.as_mut_ptr().cast();
        // SAFETY: the sizes agree, and moving the vector into the owner does not move its elements.
        unsafe { Self::from_raw(data, HOST, dtype, shape, Some(Arc::new(values))) }
    }

    pub fn from_f32(values: Vec<f32>, shape: &[usize]) -> Self {
        Self::from_vec(values, Dtype::F32, shape)
    }

    /// Host zeros; a size that cannot be had is an error.
    pub fn host_zeros(dtype: Dtype, shape: &[usize]) -> Result<Self> {
        let words = Self::bytes_for(dtype, shape)?.div_ceil(8);
        let mut storage = try_filled(0u64, words).map_err(|error| error.within(format!("{dtype} {shape:?}")))?;
        let data = storage.as_mut_ptr().cast();
        // SAFETY: the words cover the shape, are aligned for every type, and live in the owner.
        Ok(unsafe { Self::from_raw(data, HOST, dtype, shape, Some(Arc::new(storage))) })
    }

    /// The size of a dense tensor, unless it overflows.
    pub fn bytes_for(dtype: Dtype, shape: &[usize]) -> Result<usize> {
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, side| bytes.checked_mul(*side));
        bytes
            .filter(|bytes| *bytes < 1 << 56)
            .ok_or_else(|| crate::error!(OutOfMemory, "{dtype} {shape:?} is too large"))
    }

    /// Borrows a C tensor.
    ///
    /// # Safety
    /// `raw` truly describes memory that stays valid while any view of it is used.
    pub unsafe fn from_abi(raw: &abi::Tensor) -> Result<Self> {
        const CUDA_PINNED_HOST: i32 = 3;
        let dtype = Dtype::from_abi(raw.dtype)?;
        let rank = raw.ndim as usize;
        ensure!(rank <= MAX_RANK, InvalidArgument, "a tensor has {} dimensions; the most is {MAX_RANK}", raw.ndim);
        // SAFETY: `shape` has `ndim` entries by the caller's promise; `isize` is `i64` on the supported targets.
        let shape = unsafe { ffi::slice(raw.shape.cast::<usize>(), rank, "a tensor's shape") }?;
        let sane = shape.iter().all(|side| *side < 1 << 56) && Self::bytes_for(dtype, shape).is_ok();
        ensure!(sane, InvalidArgument, "a tensor's shape is negative or too large");
        let device = match raw.device.kind {
            abi::DEVICE_CPU | CUDA_PINNED_HOST => HOST,
            abi::DEVICE_CUDA => raw.device,
            other => crate::bail!(InvalidArgument, "a tensor is on the unknown kind of device {other}"),
        };
        let data = raw.data.cast::<u8>().wrapping_add(raw.byte_offset as usize);
        ensure!(!raw.data.is_null() || shape.contains(&0), InvalidArgument, "a tensor's data is NULL");
        ensure!(data.addr().is_multiple_of(dtype.size()), InvalidArgument, "a {dtype} tensor's data is misaligned");
        // SAFETY: the caller's promise; the strides are corrected before anything is read.
        let mut tensor = unsafe { Self::from_raw(data, device, dtype, shape, None) };
        if !raw.strides.is_null() {
            // SAFETY: `strides` has `ndim` entries.
            tensor.strides[..rank].copy_from_slice(unsafe { ffi::slice(raw.strides.cast(), rank, "strides") }?);
        }
        Ok(tensor)
    }

    /// As [`Tensor::from_abi`], with an all-zero tensor standing for none.
    ///
    /// # Safety
    /// As for [`Tensor::from_abi`].
    pub unsafe fn from_optional_abi(raw: &abi::Tensor) -> Result<Option<Self>> {
        // SAFETY: the caller's promise.
        (!raw.data.is_null() || raw.ndim != 0).then(|| unsafe { Self::from_abi(raw) }).transpose()
    }

    /// The C form. It points into `self`, which must stay where it is while that is used.
    pub fn to_abi(&self) -> abi::Tensor {
        abi::Tensor {
            data: self.data.cast(),
            device: self.device,
            ndim: self.rank as i32,
            dtype: self.dtype.to_abi(),
            shape: self.shape.as_ptr().cast(),
            strides: self.strides.as_ptr().cast(),
            byte_offset: 0,
        }
    }

    pub fn optional_to_abi(tensor: Option<&Self>) -> abi::Tensor {
        tensor.map(Self::to_abi).unwrap_or_default()
    }

    pub fn data(&self) -> *mut u8 {
        self.data
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn on_host(&self) -> bool {
        self.device == HOST
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    #[track_caller]
    pub fn dims<const RANK: usize>(&self) -> [usize; RANK] {
        self.shape().try_into().unwrap_or_else(|_| panic!("{self:?} does not have {RANK} dimensions"))
    }

    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    /// For a tensor that a caller gave under this name.
    pub fn check_floats(&self, name: &str, shape: &[usize]) -> Result<()> {
        let fits = self.dtype().is_float() && self.shape() == shape;
        ensure!(fits, InvalidArgument, "`{name}` is {self:?}; it must be floats of {shape:?}");
        Ok(())
    }

    /// Refuses a caller's values that leave their stated range by more than bf16's rounding. The tensor is dense f32 on the host.
    pub fn check_range(&self, name: &str, range: RangeInclusive<f32>) -> Result<()> {
        let (least, most) = range.into_inner();
        let slack = least.abs().max(most.abs()) / 128.0;
        match self.as_slice::<f32>().iter().find(|value| !(least - slack..=most + slack).contains(*value)) {
            Some(value) => {
                crate::bail!(InvalidArgument, "`{name}` holds {value}; its values must be from {least} to {most}")
            }
            None => Ok(()),
        }
    }

    pub fn is_dense(&self) -> bool {
        self.is_dense_from(0)
    }

    /// Whether the axes from `axis` on are packed in row-major order.
    pub fn is_dense_from(&self, axis: usize) -> bool {
        let mut expected = 1;
        self.elements() == 0
            || (axis..self.rank).rev().all(|axis| {
                let packed = self.shape[axis] == 1 || self.strides[axis] == expected;
                expected *= self.shape[axis] as isize;
                packed
            })
    }

    /// Whether every run along the last axis starts at a multiple of `bytes`.
    pub fn is_aligned(&self, bytes: usize) -> bool {
        let outer = self.shape().iter().zip(self.strides()).rev().skip(1);
        let mut steps =
            outer.filter(|(side, _)| **side > 1).map(|(_, stride)| stride.unsigned_abs() * self.dtype.size());
        self.data.addr().is_multiple_of(bytes) && steps.all(|step| step.is_multiple_of(bytes))
    }

    /// The same dense bytes as another type.
    #[must_use]
    #[track_caller]
    pub fn reinterpret(&self, dtype: Dtype, shape: &[usize]) -> Self {
        let fits = Self::bytes_for(dtype, shape).is_ok_and(|bytes| bytes == self.bytes());
        assert!(
            fits && self.is_dense() && self.data.addr().is_multiple_of(dtype.size()),
            "{self:?} is no {dtype} {shape:?}"
        );
        // SAFETY: as many bytes, aligned, with the same owner.
        unsafe { Self::from_raw(self.data, self.device, dtype, shape, self._owner.clone()) }
    }

    fn set_dense(&mut self, shape: &[usize]) {
        self.rank = shape.len();
        self.shape[..shape.len()].copy_from_slice(shape);
        let mut stride = 1isize;
        for axis in (0..shape.len()).rev() {
            self.strides[axis] = stride;
            stride = stride.wrapping_mul(shape[axis] as isize);
        }
    }

    /// The same elements in another shape. Only a dense tensor has one.
    #[track_caller]
    #[must_use]
    pub fn reshape(&self, shape: &[usize]) -> Self {
        assert!(
            self.is_dense() && self.elements() == shape.iter().product::<usize>(),
            "cannot view {self:?} as {shape:?}"
        );
        let mut view = self.clone();
        view.set_dense(shape);
        view
    }

    /// `[rows, last axis]` of a dense tensor.
    #[track_caller]
    #[must_use]
    pub fn as_rows(&self) -> Self {
        let (width, outer) = self.shape().split_last().expect("a scalar has no rows");
        if self.rank == 2 { self.clone() } else { self.reshape(&[outer.iter().product(), *width]) }
    }

    /// Cuts one axis into two, the second of length `inner`.
    #[track_caller]
    #[must_use]
    pub fn split(&self, axis: usize, inner: usize) -> Self {
        assert!(self.shape()[axis].is_multiple_of(inner), "cannot split axis {axis} of {self:?} by {inner}");
        let mut view = self.clone();
        view.shape.copy_within(axis..self.rank, axis + 1);
        view.strides.copy_within(axis..self.rank, axis + 1);
        view.rank += 1;
        (view.shape[axis], view.shape[axis + 1]) = (self.shape[axis] / inner, inner);
        view.strides[axis] *= inner as isize;
        view
    }

    #[track_caller]
    #[must_use]
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.shape()[axis], "no {range:?} on axis {axis} of {self:?}");
        let mut view = self.clone();
        view.data = self.data.wrapping_offset(range.start as isize * self.strides[axis] * self.dtype.size() as isize);
        view.shape[axis] = range.len();
        view
    }

    /// One index of an axis, without that axis.
    #[track_caller]
    #[must_use]
    pub fn at(&self, axis: usize, index: usize) -> Self {
        let mut view = self.slice(axis, index..index + 1);
        view.shape.copy_within(axis + 1..self.rank, axis);
        view.strides.copy_within(axis + 1..self.rank, axis);
        view.rank -= 1;
        view
    }

    /// The view whose axis `i` is this one's axis `axes[i]`.
    #[track_caller]
    #[must_use]
    pub fn permute(&self, axes: &[usize]) -> Self {
        assert!(axes.len() == self.rank && (0..self.rank).all(|axis| axes.contains(&axis)), "bad axes {axes:?}");
        let mut view = self.clone();
        for (to, from) in axes.iter().enumerate() {
            (view.shape[to], view.strides[to]) = (self.shape[*from], self.strides[*from]);
        }
        view
    }

    /// Repeats the axes of length 1, with no copy.
    #[track_caller]
    #[must_use]
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        assert_eq!(shape.len(), self.rank, "cannot broadcast {self:?} to {shape:?}");
        let mut view = self.clone();
        for (axis, side) in shape.iter().enumerate().filter(|(axis, side)| self.shape[*axis] != **side) {
            assert_eq!(self.shape[axis], 1, "cannot broadcast {self:?} to {shape:?}");
            (view.shape[axis], view.strides[axis]) = (*side, 0);
        }
        view
    }

    /// Any view of a dense tensor's elements, starting at element `offset`.
    #[track_caller]
    #[must_use]
    pub fn strided(&self, offset: usize, shape: &[usize], strides: &[isize]) -> Self {
        let reaches = shape.iter().zip(strides).map(|(side, stride)| (*side as i128 - 1) * *stride as i128);
        let lowest = offset as i128 + reaches.clone().filter(|reach| *reach < 0).sum::<i128>();
        let highest = offset as i128 + reaches.filter(|reach| *reach > 0).sum::<i128>();
        let within = shape.contains(&0) || (lowest >= 0 && highest < self.elements() as i128);
        assert!(self.is_dense() && within, "{shape:?} with strides {strides:?} leaves {self:?}");
        let mut view = self.clone();
        view.set_dense(shape);
        view.strides[..shape.len()].copy_from_slice(strides);
        view.data = self.data.wrapping_add(offset * self.dtype.size());
        view
    }

    /// The address of the element at `index`, whose missing trailing entries are 0.
    #[inline]
    #[track_caller]
    pub fn address(&self, index: &[usize]) -> *mut u8 {
        assert!(index.len() <= self.rank && index.iter().zip(&self.shape).all(|(index, side)| index < side));
        let offset: isize = index.iter().zip(&self.strides).map(|(index, stride)| *index as isize * stride).sum();
        self.data.wrapping_offset(offset * self.dtype.size() as isize)
    }

    #[inline]
    #[track_caller]
    fn host_run(&self, index: &[usize], count: usize) -> *mut u8 {
        let last = self.rank - 1;
        let start = index.get(last).copied().unwrap_or(0);
        assert!(self.on_host() && start + count <= self.shape[last] && (count < 2 || self.strides[last] == 1));
        self.address(index)
    }

    /// Reads host floats along the dense last axis, from `index` on.
    #[inline]
    #[track_caller]
    pub fn read(&self, index: &[usize], to: &mut [f32]) {
        // SAFETY: `host_run` checks that the run lies in this host tensor; `to` is an exclusive borrow.
        unsafe { read_floats(self.host_run(index, to.len()), self.dtype, to) }
    }

    /// Writes host floats along the dense last axis, from `index` on.
    ///
    /// # Safety
    /// The memory is writable, and no other thread is using this run of it.
    #[inline]
    #[track_caller]
    pub unsafe fn write(&self, index: &[usize], from: &[f32]) {
        // SAFETY: `host_run` checks the bounds; the caller promises the rest.
        unsafe { write_floats(from, self.host_run(index, from.len()), self.dtype) }
    }

    /// The elements of a dense host tensor, as the plain type `T` of the same size.
    #[track_caller]
    pub fn as_slice<T: bytemuck::Pod>(&self) -> &[T] {
        assert!(self.on_host() && self.is_dense() && size_of::<T>() == self.dtype.size(), "cannot list {self:?}");
        // SAFETY: dense, aligned host memory of this many elements, and any bits are a valid `T`.
        unsafe { ffi::slice(self.data.cast::<T>(), self.elements(), "data") }.unwrap_or_default()
    }

    #[track_caller]
    pub fn to_vec<T: bytemuck::Pod>(&self) -> Vec<T> {
        self.as_slice().to_vec()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {:?}", self.dtype, self.shape())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counting(shape: &[usize]) -> Tensor {
        Tensor::from_f32((0..shape.iter().product::<usize>()).map(|i| i as f32).collect(), shape)
    }

    fn element(tensor: &Tensor, index: &[usize]) -> f32 {
        let mut value = [0.0];
        tensor.read(index, &mut value);
        value[0]
    }

    #[test]
    fn views_address_the_right_elements() {
        let tensor = counting(&[2, 3, 4]);
        assert_eq!(element(&tensor.permute(&[2, 0, 1]), &[3, 1, 2]), 23.0);
        assert_eq!(element(&tensor.at(1, 2).slice(1, 1..3), &[1, 1]), 22.0);
        assert_eq!(element(&tensor.split(2, 2), &[0, 1, 1, 0]), 6.0);
        assert_eq!(element(&counting(&[5]).strided(2, &[3, 3], &[-1, 1]), &[2, 1]), 1.0);
        assert!(tensor.slice(0, 1..2).is_dense() && !tensor.slice(1, 1..2).is_dense());
    }

    #[test]
    fn a_value_outside_its_range_is_named() {
        let check = |value| Tensor::from_f32(vec![-1.0, value], &[2]).check_range("image", -1.0..=1.0);
        assert!(check(1.0 + f32::EPSILON).is_ok() && check(f32::NAN).is_err());
        assert_eq!(check(255.0).unwrap_err().message, "`image` holds 255; its values must be from -1 to 1");
    }

    #[test]
    #[should_panic(expected = "leaves")]
    fn a_view_cannot_leave_its_memory() {
        let _ = counting(&[5]).strided(1, &[3, 3], &[-1, 1]);
    }
}
