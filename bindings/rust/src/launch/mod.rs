//! Running a program as several ranks: threads on the CPU, and processes on CUDA. NCCL takes its settings from the
//! environment, so each process is this program started again with them. Rank 0 then makes NCCL's unique id and hands it out.

mod rendezvous;

use crate::job::Job;
use crate::{Error, Result, Settings, abi, platform, probe, probe_plugins, ranks_id};
use rendezvous::Rendezvous;
use serde_json::{Value as Json, json};
use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// Holds the [`Process`] of a process that is a rank.
const VARIABLE: &str = "RILLET_RANK";
/// The exit code of a rank that stopped because another did.
const ABANDONED: u8 = 3;
/// How long ranks get to end by themselves once one has failed.
const GRACE: Duration = Duration::from_secs(5);

/// The runtime's options that make it one rank. The default is the only one.
#[derive(Default)]
pub struct Rank(Json, Peers);

/// How a rank finds the others.
#[derive(Default)]
enum Peers {
    #[default]
    None,
    Processes(Rendezvous),
    /// The first thread that needs a port chooses it.
    Threads(Arc<OnceLock<Result<Rendezvous>>>, Duration),
}

static WHILE_SUPERVISING: OnceLock<fn(&Child)> = OnceLock::new();

/// If [`on_ranks`] starts processes, it calls `hook` with that of rank 0 every few milliseconds while that runs.
pub fn while_supervising(hook: fn(&Child)) {
    WHILE_SUPERVISING.get_or_init(|| hook);
}

impl Rank {
    /// Whether this rank is the one that writes the results.
    pub fn leads(&self) -> bool {
        self.index() == 0
    }

    pub fn index(&self) -> u64 {
        self.0["rank"].as_u64().unwrap_or(0)
    }

    /// Connects the ranks, for a program in which only rank 0 learns what to do. Every rank calls it, once. Rank 0 gets a
    /// connection to each other rank, in their order, and each of those gets its one to rank 0.
    pub fn connect(&self) -> Result<Vec<TcpStream>> {
        let rendezvous = match &self.1 {
            Peers::None => return Ok(Vec::new()),
            Peers::Processes(rendezvous) => rendezvous.clone(),
            Peers::Threads(shared, timeout) => shared
                .get_or_init(|| local_rendezvous(self.0["ranks"].as_u64().unwrap_or(1) as usize, *timeout))
                .clone()?,
        };
        rendezvous.connect("calls", self.index() as usize)
    }

    /// A number that is new in each run, and the same on all of its ranks, if they are processes.
    pub fn shared_random(&self) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        self.0["ranks_id"].as_str().hash(&mut hasher);
        matches!(self.1, Peers::Processes(_)).then(|| hasher.finish())
    }

    pub fn apply(&self, options: &mut Json) {
        self.0.as_object().into_iter().flatten().for_each(|(name, value)| options[name] = value.clone());
    }
}

/// The exit code of a program that ends in an error.
pub fn exit_code(error: Option<&Error>) -> u8 {
    if error.is_some_and(|error| error.code == abi::ERROR_RANKS) { ABANDONED } else { 1 }
}

fn cannot_start(error: std::io::Error) -> Error {
    Error { code: abi::ERROR_RANKS, message: format!("cannot start the ranks: {error}") }
}

/// One rank on CUDA.
struct Process {
    rank: usize,
    device: String,
    rendezvous: Rendezvous,
}

impl Process {
    fn to_variable(&self) -> String {
        let Self { rank, device, rendezvous: Rendezvous { host, ports, job, ranks, timeout } } = self;
        json!([rank, device, host, ports, job, ranks, timeout]).to_string()
    }

    fn from_variable(text: &str) -> Option<Self> {
        let (rank, device, host, ports, job, ranks, timeout) = serde_json::from_str(text).ok()?;
        Some(Self { rank, device, rendezvous: Rendezvous { host, ports, job, ranks, timeout } })
    }

