//! `rillet serve`: a model behind OpenAI's HTTP API.
//!
//! One thread handles the connections, and turns each request into a ticket for the [`engine`]. That runs on the rank's own
//! thread, owns every sampler, and answers a ticket with a stream of events. So no client can make the device wait.

mod access;
mod body;
mod chat;
mod connections;
mod engine;
mod error;
mod images;
mod metrics;
mod parameters;
mod queue;
mod routes;
mod shutdown;
mod videos;

use crate::console::{CONSOLE, members, plain};
use crate::lockstep::{self, Leader};
use crate::metadata::{self, Recorder};
use crate::setup::{Flags, Session, parse_size};
use crate::task::{Request, Task};
use access::Access;
use anyhow::{Context, Result, bail, ensure};
use engine::Engine;
use metrics::Metrics;
use queue::Queue;
use rillet_rs::{Rank, Runtime};
use serde_json::{Value as Json, json};
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's folder, a weight file in it, or OWNER/NAME on the Hugging Face hub
    #[arg(short, long)]
    model: PathBuf,
    /// The model's id in the API; its name on the hub, or that of its folder or file, unless given
    #[arg(long)]
    name: Option<String>,
    /// The address to listen at, such as 0.0.0.0 for every interface
    #[arg(long, value_name = "ADDRESS", default_value_t = Ipv4Addr::LOCALHOST.into())]
    host: IpAddr,
    /// 0 takes any that is free
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// A key that clients may use; may be repeated. Unless given, those in RILLET_API_KEY, or a new one that is printed
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Vec<String>,
    /// A host name by which clients reach the server, such as a load balancer's; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    #[command(flatten)]
    metadata: metadata::Switch,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    limits: Limits,
}

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Limits")]
struct Limits {
    /// The most replies that are generated at once
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    max_replies: u16,
    /// The most images and videos that are generated at once
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
    max_images: u16,
    /// The most replies that wait for their turn, and the most images and videos; the next gets a 429
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_queue: u16,
    /// An image or a video may have as many pixels as this size
    #[arg(long, value_name = "WxH", default_value = "2048x2048", value_parser = parse_size)]
    max_size: [usize; 2],
    /// The most frames of a video
    #[arg(long, value_name = "N", default_value_t = 1500)]
    max_frames: u64,
    /// How long a client may take to send a request's headers, or may pause while it sends or reads a body
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    idle_seconds: u16,
    /// After SIGTERM or Ctrl-C, how long the accepted requests get to finish
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    drain_seconds: u16,
}

impl Limits {
    fn idle(&self) -> Duration {
        Duration::from_secs(self.idle_seconds.into())
    }

    fn check_size(&self, width: u64, height: u64) -> Result<()> {
        let [most_width, most_height] = self.max_size;
        ensure!(
            width.saturating_mul(height) <= most_width.saturating_mul(most_height) as u64,
            "{width}x{height} has more pixels than this server's limit, {most_width}x{most_height}"
        );
        Ok(())
    }
}

/// What the handlers of all requests share.
struct Server {
    /// The model's id in the API.
    name: String,
    /// The other names by which a request may call it: its family's, and what `-m` was given, as for vLLM.
    aliases: [String; 2],
    description: Json,
    /// For each task, the options that `--set` gave.
    defaults: Json,
    limits: Limits,
    access: Access,
    queue: Queue,
    uploads: body::Budget,
    jobs: videos::Jobs,
    metrics: Arc<Metrics>,
    recorder: Recorder,
    runtime: Runtime,
    started_at: u64,
}

impl Server {
    /// A request of the task, with the operator's settings. A task whose files are unusable is refused.
    fn request<'a>(&self, task: Task<'a>) -> Result<Request<'a>> {
        for part in ["text_encoder"].into_iter().chain((task.name != "text").then_some("decoder")) {
            ensure!(
                task.model["parts"][part]["problem"].is_null(),
                "the model has no usable {part}; see the server's log"
            );
        }
        Ok(Request { task, options: self.defaults[task.name].clone() })
    }
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub fn run(arguments: &Arguments) -> Result<()> {
    shutdown::pass_signals_to_rank_zero();
    arguments.flags.on_ranks(|rank| run_as(arguments, rank))
}

