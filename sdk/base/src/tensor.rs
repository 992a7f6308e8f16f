//! Strided views of host or device memory.

use crate::{AccessLock, Dtype, Permission, Result, ensure, ffi, try_filled};
use rillet_abi::{self as abi, Device};
use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub const MAX_RANK: usize = 8;
pub const HOST: Device = Device { kind: abi::DEVICE_CPU, index: 0 };

/// Whatever keeps some memory alive.
pub type Owner = Arc<dyn Any + Send + Sync>;

/// A view of memory, which clones and sub-views share.
///
/// A tensor either owns its memory, with its views, or [borrows](Self::is_borrowed) it, as an option borrows the caller's. A
/// borrowed tensor that is used after its loan has ended gives an error. Its [`Permission`] says whether it may be written:
/// options, weights and views that repeat elements may not. Operations check both through [`Access`](crate::Access).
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
    permission: Permission,
    /// Keeps readers and writers apart. Device memory that a tensor owns has none, since streams order its use.
    lock: Option<Arc<AccessLock>>,
    /// The lock's generation when the memory was lent.
    loan: Option<u64>,
}

// SAFETY: a tensor is an address and a shape, its owner is `Send + Sync`, and safe code reaches its elements under its lock.
unsafe impl Send for Tensor {}
// SAFETY: as above; the descriptor itself is never changed through `&self`.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// A dense, writable view with no lock.
    ///
    /// # Safety
    /// `data` is aligned, initialised memory of this size on `device`, valid while `owner` lives or, with no owner, while any
    /// view of it is used. The caller keeps its readers and writers apart, or adds a lock with [`Self::locked`] or [`Self::lent`].
    pub unsafe fn from_raw(data: *mut u8, device: Device, dtype: Dtype, shape: &[usize], owner: Option<Owner>) -> Self {
        let mut tensor = Self {
            data,
            device,
            dtype,
            rank: 0,
            shape: [1; MAX_RANK],
            strides: [0; MAX_RANK],
            _owner: owner,
            permission: Permission::Write,
            lock: None,
            loan: None,
        };
        tensor.set_dense(shape);
        tensor
    }

    /// Gives a new tensor on the host a lock of its own, unless it has one.
    #[must_use]
    pub fn locked(mut self) -> Self {
        if self.on_host() {
            self.lock.get_or_insert_default();
        }
        self
    }

    /// Makes a tensor from [`Self::from_raw`] or [`Self::from_abi`] a borrowed one, valid until `lock` ends its loans.
    #[must_use]
    #[track_caller]
    pub fn lent(self, lock: &Arc<AccessLock>) -> Self {
        assert!(self.lock.is_none(), "{self:?} already has a lock");
        Self { lock: Some(lock.clone()), loan: Some(lock.generation()), ..self }
    }

    /// The same view, with at most this permission.
    #[must_use]
    pub fn restricted(self, permission: Permission) -> Self {
        Self { permission: self.permission.min(permission), ..self }
    }

    /// A host tensor that owns `values`, which are of `dtype`.
    #[track_caller]
    pub fn from_vec<T: bytemuck::Pod + Send + Sync>(mut values: Vec<T>, dtype: Dtype, shape: &[usize]) -> Self {
        let same_size = Self::bytes_for(dtype, shape).is_ok_and(|bytes| bytes == size_of_val(values.as_slice()));
        let same_type = size_of::<T>() == dtype.size() && align_of::<T>() == dtype.size();
        assert!(same_size && same_type, "{} values of {} bytes are no {dtype} {shape:?}", values.len(), size_of::<T>());
        let data = values.as_mut_ptr().cast();
        // SAFETY: the sizes agree, and moving the vector into the owner does not move its elements.
        unsafe { Self::from_raw(data, HOST, dtype, shape, Some(Arc::new(values))) }.locked()
    }

    #[track_caller]
    pub fn from_f32(values: Vec<f32>, shape: &[usize]) -> Self {
        Self::from_vec(values, Dtype::F32, shape)
    }

    /// Host zeros; a size that cannot be had is an error.
    pub fn host_zeros(dtype: Dtype, shape: &[usize]) -> Result<Self> {
        let words = Self::bytes_for(dtype, shape)?.div_ceil(8);
        let mut storage = try_filled(0u64, words).map_err(|error| error.within(format!("{dtype} {shape:?}")))?;
        let data = storage.as_mut_ptr().cast();
        // SAFETY: the words cover the shape, are aligned for every type, and live in the owner.
        Ok(unsafe { Self::from_raw(data, HOST, dtype, shape, Some(Arc::new(storage))) }.locked())
    }

    /// The size of a dense tensor, unless it overflows.
    pub fn bytes_for(dtype: Dtype, shape: &[usize]) -> Result<usize> {
        // Sides of 0 are left out, so that no product of some of the sides can wrap either.
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, side| bytes.checked_mul(*side.max(&1)));
        bytes
            .filter(|bytes| *bytes < 1 << 56)
            .map(|bytes| if shape.contains(&0) { 0 } else { bytes })
            .ok_or_else(|| crate::error!(OutOfMemory, "{dtype} {shape:?} is too large"))
    }

    /// A view of a C tensor, with no owner and no lock.
    ///
    /// # Safety
    /// `raw` truly describes memory of which [`Self::from_raw`] would have the caller's promise.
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
            data: self.data().cast(),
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

    /// The address of the first element. It panics if the tensor's loan has ended.
    #[inline]
    #[track_caller]
    pub fn data(&self) -> *mut u8 {
        assert!(self.is_valid(), "{}", self.ended_loan());
        self.data
    }

    /// Whether its memory is another's. Options are borrowed until the call returns, so copy those that you keep.
    pub fn is_borrowed(&self) -> bool {
        self.loan.is_some()
    }

    /// False once its loan has ended.
    #[inline]
    pub fn is_valid(&self) -> bool {
        self.loan.zip(self.lock.as_ref()).is_none_or(|(generation, lock)| lock.generation() == generation)
    }

    pub(crate) fn ended_loan(&self) -> String {
        format!("{self:?} was borrowed, and its loan has ended; keep a copy instead")
    }

    #[inline]
    pub fn permission(&self) -> Permission {
        let is_frozen = self.lock.as_ref().is_some_and(|lock| lock.is_frozen());
        if is_frozen { self.permission.min(Permission::Read) } else { self.permission }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Option<&Arc<AccessLock>> {
        self.lock.as_ref()
    }

    pub fn device(&self) -> Device {
        self.device
    }

    #[inline]
    pub fn on_host(&self) -> bool {
        self.device == HOST
    }

    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    #[inline]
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
        let mut view = Self { dtype, ..self.clone() };
        view.set_dense(shape);
        view
    }

    #[track_caller]
    fn set_dense(&mut self, shape: &[usize]) {
        assert!(Self::bytes_for(self.dtype, shape).is_ok(), "{shape:?} is too large");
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
        let mut view = self.clone();
        view.set_dense(shape);
        assert!(self.is_dense() && self.elements() == view.elements(), "cannot view {self:?} as {shape:?}");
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

    /// Repeats the axes of length 1, with no copy. A view that repeats elements is read-only.
    #[track_caller]
    #[must_use]
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let fits = shape.len() == self.rank && Self::bytes_for(self.dtype, shape).is_ok();
        assert!(fits, "cannot broadcast {self:?} to {shape:?}");
        let mut view = self.clone();
        for (axis, side) in shape.iter().enumerate().filter(|(axis, side)| self.shape[*axis] != **side) {
            assert_eq!(self.shape[axis], 1, "cannot broadcast {self:?} to {shape:?}");
            (view.shape[axis], view.strides[axis]) = (*side, 0);
        }
        view.read_only_if_repeating()
    }

    /// Any view of a dense tensor's elements, starting at element `offset`.
    #[track_caller]
    #[must_use]
    pub fn strided(&self, offset: usize, shape: &[usize], strides: &[isize]) -> Self {
        let mut view = self.clone();
        view.set_dense(shape);
        let reaches = shape.iter().zip(strides).map(|(side, stride)| (*side as i128 - 1) * *stride as i128);
        let lowest = offset as i128 + reaches.clone().filter(|reach| *reach < 0).sum::<i128>();
        let highest = offset as i128 + reaches.filter(|reach| *reach > 0).sum::<i128>();
        let within = shape.contains(&0) || (lowest >= 0 && highest < self.elements() as i128);
        assert!(self.is_dense() && within, "{shape:?} with strides {strides:?} leaves {self:?}");
        view.strides[..shape.len()].copy_from_slice(strides);
        view.data = self.data.wrapping_add(offset * self.dtype.size());
        view.read_only_if_repeating()
    }

    /// Threads that share the writing of such a view would race on the elements that it repeats.
    fn read_only_if_repeating(self) -> Self {
        let mut axes: [_; MAX_RANK] = std::array::from_fn(|axis| (self.strides[axis].unsigned_abs(), self.shape[axis]));
        axes[..self.rank].sort_unstable();
        let mut span = 0usize;
        let distinct = axes[..self.rank].iter().filter(|(_, side)| *side > 1).all(|(stride, side)| {
            let clears_inner_axes = *stride > span;
            span = span.saturating_add(stride.saturating_mul(side - 1));
            clears_inner_axes
        });
        if distinct || self.elements() == 0 { self } else { self.restricted(Permission::Read) }
    }

    /// The address of the element at `index`, whose missing trailing entries are 0.
    #[inline]
    #[track_caller]
    pub fn address(&self, index: &[usize]) -> *mut u8 {
        assert!(index.len() <= self.rank && index.iter().zip(&self.shape).all(|(index, side)| index < side));
        let offset: isize = index.iter().zip(&self.strides).map(|(index, stride)| *index as isize * stride).sum();
        self.data().wrapping_offset(offset * self.dtype.size() as isize)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {:?}", self.dtype, self.shape())
    }
}

#[cfg(test)]
mod tests {
    #![forbid(unsafe_code)]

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
    fn a_shape_whose_product_wraps_is_refused() {
        let (wraps_to_4, four) = ([(1 << 62) + 1, 4], counting(&[4]));
        let refused = |make: &dyn Fn() -> Tensor| crate::catch_panic(|| Ok(make())).is_err();
        assert!(refused(&|| Tensor::from_f32(vec![0.0; 4], &wraps_to_4)) && refused(&|| four.reshape(&wraps_to_4)));
        assert!(refused(&|| four.reshape(&[1, 4]).broadcast(&wraps_to_4)));
        assert!(refused(&|| four.strided(0, &wraps_to_4, &[0, 1])) && !refused(&|| four.strided(0, &[9, 4], &[0, 1])));
    }

    #[test]
    #[should_panic(expected = "leaves")]
    fn a_view_cannot_leave_its_memory() {
        let _ = counting(&[5]).strided(1, &[3, 3], &[-1, 1]);
    }
}
