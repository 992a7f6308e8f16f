//! The loop that every command with a decoder shares: step a sampler, push its latents to the decoder, and take the frames.

use anyhow::Result;
use rillet_rs::{Decoder, Frames, Sampler, Step, View};

/// When a block's frames are taken from the decoder.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    /// At once, for the lowest latency.
    Immediate,
    /// After the next block has been queued, so that the device never waits for the host.
    OneBlockLate,
    /// As `OneBlockLate`, or sooner if they are ready. The first frames are taken at once, since they come sooner when their
    /// decoding does not share the device with the second block.
    WhenReady,
}

pub enum Event<'a> {
    /// A step was taken. Any latents that it finished have not been pushed yet.
    Step(&'a mut Sampler, Step),
    Frames(Frames<'a>),
}

pub struct Pipeline {
    pub decoder: Decoder,
    /// Set when the decoder is on another device than the sampler.
    pub through_host: bool,
    /// An `abi::FORMAT_*` value.
    pixel_format: u32,
    delivery: Delivery,
    /// Pushes whose frames have not been taken.
    in_flight: usize,
    has_delivered: bool,
}

/// The output that a step made ready for the decoder. A model that reasons first also reports `text`.
pub fn latents_of(step: &Step) -> Option<&'static str> {
    step.ready.filter(|name| *name != "text")
}

/// Steps samplers as one batch until each one's last step satisfies `stop` or ends its request, and returns those steps.
pub fn step_until(
    samplers: &mut [Sampler],
    stop: impl Fn(&Step) -> bool,
    mut on_step: impl FnMut(usize, &mut Sampler, Step) -> Result<()>,
) -> Result<Vec<Step>> {
    let mut last: Vec<Option<Step>> = vec![None; samplers.len()];
    while last.contains(&None) {
        let mut running: Vec<_> = samplers.iter_mut().enumerate().filter(|(index, _)| last[*index].is_none()).collect();
        let steps = match &mut running[..] {
            [(_, only)] => vec![only.step()],
            several => Sampler::step_batch(several.iter_mut().map(|(_, sampler)| &mut **sampler))?,
        };
        for ((index, sampler), step) in running.into_iter().zip(steps) {
            let step = step?;
            on_step(index, sampler, step)?;
            last[index] = (step.done || stop(&step)).then_some(step);
        }
    }
    Ok(last.into_iter().flatten().collect())
}

impl Pipeline {
    pub fn new(decoder: Decoder, pixel_format: u32, delivery: Delivery) -> Self {
        Self { decoder, through_host: false, pixel_format, delivery, in_flight: 0, has_delivered: false }
    }

    /// Generates one block, and delivers the frames that are due. Returns the block's last step.
    pub fn next_block(&mut self, sampler: &mut Sampler, sink: impl FnMut(Event) -> Result<()>) -> Result<Step> {
        self.next_block_unless(sampler, || false, sink)
    }

    /// As [`Self::next_block`], but it returns in mid-block after a step at which `pauses` holds.
    pub fn next_block_unless(
        &mut self,
        sampler: &mut Sampler,
        pauses: impl Fn() -> bool,
        mut sink: impl FnMut(Event) -> Result<()>,
    ) -> Result<Step> {
        let on_step = |_, sampler: &mut Sampler, step: Step| {
            sink(Event::Step(sampler, step))?;
            if let Some(name) = latents_of(&step) {
                if self.through_host {
                    self.decoder.push(&sampler.read(name)?.view())?;
                } else {
                    self.decoder.push(&sampler.view(name)?)?;
                }
                self.in_flight += 1;
            }
            while self.is_due(step.done)? {
                // A fault in the sampler reaches the decoder too, and is the cause.
                let frames =
                    self.decoder.take(self.pixel_format).map_err(|error| sampler.wait().err().unwrap_or(error))?;
                self.has_delivered |= frames.is_some();
                frames.map_or(Ok(()), |frames| sink(Event::Frames(frames)))?;
                self.in_flight -= 1;
            }
            Ok(())
        };
        let step =
            step_until(std::slice::from_mut(sampler), |step| latents_of(step).is_some() || pauses(), on_step)?[0];
        if step.done {
            sampler.wait()?;
        }
        Ok(step)
    }

    fn is_due(&self, is_last: bool) -> Result<bool> {
        let overlaps = match self.delivery {
            Delivery::Immediate => false,
            Delivery::OneBlockLate => true,
            Delivery::WhenReady => self.has_delivered,
        };
        let may_wait = usize::from(overlaps && !is_last);
        let polls = self.in_flight > 0 && self.delivery == Delivery::WhenReady;
        Ok(self.in_flight > may_wait || (polls && self.decoder.ready()? > 0))
    }

    /// Decodes latents that are already finished, while no block is in flight.
    pub fn decode(&mut self, latents: &View) -> Result<Option<Frames<'_>>> {
        self.decoder.push(latents)?;
        Ok(self.decoder.take(self.pixel_format)?)
    }
}