/// For each task that is served, the options that `--set` gives it.
fn task_defaults(session: &Session, description: &Json) -> Result<Json> {
    let named = ["text", "image"].map(|name| Task::find(description, name));
    let tasks: Vec<Task> = named.into_iter().chain([Task::video(description)]).flatten().collect();
    ensure!(!tasks.is_empty(), "the {} family makes no text, images or video", plain(&description["family"]));
    for name in ["prompt", "items", "cache_salt"] {
        session.refuse_setting(name, "each request has its own")?;
    }
    let mut defaults = json!({});
    for task in tasks {
        let mut request = task.request();
        request.add_settings(&session.settings);
        defaults[task.name] = request.options;
    }
    match session.settings.unused().next() {
        Some(name) => bail!("`{name}` is not an option of the runtime, of loading or of a task that is served"),
        None => Ok(defaults),
    }
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let Arguments { model: path, name, host, port, api_key, allow_host, limits, metadata, flags } = arguments;
    let (access, new_key) = Access::new(api_key, *host, allow_host)?;
    let links = rank.connect()?;
    // A request that ran out of memory on one rank would end every other request too.
    let session = Session::start_with(flags, rank, json!({"strict_memory_plan": !links.is_empty()}))?;
    let listen = || TcpListener::bind((*host, *port));
    let listener = rank.leads().then(listen).transpose();
    let listener =
        listener.with_context(|| format!("cannot listen at {host}, port {port}; choose another with --port"))?;
    let model = session.load(&session.locate(path)?, json!({}))?;
    let description = model.describe()?;
    for (part, found) in members(&description["parts"]) {
        match found["problem"].as_str() {
            Some(problem) if part == "network" => bail!("{problem}"),
            Some(problem) if ["text_encoder", "decoder"].contains(&part.as_str()) => {
                CONSOLE.say(&format!("warning: {problem}"))
            }
            _ => {}
        }
    }
    let decoder_options = session.decoder_options(&description);
    ensure!(decoder_options["across_ranks"] != true, "`across_ranks` cannot be used; rank 0 decodes");
    let defaults = task_defaults(&session, &description)?;
    shutdown::watch();
    let Some(listener) = listener else { return lockstep::follow(&model, &links[0]) };

    let (metrics, (queue, tickets)) = (Arc::<Metrics>::default(), Queue::new(limits));
    let engine = Engine::new(Leader::new(model, links), &description, decoder_options, *limits, metrics.clone());
    let server = Server {
        name: name.clone().unwrap_or_else(|| metadata::model_name(path)),
        aliases: [plain(&description["family"]), path.to_string_lossy().into_owned()],
        recorder: metadata.recorder(&session, path, &description),
        description,
        defaults,
        limits: *limits,
        access,
        queue,
        uploads: body::Budget::default(),
        jobs: videos::Jobs::default(),
        metrics,
        runtime: session.runtime.clone(),
        started_at: unix_time(),
    };
    CONSOLE.clear();
    CONSOLE.say(&format!("device: {}", session.device_name()?));
    new_key.iter().for_each(|key| CONSOLE.say(&format!("API key: {key}")));
    if !host.is_loopback() {
        CONSOLE.say(
            "warning: other machines can reach this port, and its traffic is not encrypted; put a TLS proxy in front",
        );
    }
    CONSOLE.say(&format!("serving {} at http://{}/v1", server.name, listener.local_addr()?));
    std::thread::scope(|scope| {
        let connections = scope.spawn(|| connections::serve(listener, server.into()));
        let outcome = engine.run(tickets);
        // If the engine has failed, the connections must end too.
        shutdown::request();
        outcome.and(connections.join().ok().context("the server's thread stopped")?)
    })
}
