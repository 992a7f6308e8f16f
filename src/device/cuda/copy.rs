//! Copies to, from and within the device.

use super::{Event, Queue, driver};
use crate::device::requests::joined_axes;
use crate::device::{self, cpu};
use rillet_base::{Dtype, Result, Tensor};
use rillet_kernels::elementwise::{self, Axis};
use std::collections::VecDeque;
use std::ops::RangeInclusive;

/// Segments grow with the uploads, so that each of many small streams pins little memory.
const SEGMENT_BYTES: RangeInclusive<usize> = 64 << 10..=8 << 20;
const SEGMENTS: usize = 4;

/// A ring of pinned memory. An upload waits only when the device is a whole ring behind.
#[derive(Default)]
pub struct Staging {
    /// Oldest first; each event follows the last upload from its segment.
    segments: VecDeque<(Tensor, Event)>,
    used: usize,
}

impl Staging {
    /// Moves to a segment that the device has finished with, and that suits an upload of this size.
    fn advance(&mut self, cuda: &Queue, bytes: usize) -> Result<()> {
        let size = (16 * bytes).next_power_of_two().clamp(*SEGMENT_BYTES.start(), *SEGMENT_BYTES.end());
        let oldest_is_free = self.segments.front().map_or(Ok(false), |(_, uploaded)| uploaded.has_passed())?;
        if oldest_is_free || self.segments.len() == SEGMENTS {
            self.segments[0].1.wait()?;
            if self.segments[0].0.bytes() < size {
                self.segments[0].0 = cuda.gpu().transfer_buffer(size)?;
            }
            self.segments.rotate_left(1);
        } else {
            self.segments.push_back((cuda.gpu().transfer_buffer(size)?, Event::new(cuda.gpu())?));
        }
        self.used = 0;
        Ok(())
    }

    fn room(&self) -> usize {
        self.segments.back().map_or(0, |(segment, _)| segment.bytes() - self.used)
    }
}

pub fn copy(queue: &device::Queue, cuda: &Queue, from: &Tensor, to: &Tensor) -> Result<()> {
    let same = from.dtype() == to.dtype();
    match (from.on_host(), to.on_host()) {
        (true, _) if !from.is_dense() => copy(queue, cuda, &queue.to_host(from)?, to),
        (true, _) if same && to.is_dense() => upload(queue, cuda, from, to),
        (true, _) => {
            let raw = queue.scratch(from.dtype(), from.shape())?;
            upload(queue, cuda, from, &raw)?;
            within_device(cuda, &raw, to)
        }
        (_, true) if !to.is_dense() => queue.copy(&queue.to_host(from)?, to),
        (_, true) if same && from.is_dense() => download(cuda, from, to),
        (_, true) => {
            let dense = queue.scratch(to.dtype(), to.shape())?;
            within_device(cuda, from, &dense)?;
            download(cuda, &dense, to)
        }
        (false, false) => within_device(cuda, from, to),
    }
}

fn upload(queue: &device::Queue, cuda: &Queue, from: &Tensor, to: &Tensor) -> Result<()> {
    // SAFETY: the bytes of a dense tensor, which outlives this view.
    let bytes = unsafe { Tensor::from_raw(from.data(), from.device(), Dtype::U8, &[from.bytes()], None) };
    upload_pieces(cuda, to, |first, piece| {
        cpu::copy(&queue.device.threads, &bytes.slice(0, first..first + piece.bytes()), piece);
        Ok(())
    })
}

/// `to` is dense. `write` takes the index of a byte, and pinned memory for the bytes from there on.
pub fn upload_pieces(cuda: &Queue, to: &Tensor, write: impl Fn(usize, &Tensor) -> Result<()>) -> Result<()> {
    cuda.forbid_recording("a copy from the host")?;
    if cuda.gpu().is_dry_run() {
        return Ok(());
    }
    let (mut staging, mut done) = (cuda.staging.borrow_mut(), 0);
    while done < to.bytes() {
        if staging.room() == 0 {
            staging.advance(cuda, to.bytes())?;
        }
        let count = (to.bytes() - done).min(staging.room());
        let (segment, uploaded) = staging.segments.back().expect("a segment was just made");
        let place = segment.slice(0, staging.used..staging.used + count);
        write(done, &place)?;
        // SAFETY: `count` bytes lie in both, and `place` is not written again until the event has passed.
        unsafe {
            driver!(cuMemcpyHtoDAsync_v2(to.data().add(done) as u64, place.data().cast(), count, cuda.stream.raw.0))
        }?;
        uploaded.record(cuda.stream.raw)?;
        staging.used = (staging.used + count).next_multiple_of(256);
        done += count;
    }
    Ok(())
}

fn download(cuda: &Queue, from: &Tensor, to: &Tensor) -> Result<()> {
    cuda.forbid_recording("a copy to the host")?;
    if cuda.gpu().is_dry_run() {
        return Ok(());
    }
    // SAFETY: two dense tensors of one size, and the wait ends the copy before `to` can go.
    unsafe { driver!(cuMemcpyDtoHAsync_v2(to.data().cast(), from.data() as u64, from.bytes(), cuda.stream.raw.0)) }?;
    cuda.wait()
}

fn within_device(cuda: &Queue, from: &Tensor, to: &Tensor) -> Result<()> {
    let mut axes = joined_axes(from, to);
    let convert = from.dtype() != to.dtype();
    let mut size = from.dtype().size();
    if !convert {
        // Move pairs of elements as one, up to 16 bytes, for as long as the layout allows.
        while let Some(((length, 1, 1), outer)) = axes.split_last_mut()
            && size < 16
            && length.is_multiple_of(2)
            && outer.iter().all(|(_, from, to)| from % 2 == 0 && to % 2 == 0)
            && [from, to].iter().all(|tensor| tensor.data().addr().is_multiple_of(2 * size))
        {
            (*length, size) = (*length / 2, size * 2);
            outer.iter_mut().for_each(|(_, from, to)| (*from, *to) = (*from / 2, *to / 2));
        }
    }
    let plain = ["u8", "u16", "u32", "u64", "uint4"][size.ilog2() as usize];
    let count: usize = axes.iter().map(|axis| axis.0).product();
    let table: Vec<Axis> =
        axes.iter().map(|&(length, from_stride, to_stride)| Axis { length, from_stride, to_stride }).collect();
    let kernel = elementwise::copy()
        .define("FROM", if convert { from.dtype().name() } else { plain })
        .define("TO", if convert { to.dtype().name() } else { plain })
        .define("CONVERT", u8::from(convert))
        .define("RANK", axes.len())
        .define("INDEX", if count < 1 << 32 { "u32" } else { "u64" });
    // SAFETY: the axes reach exactly the elements of the two tensors.
    unsafe { cuda.launch(kernel.threads(count).arg(from).arg(to).arg(count).arg(table.as_slice())) }
}
