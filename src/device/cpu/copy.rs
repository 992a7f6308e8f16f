//! Strided, converting copies in host memory.

use super::{TASK_ELEMENTS, Threads};
use crate::device::requests::joined_axes;
use rillet_base::{Tensor, read_floats, write_floats};

/// Elements that are gathered, converted and scattered at a time.
const PIECE: usize = 1024;
/// One dense run of this size is copied sooner than a thread wakes.
const QUICK_BYTES: usize = 2 << 20;

pub fn copy(threads: &Threads, from: &Tensor, to: &Tensor) {
    let axes = joined_axes(from, to);
    let (&(width, from_step, to_step), outer) = axes.split_last().expect("there is always an axis");
    let (from_size, to_size) = (from.dtype().size(), to.dtype().size());
    let quick =
        from.dtype() == to.dtype() && outer.is_empty() && from_step == 1 && to_step == 1 && from.bytes() <= QUICK_BYTES;
    threads.for_each_run(from.elements(), if quick { QUICK_BYTES } else { TASK_ELEMENTS }, |run| {
        // Most copies are small, and clearing whole buffers would be most of their time.
        let room = if from.dtype() == to.dtype() { 0 } else { PIECE.min(run.len()) };
        let (mut gathered, mut converted, mut floats) = (vec![0u64; room], vec![0u64; room], vec![0f32; room]);
        let (gathered, converted) = (gathered.as_mut_ptr().cast::<u8>(), converted.as_mut_ptr().cast::<u8>());
        let mut element = run.start;
        while element < run.end {
            let (mut row, column) = (element / width, element % width);
            let (mut source, mut target) = (column as isize * from_step, column as isize * to_step);
            for (length, from_stride, to_stride) in outer.iter().rev() {
                source += (row % length) as isize * from_stride;
                target += (row % length) as isize * to_stride;
                row /= length;
            }
            let mut count = (width - column).min(run.end - element);
            // SAFETY: the offsets are those of `count` elements along the last axis of each tensor, the runs of the
            // threads are disjoint, and each buffer holds `room` elements of any type.
            unsafe {
                let source = from.data().offset(source * from_size as isize);
                let target = to.data().offset(target * to_size as isize);
                if from.dtype() == to.dtype() {
                    move_elements(source, from_step, target, to_step, count, to_size);
                } else {
                    count = count.min(room);
                    move_elements(source, from_step, gathered, 1, count, from_size);
                    read_floats(gathered, from.dtype(), &mut floats[..count]);
                    write_floats(&floats[..count], converted, to.dtype());
                    move_elements(converted, 1, target, to_step, count, to_size);
                }
            }
            element += count;
        }
    });
}

/// # Safety
/// Both sides hold `count` aligned elements of `size` bytes at their steps, and do not overlap.
unsafe fn move_elements(from: *const u8, from_step: isize, to: *mut u8, to_step: isize, count: usize, size: usize) {
    unsafe fn each<T: Copy>(from: *const T, from_step: isize, to: *mut T, to_step: isize, count: usize) {
        // SAFETY: the caller's promise.
        (0..count as isize).for_each(|i| unsafe { *to.offset(i * to_step) = *from.offset(i * from_step) });
    }
    // SAFETY: the caller's promise.
    unsafe {
        match size {
            _ if from_step == 1 && to_step == 1 => to.copy_from_nonoverlapping(from, count * size),
            1 => each(from, from_step, to, to_step, count),
            2 => each::<u16>(from.cast(), from_step, to.cast(), to_step, count),
            4 => each::<u32>(from.cast(), from_step, to.cast(), to_step, count),
            _ => each::<u64>(from.cast(), from_step, to.cast(), to_step, count),
        }
    }
}
