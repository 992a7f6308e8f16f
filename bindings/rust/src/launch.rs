//! Running a program as several ranks: threads on the CPU, and processes on CUDA. NCCL takes its settings from the
//! environment, so each process is this program started again with them.

use crate::job::Job;
use crate::{Error, Result, abi, probe, probe_plugins, ranks_id};
use serde_json::{Value as Json, json};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// Holds the options of a process that is a rank.
const VARIABLE: &str = "RILLET_RANK";
/// That of a rank that stopped because another did.
const ABANDONED: u8 = 3;
/// How long ranks get to end by themselves once one has failed.
const GRACE: Duration = Duration::from_secs(5);

/// The runtime's options that make it one rank. The default is the only one.
#[derive(Default)]
pub struct Rank(Json);

impl Rank {
    /// Whether it is the one that writes the results.
    pub fn leads(&self) -> bool {
        self.index() == 0
    }

    pub fn index(&self) -> u64 {
        self.0["rank"].as_u64().unwrap_or(0)
    }

    pub fn apply(&self, options: &mut Json) {
        self.0.as_object().into_iter().flatten().for_each(|(name, value)| options[name] = value.clone());
    }
}

/// For a program that ends in an error.
pub fn exit_code(error: Option<&Error>) -> u8 {
    if error.is_some_and(|error| error.code == abi::ERROR_RANKS) { ABANDONED } else { 1 }
}

fn cannot_start(error: std::io::Error) -> Error {
    Error { code: abi::ERROR_RANKS, message: format!("cannot start the ranks: {error}") }
}

/// This program again, as one rank of a job that has `gpus` on this machine, from `first` on.
fn command(job: &Job, [first, gpus]: [usize; 2]) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe().map_err(cannot_start)?);
    let options =
        json!({"rank": job.rank, "ranks": job.count, "device": format!("cuda:{}", (first + job.local_rank) % gpus)});
    command.args(std::env::args_os().skip(1)).env(VARIABLE, options.to_string()).env("NCCL_COMM_ID", &job.address);
    if job.is_local && job.count > gpus {
        if job.rank == 0 {
            let _ = writeln!(
                std::io::stderr(),
                "warning: {} ranks share {gpus} GPUs, which is slow and serves only to test",
                job.count
            );
        }
        // NCCL refuses two ranks on one card of one host.
        command
            .env("NCCL_HOSTID", format!("rank-{}", job.rank))
            .env("NCCL_SOCKET_IFNAME", "lo")
            .env("NCCL_IB_DISABLE", "1");
    }
    Ok(command)
}

/// Waits for rank 0 and for those that work on, and gives the first other rank that failed.
fn watch(ranks: &mut [Child]) -> std::io::Result<(Option<ExitStatus>, Option<usize>)> {
    let (mut failed, mut since) = (None, None::<Instant>);
    loop {
        let ends = ranks.iter_mut().map(Child::try_wait).collect::<std::io::Result<Vec<_>>>()?;
        failed = failed.or((1..ends.len()).find(|rank| ends[*rank].is_some_and(|end| !end.success())));
        let over = ends[0].is_some() || failed.is_some();
        if ends.iter().all(Option::is_some) || (over && since.get_or_insert_with(Instant::now).elapsed() > GRACE) {
            return Ok((ends[0], failed));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Gives the exit code.
fn supervise(count: usize, gpus: [usize; 2]) -> Result<i32> {
    let free =
        std::net::TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr()).map_err(cannot_start)?;
    let mut ranks = Vec::new();
    let outcome = (0..count).try_for_each(|rank| {
        let mut command =
            command(&Job { rank, count, local_rank: rank, is_local: true, address: free.to_string() }, gpus)?;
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

/// The first GPU that is wanted and how many there are; none for the CPU.
fn gpus_of(device: Option<&str>) -> Result<Option<[usize; 2]>> {
    if device == Some("cpu") {
        return Ok(None);
    }
    let probe = probe()?;
    let gpus = probe["gpus"].as_array().map_or(&[][..], Vec::as_slice);
    let named = |gpu: &Json| {
        device.is_none_or(|name| {
            ["auto", "cuda"].contains(&name)
                || gpu["device"] == name
                || gpu["uuid"].as_str() == name.strip_prefix("cuda:")
        })
    };
    // With a device that is not there, each rank says so.
    Ok(gpus.iter().position(named).map(|first| [first, gpus.len()]))
}

/// Calls `work` as each of `count` ranks, or as this rank of the job that a launcher started. On CUDA it returns only in the
/// processes that are ranks. With `alone`, there is only rank 0.
pub fn on_ranks<E: From<Error> + Send>(
    count: Option<usize>,
    device: Option<&str>,
    alone: bool,
    work: impl Fn(&Rank) -> std::result::Result<(), E> + Sync,
) -> std::result::Result<(), E> {
    if let Some(mut options) =
        std::env::var(VARIABLE).ok().and_then(|text| serde_json::from_str::<Json>(&text).ok()).filter(Json::is_object)
    {
        options["ranks_id"] = ranks_id()?.into();
        return work(&Rank(options));
    }
    let job = if count == Some(1) || alone { None } else { Job::find(|name| std::env::var(name).ok())? };
    if let Some(job) = job {
        let (ranks, refuse) = (job.count, |why: String| Err(Error::invalid(why).into()));
        return match (count.filter(|count| *count != ranks), gpus_of(device)?) {
            (Some(count), _) => refuse(format!("--ranks is {count}, and the job has {ranks}")),
            (None, None) => refuse(format!(
                "the job's {ranks} processes need GPUs to work together; with --ranks 1 each works by itself"
            )),
            (None, Some(gpus)) => Err(cannot_start(command(&job, gpus)?.exec()).into()),
        };
    }
    let count = count.unwrap_or(1);
    // The core refuses too many, before any is started.
    let too_many = || Result::Ok(Some(count as u64) > probe_plugins()?["runtime_options"]["ranks"]["max"].as_u64());
    if count <= 1 || alone || too_many()? {
        return work(&Rank(json!({"ranks": count})));
    }
    if let Some(gpus) = gpus_of(device)? {
        std::process::exit(supervise(count, gpus)?);
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(count);
    let (work, rank) =
        (&work, |rank: usize| Rank(json!({"rank": rank, "ranks": count, "ranks_id": "local", "threads": threads})));
    // The core tells rank 0 of any failure that keeps it from finishing.
    std::thread::scope(|scope| {
        (1..count).map(rank).for_each(|rank| drop(scope.spawn(move || work(&rank))));
        work(&rank(0))
    })
}
