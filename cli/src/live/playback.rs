//! One player, and the thread that passes its frames to the pages as they come due.

use super::audience::Audience;
use super::compress::H264;
use crate::http::random_id;
use crate::output::Format;
use anyhow::Result;
use rillet_base::lock;
use rillet_rs::{Controls, Pixels, Player};
use serde_json::json;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

/// How soon the thread notices a new page, or that it should stop.
const POLL: Duration = Duration::from_millis(20);
const REMEMBERED_CAPTURES: usize = 512;

#[derive(Default)]
struct Shared {
    is_stopping: AtomicBool,
    /// Why no more frames come.
    problem: Mutex<Option<String>>,
    /// The number of each recent input frame, and when the page captured it by its own clock.
    captures: Mutex<VecDeque<(i64, f64)>>,
}

pub struct Playback {
    /// Tells this player's frames and changes from those of any other, also of another run of the program.
    pub id: String,
    pub controls: Controls,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

fn play(mut player: Player, id: &str, fps: usize, audience: &Audience, shared: &Shared) -> Result<()> {
    let mut stream: Option<([usize; 2], Option<H264>)> = None;
    while !shared.is_stopping.load(Ordering::Relaxed) {
        // A player whose frames are not taken pauses by itself.
        if !audience.is_watching() {
            std::thread::sleep(POLL);
            continue;
        }
        player.wait(POLL)?;
        let frame = player.take()?;
        anyhow::ensure!(frame.is_new != 0 || frame.done == 0, "the stream has ended");
        if frame.is_new == 0 {
            continue;
        }
        let size @ [width, height] = [frame.width, frame.height].map(|side| side as usize);
        let format = Format { width, height, fps };
        let (_, h264) = match stream.take().filter(|(known, _)| *known == size) {
            Some(known) => stream.insert(known),
            None => stream.insert((size, H264::new(format)?)),
        };
        let captured = lock(&shared.captures).iter().rfind(|(index, _)| *index == frame.input_index).map(|pair| pair.1);
        let facts = json!({
            "playback": id, "index": frame.index, "change": frame.change, "captured": captured,
            "input_delay": (frame.input_index >= 0).then_some(frame.now - frame.input_time),
        });
        audience.send_frame(&facts, frame.bytes, format, h264.as_mut())?;
    }
    Ok(())
}

impl Playback {
    pub fn start(player: Player, fps: usize, audience: Arc<Audience>) -> Result<Self> {
        let (id, controls, shared) = (random_id()?, Controls::clone(&player), Arc::<Shared>::default());
        let (own_id, own) = (id.clone(), shared.clone());
        let thread = std::thread::Builder::new().spawn(move || {
            let outcome = play(player, &own_id, fps, &audience, &own);
            *lock(&own.problem) = outcome.err().map(|error| format!("{error:#}"));
        })?;
        Ok(Self { id, controls, shared, thread: Some(thread) })
    }

    pub fn problem(&self) -> Option<String> {
        lock(&self.shared.problem).clone()
    }

    /// Gives the player one frame, which the page captured at this time.
    pub fn input(&self, pixels: &Pixels, captured: f64) -> Result<()> {
        let mut captures = lock(&self.shared.captures);
        self.controls.input(pixels)?;
        let index = captures.back().map_or(0, |(last, _)| last + 1);
        if captures.len() == REMEMBERED_CAPTURES {
            captures.pop_front();
        }
        captures.push_back((index, captured));
        Ok(())
    }
}

impl Drop for Playback {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
