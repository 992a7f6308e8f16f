//! A streaming decoder: the plugin makes frames, and the core queues and delivers them.

use super::inputs::{InputBuffer, check_tensor};
use super::stateful::{State, Stateful};
use super::{Model, Savable};
use crate::device::cuda::Event;
use crate::device::{PixelFormat, Queue};
use crate::loader::entry;
use rillet_abi as abi;
use rillet_base::{Dtype, HOST, Map, Result, Tensor, ensure};
use std::collections::VecDeque;
use std::sync::Arc;

const KIND: &str = "decoder";
/// Enough for one batch being taken while the next is made.
const MOST_SPARES: usize = 2;

pub struct Decoder {
    pub object: Stateful<FrameQueue>,
    table: abi::DecoderTable,
}

// SAFETY: the table's one pointer leads to a constant of a library that is never unloaded.
unsafe impl Send for Decoder {}
// SAFETY: as above.
unsafe impl Sync for Decoder {}

/// The frames of one push.
struct Batch {
    memory: Tensor,
    /// The part of `memory` that has not been taken yet.
    frames: Tensor,
    /// Follows the decoding while the batch waits, and the last reading once it is spare.
    event: Option<Event>,
}

#[derive(Default)]
pub struct FrameQueue {
    /// A stream of its own, so that a take does not wait for later pushes. First, so that it drains first.
    delivery: Option<Queue>,
    latents: InputBuffer,
    waiting: VecDeque<Batch>,
    spares: Vec<Batch>,
    taken: usize,
    /// The buffers that are lent to callers with none of their own: on the host, and on the device.
    lent: [Option<Tensor>; 2],
}

impl FrameQueue {
    fn batch(&mut self, queue: &Queue, dtype: Dtype, shape: &[usize]) -> Result<Batch> {
        let elements = Tensor::bytes_for(dtype, shape)? / dtype.size();
        let spare = self.spares.pop();
        if let (Some(Batch { event: Some(read), .. }), Some(cuda)) = (&spare, &queue.cuda) {
            read.hold(cuda.stream.raw)?;
        }
        let (memory, event) = match spare.filter(|spare| spare.memory.elements() >= elements) {
            Some(spare) => (spare.memory, spare.event),
            None => (queue.owned(dtype, &[elements])?, queue.device.gpu.as_ref().map(Event::new).transpose()?),
        };
        Ok(Batch { frames: memory.slice(0, 0..elements).reshape(shape), memory, event })
    }

    fn count(&self) -> usize {
        self.waiting.iter().map(|batch| batch.frames.shape()[0]).sum()
    }
}

impl Savable for Decoder {
    const KIND: &str = KIND;
    type Own = FrameQueue;

    fn object(&self) -> &Stateful<FrameQueue> {
        &self.object
    }

    fn assemble(
        model: &Model,
        make: impl FnOnce(*const abi::Lifecycle) -> Result<Stateful<FrameQueue>>,
    ) -> Result<Self> {
        // SAFETY: the ABI defines this table for this name.
        let table: abi::DecoderTable = unsafe { model.family.extension(c"rillet.decoder/1") }?;
        Ok(Self { object: make(table.lifecycle)?, table })
    }

    fn save_own(own: &FrameQueue) -> Result<Map> {
        ensure!(own.count() == 0, State, "{} frames are waiting; take them first", own.count());
        Ok(Map::new().with("taken", own.taken))
    }

    fn restore_own(saved: &Map) -> Result<FrameQueue> {
        Ok(FrameQueue { taken: saved.need("taken", Map::count)?, ..FrameQueue::default() })
    }
}

impl Decoder {
    pub fn create(model: &Arc<Model>, options: &Map) -> Result<Self> {
        // SAFETY: the lifecycle of this family's decoders.
        Self::assemble(model, |lifecycle| unsafe { Stateful::create(model, lifecycle, KIND, KIND, options) })
    }