    /// This program again, as this rank. `uuids` has the card of every rank of the job.
    fn command(&self, uuids: &[Json]) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe().map_err(cannot_start)?);
        // With NCCL_COMM_ID, NCCL would make every job's id from that address, and listen there itself.
        command.args(std::env::args_os().skip(1)).env(VARIABLE, self.to_variable()).env_remove("NCCL_COMM_ID");
        let (ranks, cards) = (uuids.len(), uuids.iter().collect::<HashSet<_>>().len());
        // A job on one machine opens no port to the network.
        if self.rendezvous.host.is_none() && (cards < ranks || std::env::var_os("NCCL_SOCKET_IFNAME").is_none()) {
            command.env("NCCL_SOCKET_IFNAME", "lo");
        }
        if cards < ranks {
            if self.rank == 0 {
                let _ = writeln!(
                    std::io::stderr(),
                    "warning: {ranks} ranks share {cards} GPUs, which is slow and serves only to test"
                );
            }
            // NCCL refuses two ranks on one card of one host.
            command.env("NCCL_HOSTID", format!("rank-{}", self.rank)).env("NCCL_IB_DISABLE", "1");
        }
        Ok(command)
    }

    /// Waits for the other ranks. All get the unique id that rank 0 makes, or the reason why it could not.
    fn join(self) -> Result<Rank> {
        let Self { rank, device, rendezvous } = self;
        let made = (rank == 0).then(ranks_id).transpose();
        let offer = made.as_ref().map_or_else(|error| json!({"error": error.message}), |id| json!({"id": id}));
        let gathered = rendezvous.all_gather("unique id", rank, offer);
        let first = made.and(gathered)?.swap_remove(0);
        match first["error"].as_str() {
            Some(cause) => Err(Error { code: abi::ERROR_RANKS, message: format!("rank 0 stopped: {cause}") }),
            None => {
                let options =
                    json!({"rank": rank, "ranks": rendezvous.ranks, "device": device, "ranks_id": first["id"]});
                Ok(Rank(options, Peers::Processes(rendezvous)))
            }
        }
    }
}

/// The GPUs that this process sees, as the probe describes them, from the first that is wanted on.
struct Gpus(Vec<Json>);

impl Gpus {
    /// The GPUs from `device` on, or none for the CPU.
    fn starting_at(device: Option<&str>) -> Result<Option<Self>> {
        if device == Some("cpu") {
            return Ok(None);
        }
        let mut gpus = probe()?["gpus"].as_array().cloned().unwrap_or_default();
        let named = |gpu: &Json| {
            device.is_none_or(|name| {
                let uuids = gpu["uuid"].as_str().zip(name.strip_prefix("cuda:"));
                ["auto", "cuda"].contains(&name)
                    || gpu["device"] == name
                    || uuids.is_some_and(|(own, wanted)| own.eq_ignore_ascii_case(wanted))
            })
        };
        // With a device that is not there, each rank says so.
        let Some(first) = gpus.iter().position(named) else { return Ok(None) };
        gpus.rotate_left(first);
        Ok(Some(Self(gpus)))
    }

    fn device(&self, local_rank: usize) -> String {
        self.0[local_rank % self.0.len()]["device"].as_str().unwrap_or_default().to_owned()
    }

    /// An index means nothing to another process, whose CUDA_VISIBLE_DEVICES may differ, so ranks compare these.
    fn uuid(&self, local_rank: usize) -> Json {
        self.0[local_rank % self.0.len()]["uuid"].clone()
    }
}

/// Learns which cards the job's other ranks have, and gives the command that makes this process its rank.
fn command_in(job: Job, gpus: &Gpus, timeout: Duration) -> Result<Command> {
    let Job { rank, count, local_rank, host, ports, name } = job;
    let rendezvous = Rendezvous { host, ports, job: name, ranks: count, timeout };
    let uuids = rendezvous.all_gather("cards", rank, gpus.uuid(local_rank))?;
    Process { rank, device: gpus.device(local_rank), rendezvous }.command(&uuids)
}

