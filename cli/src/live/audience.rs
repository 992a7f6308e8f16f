//! The open pages. Each reads one endless response of messages: frames, and the status, which is also its heartbeat.

use super::compress::{H264, jpeg};
use crate::output::Format;
use anyhow::Result;
use axum::body::Bytes;
use rillet_base::lock;
use serde_json::{Value as Json, json};
use std::sync::Mutex;
use tokio::sync::mpsc::{Receiver, Sender, channel};

/// A page that is this many messages behind misses frames, so that memory stays flat and it stays live.
const QUEUED_MESSAGES: usize = 12;
const MOST_VIEWERS: usize = 32;

struct Viewer {
    messages: Sender<Bytes>,
    decodes_h264: bool,
    /// Set while it has missed a frame since the last keyframe.
    needs_keyframe: bool,
}

#[derive(Default)]
pub struct Audience {
    viewers: Mutex<Vec<Viewer>>,
    status: Mutex<Bytes>,
}

/// The lengths of the two parts in four little-endian bytes each, and then the parts.
fn message(facts: &Json, data: &[u8]) -> Bytes {
    let text = facts.to_string();
    [&(text.len() as u32).to_le_bytes(), &(data.len() as u32).to_le_bytes(), text.as_bytes(), data].concat().into()
}

impl Viewer {
    /// The last place in the queue is kept for the status.
    fn has_room(&self) -> bool {
        !self.messages.is_closed() && self.messages.capacity() > 1
    }
}

impl Audience {
    /// None if there are too many already.
    pub fn admit(&self, decodes_h264: bool) -> Option<Receiver<Bytes>> {
        let ((messages, receiver), status) = (channel(QUEUED_MESSAGES), lock(&self.status));
        let mut viewers = lock(&self.viewers);
        viewers.retain(|viewer| !viewer.messages.is_closed());
        messages.try_send(status.clone()).ok().filter(|()| viewers.len() < MOST_VIEWERS)?;
        viewers.push(Viewer { messages, decodes_h264, needs_keyframe: true });
        Some(receiver)
    }

    pub fn is_watching(&self) -> bool {
        lock(&self.viewers).iter().any(Viewer::has_room)
    }

    /// Sends a new status, or else the last one again.
    pub fn send_status(&self, status: Option<&Json>) {
        let mut latest = lock(&self.status);
        if let Some(status) = status {
            *latest = message(&json!({"status": status}), &[]);
        }
        lock(&self.viewers).iter().for_each(|viewer| _ = viewer.messages.try_send(latest.clone()));
    }

    /// Compresses the frame once for each codec that some page wants. Without `h264`, all get JPEG.
    pub fn send_frame(&self, facts: &Json, rgb: &[u8], format: Format, h264: Option<&mut H264>) -> Result<()> {
        let has_h264 = h264.is_some();
        let gets_h264 = |viewer: &Viewer| has_h264 && viewer.decodes_h264;
        let any =
            |wanted: &dyn Fn(&Viewer) -> bool| lock(&self.viewers).iter().any(|one| one.has_room() && wanted(one));
        let packet = |codec: &str, data: &[u8], is_key: bool| {
            (message(&json!({"frame": facts, "codec": codec, "key": is_key}), data), is_key)
        };
        let mut packets = [None, None];
        if any(&|viewer| !gets_h264(viewer)) {
            packets[0] = Some(packet("jpeg", &jpeg(rgb, format)?, true));
        }
        if let Some(h264) = h264.filter(|_| any(&gets_h264)) {
            let (units, is_key) = h264.encode(rgb, any(&|viewer| gets_h264(viewer) && viewer.needs_keyframe))?;
            packets[1] = Some(packet("h264", &units, is_key));
        }
        for viewer in lock(&self.viewers).iter_mut() {
            let packet = packets[usize::from(gets_h264(viewer))].as_ref();
            let usable = packet.filter(|(_, is_key)| viewer.has_room() && (*is_key || !viewer.needs_keyframe));
            viewer.needs_keyframe =
                usable.is_none_or(|(message, _)| viewer.messages.try_send(message.clone()).is_err());
        }
        Ok(())
    }
}
