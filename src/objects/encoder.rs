//! A streaming encoder: the core converts and resizes frames, and queues the tensors that the plugin makes of them.

use super::inputs::InputBuffer;
use super::stateful::{State, Stateful};
use super::{Model, Savable};
use crate::context::Context;
use crate::device::{Pixels, Queue};
use crate::ffi::error::report;
use crate::loader::entry;
use rillet_abi as abi;
use rillet_base::{Map, Result, Tensor, ensure, ffi, unknown_name};
use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::sync::Arc;

const KIND: &str = "encoder";
/// The most frames in one call of the plugin, so that memory does not grow with a push.
const FRAMES_AT_ONCE: usize = 8;

pub struct Encoder {
    pub object: Stateful<OutputQueue>,
    table: abi::EncoderTable,
    /// The height and the width of the frames that the plugin takes.
    pub size: [usize; 2],
}

// SAFETY: the table's one pointer leads to a constant of a library that is never unloaded.
unsafe impl Send for Encoder {}
// SAFETY: as above.
unsafe impl Sync for Encoder {}

#[derive(Default)]
pub struct OutputQueue {
    /// For each output, a buffer that only grows, and how much of its first axis is waiting to be taken.
    outputs: BTreeMap<String, (Tensor, usize)>,
    converted: InputBuffer,
    frames: usize,
    /// The frames that have been pushed since the last take.
    untaken_frames: usize,
    /// Whether the caller's stream may be reading the buffers.
    is_lent: bool,
    has_finished: bool,
}

impl OutputQueue {
    fn append(&mut self, queue: &Queue, name: &str, tensor: &Tensor) -> Result<()> {
        ensure!(tensor.rank() > 0, Internal, "the encoder's output `{name}` has no first axis");
        let (rows, mut shape) = (tensor.shape()[0], tensor.shape().to_vec());
        if rows == 0 {
            return Ok(());
        }
        if !self.outputs.contains_key(name) {
            self.outputs.insert(name.to_owned(), (queue.owned(tensor.dtype(), &shape)?, 0));
        }
        let (buffer, waiting) = self.outputs.get_mut(name).expect("just inserted");
        let joins = buffer.dtype() == tensor.dtype() && buffer.shape()[1..] == shape[1..];
        ensure!(joins, Internal, "the encoder's output `{name}` was {buffer:?}, and is now {tensor:?}");
        if *waiting + rows > buffer.shape()[0] {
            shape[0] = (*waiting + rows).next_power_of_two();
            let larger = queue.owned(tensor.dtype(), &shape)?;
            queue.copy(&buffer.slice(0, 0..*waiting), &larger.slice(0, 0..*waiting))?;
            *buffer = larger;
        }
        queue.copy(tensor, &buffer.slice(0, *waiting..*waiting + rows))?;
        *waiting += rows;
        Ok(())
    }

    fn has_waiting(&self) -> bool {
        self.outputs.values().any(|(_, waiting)| *waiting > 0)
    }

    fn recall(&mut self, queue: &Queue) -> Result<()> {
        if std::mem::take(&mut self.is_lent) { queue.follow_caller() } else { Ok(()) }
    }
}

/// What the plugin's outputs go to during one call.
struct Sink<'a> {
    queue: &'a Queue,
    names: &'a BTreeMap<String, String>,
    own: &'a mut OutputQueue,
}

unsafe extern "C" fn emit(user: *mut c_void, name: *const c_char, tensor: *const abi::Tensor) -> *mut abi::Error {
    report(|| {
        // SAFETY: the plugin passes back the sink of its current call, with a string and a tensor.
        let (sink, name, tensor) = unsafe {
            let tensor = Tensor::from_abi(ffi::reference(tensor, "the output")?)?;
            (&mut *user.cast::<Sink>(), ffi::text(name, "the output's name")?, tensor)
        };
        if !sink.names.contains_key(name) {
            return Err(unknown_name("output", name, sink.names.keys().map(String::as_str)));
        }
        sink.own.append(sink.queue, name, &tensor)
    })
}

impl Savable for Encoder {
    const KIND: &str = KIND;
    type Own = OutputQueue;

    fn object(&self) -> &Stateful<OutputQueue> {
        &self.object
    }

    fn assemble(
        model: &Model,
        make: impl FnOnce(*const abi::Lifecycle) -> Result<Stateful<OutputQueue>>,
    ) -> Result<Self> {
        // SAFETY: the ABI defines this table for this name.
        let table: abi::EncoderTable = unsafe { model.family.extension(c"rillet.encoder/1") }?;
        let object = make(table.lifecycle)?;
        let description = object.describe()?;
        let size = ["height", "width"].map(|side| description.count(side).unwrap_or(0));
        ensure!(!size.contains(&0), Internal, "the family's encoder does not describe its `width` and `height`");
        Ok(Self { object, table, size })
    }

    fn save_own(own: &OutputQueue) -> Result<Map> {
        ensure!(!own.has_waiting(), State, "outputs are waiting; take them first");
        Ok(Map::new().with("frames", own.frames).with("finished", own.has_finished))
    }