/// Waits for rank 0 and for those that work on, and gives the first other rank that failed.
fn watch(ranks: &mut [Child]) -> std::io::Result<(Option<ExitStatus>, Option<usize>)> {
    let (mut failed, mut since) = (None, None::<Instant>);
    loop {
        let ends = ranks.iter_mut().map(Child::try_wait).collect::<std::io::Result<Vec<_>>>()?;
        failed = failed.or((1..ends.len()).find(|rank| ends[*rank].is_some_and(|end| !end.success())));
        WHILE_SUPERVISING.get().filter(|_| ends[0].is_none()).inspect(|hook| hook(&ranks[0]));
        let over = ends[0].is_some() || failed.is_some();
        if ends.iter().all(Option::is_some) || (over && since.get_or_insert_with(Instant::now).elapsed() > GRACE) {
            return Ok((ends[0], failed));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A free port on this machine, for the ranks that this process starts.
fn local_rendezvous(ranks: usize, timeout: Duration) -> Result<Rendezvous> {
    let free = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr()).map_err(cannot_start)?;
    let (ports, job) = (free.port()..=free.port(), format!("process {}", std::process::id()));
    Ok(Rendezvous { host: None, ports, job, ranks, timeout })
}

/// Starts a process for each rank, waits for them, and returns the exit code.
fn supervise(count: usize, gpus: &Gpus, timeout: Duration) -> Result<i32> {
    let rendezvous = local_rendezvous(count, timeout)?;
    let (uuids, mut ranks) = ((0..count).map(|rank| gpus.uuid(rank)).collect::<Vec<_>>(), Vec::new());
    let outcome = (0..count).try_for_each(|rank| {
        let process = Process { rank, device: gpus.device(rank), rendezvous: rendezvous.clone() };
        let mut command = process.command(&uuids)?;
        if rank > 0 {
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        }
        command.spawn().map(|child| ranks.push(child)).map_err(cannot_start)
    });
    let outcome = outcome.and_then(|()| watch(&mut ranks).map_err(cannot_start));
    let end = |mut rank: Child| rank.kill().and_then(|()| rank.wait_with_output());
    let outputs = ranks.into_iter().map(end).collect::<std::io::Result<Vec<_>>>().map_err(cannot_start)?;
    let (leader, failed) = outcome?;
    // Otherwise rank 0 has said what went wrong.
    if let Some(rank) = failed.filter(|_| leader.is_none_or(|end| end.code() == Some(ABANDONED.into()))) {
        let said = String::from_utf8_lossy(&outputs[rank].stderr);
        let _ = writeln!(std::io::stderr(), "rank {rank} ended first, with {}. {}", outputs[rank].status, said.trim());
    }
    Ok(leader.and_then(|end| end.code()).unwrap_or(1))
}

/// The option `ranks_timeout`, whose schema is `option`. The runtime refuses a bad value once the ranks have met.
fn timeout_of(settings: &Settings, option: &Json) -> Duration {
    let allowed = |seconds: &f64| (option["min"].as_f64()..=option["max"].as_f64()).contains(&Some(*seconds));
    let given = settings.get("ranks_timeout").and_then(|value| value.as_f64()).filter(allowed);
    Duration::from_secs_f64(given.or(option["default"].as_f64()).unwrap_or_default())
}

/// Calls `work` as each of `count` ranks, or as this rank of the job that a launcher started. On CUDA it returns only in the
/// processes that are ranks. Of `settings` it reads `ranks_timeout`, and `alone`, with which there is only rank 0.
pub fn on_ranks<E: From<Error> + Send>(
    count: Option<usize>,
    device: Option<&str>,
    settings: &Settings,
    work: impl Fn(&Rank) -> std::result::Result<(), E> + Sync,
) -> std::result::Result<(), E> {
    if let Some(process) = std::env::var(VARIABLE).ok().as_deref().and_then(Process::from_variable) {
        return work(&process.join()?);
    }
    let alone = settings.get("alone") == Some(true.into());
    let job = if count == Some(1) || alone { None } else { Job::find(|name| std::env::var(name).ok())? };
    let wanted = count;
    let count = job.as_ref().map(|job| job.count).or(wanted).unwrap_or(1);
    if let Some(wanted) = wanted.filter(|wanted| *wanted != count) {
        return Err(Error::invalid(format!("--ranks is {wanted}, and the job has {count}")).into());
    }
    let only_rank_zero = || work(&Rank(json!({"ranks": count}), Peers::None));
    if count <= 1 || alone {
        return only_rank_zero();
    }
    let schema = probe_plugins()?["runtime_options"].take();
    // The core refuses too many, before any is started.
    if Some(count as u64) > schema["ranks"]["max"].as_u64() {
        return only_rank_zero();
    }
    let timeout = timeout_of(settings, &schema["ranks_timeout"]);
    match (job, Gpus::starting_at(device)?) {
        (_, Some(_)) if cfg!(windows) => {
            let message = "several GPUs need NCCL, which Windows does not have; use one GPU, or Linux".into();
            return Err(Error { code: abi::ERROR_UNSUPPORTED, message }.into());
        }
        (Some(job), Some(gpus)) => return Err(cannot_start(platform::exec(command_in(job, &gpus, timeout)?)).into()),
        (Some(_), None) => {
            let why =
                format!("the job's {count} processes need GPUs to work together; with --ranks 1 each works by itself");
            return Err(Error::invalid(why).into());
        }
        (None, Some(gpus)) => std::process::exit(supervise(count, &gpus, timeout)?),
        (None, None) => {}
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(count);
    let (work, rendezvous) = (&work, Arc::default());
    let rank = |rank: usize| {
        let options = json!({"rank": rank, "ranks": count, "ranks_id": "local", "threads": threads});
        Rank(options, Peers::Threads(Arc::clone(&rendezvous), timeout))
    };
    // The core tells rank 0 of any failure that keeps it from finishing.
    std::thread::scope(|scope| {
        (1..count).map(rank).for_each(|rank| drop(scope.spawn(move || work(&rank))));
        work(&rank(0))
    })
}
