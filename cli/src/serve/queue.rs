//! The bounded queue between the handlers and the engine, and the events with which the engine answers.

use super::Limits;
use super::body::Charge;
use super::error::ApiError;
use crate::conversation::SamplerArguments;
use rillet_rs::Frames;
use serde_json::Value as Json;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Instant;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    Reply,
    /// This many frames, or else as many as the request gives. An image is one frame.
    Frames(Option<u64>),
}

/// Replies have one lane, and images and videos the other, so that a reply never queues behind a video.
pub const LANES: [&str; 2] = ["text", "media"];

impl Goal {
    pub fn lane(self) -> usize {
        usize::from(self != Self::Reply)
    }
}

impl Limits {
    /// The most requests of each lane that run at once.
    pub fn most_running(&self) -> [usize; 2] {
        [self.max_replies, self.max_images].map(usize::from)
    }
}

pub struct Ticket {
    pub arguments: SamplerArguments,
    pub goal: Goal,
    /// Closed once nobody waits for the result. The events are bounded by the limit on tokens, and by [`Block::backlog`].
    pub events: UnboundedSender<Result<Event, ApiError>>,
    pub arrived: Instant,
    /// Dropped with the images, once the request has started.
    pub charge: Option<Arc<Charge>>,
    _place: OwnedSemaphorePermit,
}

pub enum Event {
    /// The request runs. It comes with the sampler's description, as `Finished` does.
    Started(Json),
    /// A token, which may complete no character.
    Token(String),
    /// The share of the work that is done.
    Progress(f64),
    Frames(Block),
    Finished(Json),
}

/// Decoded frames in RGB.
pub struct Block {
    pub bytes: Vec<u8>,
    pub size: [usize; 2],
    /// The engine counts a request's blocks that are not yet written by their references to this.
    pub _backlog: Arc<()>,
}

impl Block {
    pub fn frames(&self) -> Frames<'_> {
        let [width, height] = self.size;
        Frames { bytes: &self.bytes, width, height, first: 0, count: self.bytes.len() / (3 * width * height) }
    }
}

/// A handler's end of a ticket. Dropping it cancels the request.
pub struct Events(UnboundedReceiver<Result<Event, ApiError>>);

impl Events {
    pub async fn next(&mut self) -> Result<Event, ApiError> {
        self.0.recv().await.unwrap_or_else(|| Err(ApiError::stopping()))
    }

    /// Waits for the request's turn, and gives its sampler's description.
    pub async fn started(&mut self) -> Result<Json, ApiError> {
        loop {
            if let Event::Started(description) = self.next().await? {
                return Ok(description);
            }
        }
    }
}

pub struct Queue {
    tickets: mpsc::Sender<Ticket>,
    /// For each lane, a place for each request that runs or waits, and their number.
    places: [(Arc<Semaphore>, usize); 2],
    is_closed: AtomicBool,
}

impl Queue {
    pub fn new(limits: &Limits) -> (Self, mpsc::Receiver<Ticket>) {
        let counts = limits.most_running().map(|running| running + usize::from(limits.max_queue));
        let (places, (tickets, receiver)) =
            (counts.map(|count| (Semaphore::new(count).into(), count)), mpsc::channel());
        (Self { tickets, places, is_closed: false.into() }, receiver)
    }

    /// Queues all of the requests, or none.
    pub fn submit(&self, requests: Vec<SamplerArguments>, goal: Goal, charge: Charge) -> Result<Vec<Events>, ApiError> {
        let ((places, count), charge) = (&self.places[goal.lane()], Arc::new(charge));
        if self.is_closed() {
            return Err(ApiError::stopping());
        }
        if requests.len() > *count {
            return Err(anyhow::anyhow!("`n` is {}, and this server's queue holds {count}", requests.len()).into());
        }
        let taken = places.clone().try_acquire_many_owned(requests.len() as u32);
        let mut taken = taken.map_err(|_| ApiError::busy("the queue is full; try again shortly"))?;
        let submit = |arguments| {
            let ((events, receiver), _place) = (unbounded_channel(), taken.split(1).expect("there is one for each"));
            let ticket =
                Ticket { arguments, goal, events, arrived: Instant::now(), charge: Some(charge.clone()), _place };
            self.tickets.send(ticket).map(|()| Events(receiver)).map_err(|_| ApiError::stopping())
        };
        requests.into_iter().map(submit).collect()
    }

    /// Refuses every later request.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    /// The requests of each lane that run or wait.
    pub fn accepted(&self) -> [usize; 2] {
        self.places.each_ref().map(|(places, count)| count - places.available_permits())
    }
}