    fn restore_own(saved: &Map) -> Result<OutputQueue> {
        let frames = saved.need("frames", Map::count)?;
        Ok(OutputQueue { frames, has_finished: saved.flag("finished"), ..OutputQueue::default() })
    }
}

impl Encoder {
    pub fn create(model: &Arc<Model>, options: &Map) -> Result<Self> {
        // SAFETY: the lifecycle of this family's encoders.
        Self::assemble(model, |lifecycle| unsafe { Stateful::create(model, lifecycle, KIND, KIND, options) })
    }

    /// Calls an entry of the plugin, and queues what it gives.
    fn collect(
        &self,
        context: &Context,
        own: &mut OutputQueue,
        entry: impl FnOnce(*mut abi::Context, *const abi::Outputs) -> *mut abi::Error,
    ) -> Result<()> {
        own.recall(&context.queue)?;
        let names = &self.object.model.family.schema.task(KIND, KIND)?.outputs;
        let mut sink = Sink { queue: &context.queue, names, own };
        let outputs = abi::Outputs { user: (&raw mut sink).cast(), emit };
        context.call_shielded(|context| entry(context, &outputs)).map(drop)
    }

    pub fn push(&self, pixels: &Pixels) -> Result<()> {
        let encode = entry(self.table.encode, "encode")?;
        let limit = self.object.options.need("queue_pictures", Map::count)?;
        self.object.enter(|State { context, own, .. }| {
            ensure!(!own.has_finished, State, "the video has finished; reset the encoder to start another");
            ensure!(
                own.untaken_frames < limit || !own.has_waiting(),
                Full,
                "the outputs of {} frames are waiting; take them first, or raise `queue_pictures`",
                own.untaken_frames
            );
            pixels.check_finite()?;
            let queue = &context.queue;
            for first in (0..pixels.count()).step_by(FRAMES_AT_ONCE) {
                context.check_cancelled()?;
                let pixels = pixels.frames(first..pixels.count().min(first + FRAMES_AT_ONCE));
                let frames = own.converted.floats(queue, &[pixels.count(), self.size[0], self.size[1], 3])?;
                if pixels.rows.on_host() {
                    queue.read_pixels(&pixels, &frames)?;
                } else {
                    // The caller's stream waits for the conversion alone, and not for the encoding.
                    queue.follow_caller()?;
                    queue.read_pixels(&pixels, &frames)?;
                    queue.lead_caller()?;
                }
                // SAFETY: a plugin's entry, given its own object and frames of the size that it described.
                self.collect(context, own, |context, outputs| unsafe {
                    encode(context, self.object.raw(), &frames.to_abi(), outputs)
                })?;
                (own.frames, own.untaken_frames) = (own.frames + pixels.count(), own.untaken_frames + pixels.count());
            }
            Ok(())
        })
    }

    pub fn finish(&self) -> Result<()> {
        self.object.enter(|State { context, own, .. }| {
            if let Some(finish) = self.table.finish.filter(|_| !own.has_finished) {
                // SAFETY: a plugin's entry, given its own object.
                self.collect(context, own, |context, outputs| unsafe { finish(context, self.object.raw(), outputs) })?;
            }
            own.has_finished = true;
            Ok(())
        })
    }

    /// The waiting outputs, if there are any. `device` is a `RILLET_DEVICE_*` value.
    pub fn take(&self, device: i32) -> Result<Option<Map>> {
        let own_kind = self.object.model.runtime.device.id().kind;
        let known = [abi::DEVICE_ANY, abi::DEVICE_CPU, own_kind].contains(&device);
        ensure!(known, InvalidArgument, "the runtime has no device of kind {device}");
        let to_host = device == abi::DEVICE_CPU || own_kind == abi::DEVICE_CPU;
        self.object.enter(|State { context, own, .. }| {
            let mut updates = Map::new();
            for (name, (buffer, waiting)) in own.outputs.iter().filter(|(_, (_, waiting))| *waiting > 0) {
                let tensor = buffer.slice(0, 0..*waiting);
                updates.set(name, if to_host { context.queue.to_host(&tensor)? } else { tensor });
            }
            if updates.0.is_empty() {
                return Ok(None);
            }
            if !to_host {
                context.queue.lead_caller()?;
                own.is_lent = true;
            }
            own.outputs.values_mut().for_each(|(_, waiting)| *waiting = 0);
            own.untaken_frames = 0;
            Ok(Some(updates))
        })
    }

    pub fn describe(&self) -> Result<Map> {
        let frames = self.object.hold()?.own.frames;
        Ok(self.object.describe()?.with("pixel_frames", frames))
    }

    pub fn reset(&self) -> Result<()> {
        self.recall()?;
        self.object.reset(|own| *own = OutputQueue::default())
    }

    fn recall(&self) -> Result<()> {
        let (_bound, mut state) = (self.object.model.runtime.device.bind()?, self.object.hold()?);
        let State { context, own, .. } = &mut *state;
        own.recall(&context.queue)
    }
}

impl Drop for Encoder {
    fn drop(&mut self) {
        let _ = self.recall();
    }
}