    pub fn push(&self, latents: &Tensor) -> Result<()> {
        let (measure, decode) = (entry(self.table.measure, "measure")?, entry(self.table.decode, "decode")?);
        let limit = self.object.options.need("queue_pictures", Map::count)?;
        let agree = || self.object.model.runtime.together("decoding", &Map::new().with("latents", latents.clone()));
        let _turn = self.object.options.flag("across_ranks").then(agree).transpose()?;
        self.object.enter(|State { context, own, .. }| {
            let (queue, raw, mut shape) = (&context.queue, self.object.raw(), [0, 0, 0, 3]);
            ensure!(
                own.count() < limit,
                Full,
                "{} frames are waiting; take some first, or raise `queue_pictures`",
                own.count()
            );
            ensure!(latents.dtype().is_float(), InvalidArgument, "latents must be floats, not {}", latents.dtype());
            check_tensor(context, latents).map_err(|error| error.within("the latents"))?;
            // SAFETY: a plugin's entry, given its own object and room for three numbers.
            context.call(|context| unsafe { measure(context, raw, &latents.to_abi(), shape.as_mut_ptr()) })?;
            context.check_cancelled()?;
            let (batch, own_copy) =
                (own.batch(queue, context.precision.dtype, &shape)?, own.latents.floats(queue, latents.shape())?);
            if latents.on_host() {
                queue.copy(latents, &own_copy)?;
            } else {
                // The caller's stream waits for this copy alone, and not for the decoding.
                queue.follow_caller()?;
                queue.copy(latents, &own_copy)?;
                queue.lead_caller()?;
            }
            // SAFETY: a plugin's entry, given the tensors that it measured.
            context.call(|context| unsafe { decode(context, raw, &own_copy.to_abi(), &batch.frames.to_abi()) })?;
            queue.check_finite(&batch.frames, "the decoded frames")?;
            if let (Some(decoded), Some(cuda)) = (&batch.event, &queue.cuda) {
                decoded.record(cuda.stream.raw)?;
            }
            own.waiting.extend(Some(batch).filter(|_| shape[0] > 0));
            Ok(())
        })
    }

    /// How many frames can be taken without waiting for the device.
    pub fn ready(&self) -> Result<usize> {
        self.object.enter(|state| {
            let mut ready = 0;
            for batch in &state.own.waiting {
                if batch.event.as_ref().map_or(Ok(true), Event::has_passed)? {
                    ready += batch.frames.shape()[0];
                }
            }
            Ok(ready)
        })
    }

    /// The height and the width of the next frame to take, if one is waiting.
    pub fn next_frame_size(&self) -> Result<Option<[usize; 2]>> {
        let size = |batch: &Batch| [1, 2].map(|axis| batch.frames.shape()[axis]);
        self.object.enter(|state| Ok(state.own.waiting.front().map(size)))
    }

    pub fn reset(&self) -> Result<()> {
        self.recall()?;
        self.object.reset(|own| {
            *own = FrameQueue {
                delivery: own.delivery.take(),
                lent: std::mem::take(&mut own.lent),
                ..FrameQueue::default()
            }
        })
    }

    /// Waits for the takes in flight, and for the caller's reading of any device memory that was lent.
    pub fn recall(&self) -> Result<()> {
        let (_bound, state) = (self.object.model.runtime.device.bind()?, self.object.hold()?);
        let FrameQueue { delivery: Some(delivery), lent: [_, on_device], .. } = &state.own else { return Ok(()) };
        if on_device.is_some() {
            delivery.follow_caller()?;
        }
        delivery.wait()
    }

