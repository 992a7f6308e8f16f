//! The player: a stream that runs on a thread of the library's.

use crate::library::{Handle, call, create};
use crate::{Model, Options, Pixels, Result};
use rillet_abi as abi;
use serde_json::Value as Json;
use std::sync::Arc;
use std::time::Duration;

/// The one reader of a player's frames. It also has the methods of its [`Controls`].
pub struct Player {
    controls: Controls,
    is_on_device: bool,
}

/// Steers and feeds a player from any thread. The player runs until the last of these is dropped.
#[derive(Clone)]
pub struct Controls(Arc<Handle>);

/// The frame on show, and the player's counters.
pub struct PlayerFrame<'a> {
    /// Empty before the first frame, and for frames on the device.
    pub bytes: &'a [u8],
    raw: abi::PlayerFrame,
}

impl std::ops::Deref for PlayerFrame<'_> {
    type Target = abi::PlayerFrame;

    fn deref(&self) -> &abi::PlayerFrame {
        &self.raw
    }
}

impl Model {
    /// `request` has the options of the task `stream`.
    pub fn player(&self, request: &Options, options: &Options) -> Result<Player> {
        // SAFETY: live handles.
        let handle = unsafe { create!(player_create(self.0.raw, request.raw(), options.raw()), player_release) }?;
        let controls = Controls(Arc::new(handle));
        Ok(Player { is_on_device: controls.describe()?["options"]["frames_on_device"] == true, controls })
    }
}

impl Player {
    pub fn take(&mut self) -> Result<PlayerFrame<'_>> {
        let mut raw = abi::PlayerFrame { size: size_of::<abi::PlayerFrame>(), ..Default::default() };
        // SAFETY: a live handle and a whole struct. Host memory is lent until the next take, which needs `&mut self`.
        unsafe {
            call!(player_take(self.controls.0.raw, &mut raw))?;
            let bytes = match raw.data.is_null() || self.is_on_device {
                true => &[],
                false => std::slice::from_raw_parts(raw.data.cast(), raw.height as usize * raw.row_pitch),
            };
            Ok(PlayerFrame { bytes, raw })
        }
    }
}

impl std::ops::Deref for Player {
    type Target = Controls;

    fn deref(&self) -> &Controls {
        &self.controls
    }
}

impl Controls {
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        // SAFETY: a live handle.
        unsafe { call!(player_wait(self.0.raw, timeout.as_secs_f64())) }
    }

    /// Gives the number of this change.
    pub fn steer(&self, updates: &Options) -> Result<i64> {
        let mut change = 0;
        // SAFETY: live handles and a place for the number.
        unsafe { call!(player_steer(self.0.raw, updates.raw(), &mut change)) }.map(|()| change)
    }

    pub fn input(&self, pixels: &Pixels) -> Result<()> {
        // SAFETY: a live handle, and the C form describes the borrowed bytes.
        unsafe { call!(player_input(self.0.raw, &pixels.to_abi()?)) }
    }

    /// The request that goes on from the start of the block with this frame.
    pub fn snapshot(&self, frame: i64) -> Result<Options> {
        // SAFETY: a live handle. The options own their tensors and caches.
        unsafe { create!(player_snapshot(self.0.raw, frame), options_release) }.map(Options::from)
    }

    pub fn describe(&self) -> Result<Json> {
        // SAFETY: a live handle.
        Options::from(unsafe { create!(player_describe(self.0.raw), options_release) }?).json()
    }
}