    /// Takes frames of the oldest push.
    ///
    /// # Safety
    /// `frames.buffer` is null, or writable memory of the size and on the device that `frames` says.
    pub unsafe fn take(&self, frames: abi::Frames) -> Result<abi::Frames> {
        let format = PixelFormat::from_abi(frames.format)?;
        let device = &self.object.model.runtime.device;
        let on_host = matches!(frames.device, 0 | abi::DEVICE_CPU);
        ensure!(
            on_host || frames.device == device.id().kind,
            InvalidArgument,
            "the runtime has no device of kind {}",
            frames.device
        );
        ensure!(frames.capacity >= 0, InvalidArgument, "`capacity` is negative");
        self.object.enter(|State { context, own, .. }| {
            let first = own.taken as i64;
            let Some(batch) = own.waiting.front_mut() else {
                return Ok(abi::Frames { data: std::ptr::null_mut(), first, count: 0, ..frames });
            };
            let delivery = match &mut own.delivery {
                Some(queue) => queue,
                empty => empty.insert(Queue::new(device)?),
            };
            delivery.ignores_caller = context.queue.ignores_caller;
            let [waiting, height, width, _] = batch.frames.dims();
            let most = if frames.capacity == 0 { waiting } else { waiting.min(frames.capacity as usize) };
            let shape = [most * height, width * format.pixel_bytes()];
            let rows = match frames.buffer.is_null() {
                true => lend(delivery, &mut own.lent[usize::from(!on_host)], on_host, shape)?,
                false => {
                    // SAFETY: the caller's promise.
                    unsafe { callers_rows(&frames, if on_host { HOST } else { device.id() }, format, height, shape) }?
                }
            };
            let count = rows.shape()[0] / height;

            if let (Some(decoded), Some(cuda)) = (&batch.event, &delivery.cuda) {
                decoded.hold(cuda.stream.raw)?;
            }
            if !on_host {
                delivery.follow_caller()?;
            }
            delivery.write_pixels(&batch.frames.slice(0, 0..count), format, self.table.rounds_pixels != 0, &rows)?;
            if !on_host {
                delivery.lead_caller()?;
            }
            context.queue.raised()?;

            batch.frames = batch.frames.slice(0, count..waiting);
            own.taken += count;
            if count == waiting {
                if let (Some(read), Some(cuda)) = (&batch.event, &delivery.cuda) {
                    read.record(cuda.stream.raw)?;
                }
                if own.spares.len() == MOST_SPARES {
                    delivery.wait()?;
                    own.spares.remove(0);
                }
                own.spares.extend(own.waiting.pop_front());
            }
            let (data, row_pitch) = (rows.data().cast(), rows.strides()[0] as usize);
            Ok(abi::Frames {
                data,
                row_pitch,
                width: width as i32,
                height: height as i32,
                first,
                count: count as i64,
                ..frames
            })
        })
    }
}

impl Drop for Decoder {
    fn drop(&mut self) {
        let _ = self.recall();
    }
}

/// Rows of our own, kept in `slot` for the next take.
fn lend(queue: &Queue, slot: &mut Option<Tensor>, on_host: bool, shape: [usize; 2]) -> Result<Tensor> {
    let bytes = shape[0] * shape[1];
    if slot.as_ref().is_none_or(|memory| memory.elements() < bytes) {
        if !on_host {
            // The caller's stream may still be reading the memory that this replaces.
            queue.follow_caller()?;
        }
        *slot = Some(match &queue.device.gpu {
            Some(gpu) if on_host => gpu.transfer_buffer(bytes)?,
            _ => queue.owned(Dtype::U8, &[bytes])?,
        });
    }
    Ok(slot.as_ref().expect("just filled").slice(0, 0..bytes).reshape(&shape))
}

/// A view of the caller's buffer, with as many whole frames of `shape` as it holds.
///
/// # Safety
/// As for [`Decoder::take`].
unsafe fn callers_rows(
    frames: &abi::Frames,
    device: abi::Device,
    format: PixelFormat,
    height: usize,
    [rows, row_bytes]: [usize; 2],
) -> Result<Tensor> {
    let (size, pitch) =
        (frames.buffer_size, if frames.buffer_row_pitch == 0 { row_bytes } else { frames.buffer_row_pitch });
    ensure!(pitch >= row_bytes, InvalidArgument, "`buffer_row_pitch` is {pitch}, and a row takes {row_bytes} bytes");
    let aligned = format != PixelFormat::Rgb32f || (frames.buffer.addr() | pitch).is_multiple_of(4);
    ensure!(aligned, InvalidArgument, "a buffer of floats and its pitch must be multiples of 4 bytes");
    // The last row needs no padding after it.
    let room = size.checked_sub(row_bytes).map_or(0, |rest| rest / pitch + 1);
    ensure!(
        room >= height,
        InvalidArgument,
        "`buffer_size` is {size}, and one frame takes {} bytes",
        pitch.saturating_mul(height)
    );
    // SAFETY: the caller's promise.
    let bytes = unsafe { Tensor::from_raw(frames.buffer.cast(), device, Dtype::U8, &[size], None) };
    Ok(bytes.strided(0, &[rows.min(room / height * height), row_bytes], &[pitch as isize, 1]))
}
