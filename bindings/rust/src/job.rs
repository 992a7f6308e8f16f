//! What `torchrun`, `mpirun` and `srun` tell the processes that they start.

use crate::{Error, Result};
use std::ops::RangeInclusive;

/// `torchrun`'s usual `MASTER_PORT`. The launcher may hold that port itself, so the ranks meet from the next one on.
const USUAL_MASTER_PORT: u16 = 29500;
/// How many ports rank 0 may try, and so how many jobs can be starting on one machine at a time.
const PORTS: u16 = 16;

/// The names of a launcher's variables.
struct Launcher {
    rank: &'static str,
    count: &'static str,
    local_rank: &'static str,
    /// The number of ranks on this machine.
    local_count: &'static str,
    /// The variables that are equal on all ranks of a job, and differ between jobs.
    job: &'static [&'static str],
}

/// A launcher comes before those that it may be started by.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        count: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_count: "LOCAL_WORLD_SIZE",
        job: &["TORCHELASTIC_RUN_ID"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        count: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_count: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    Launcher {
        rank: "PMI_RANK",
        count: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_count: "MPI_LOCALNRANKS",
        job: &["PMI_JOBID"],
    },
    Launcher {
        rank: "SLURM_PROCID",
        count: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        // Over several machines it is a list, such as `4(x2)`.
        local_count: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

#[derive(Debug, PartialEq)]
pub struct Job {
    pub rank: usize,
    pub count: usize,
    pub local_rank: usize,
    /// Rank 0's host; none when every rank is known to be on this machine.
    pub host: Option<String>,
    /// Rank 0 listens at the first that is free.
    pub ports: RangeInclusive<u16>,
    /// Tells this job from others whose rank 0 is on the same machine.
    pub name: String,
}

/// The first of a list such as `gpu[07-09,12],login`.
fn first_host(list: &str) -> String {
    let end = list.find([',', '[']).unwrap_or(list.len());
    match list[end..].strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((numbers, rest)) => {
            format!("{}{}{}", &list[..end], numbers.split(['-', ',']).next().unwrap_or_default(), first_host(rest))
        }
        None => list[..end].to_owned(),
    }
}

/// MPICH and Intel MPI put no name of the job in the environment, but its ranks on one machine descend from one process.
fn hydra_proxy() -> Option<u32> {
    let parent = |process: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(crate::platform::parent_process(), parent).find(|process| {
        std::fs::read_to_string(format!("/proc/{process}/comm")).is_ok_and(|name| name.trim() == "hydra_pmi_proxy")
    })
}

/// `HOST:PORT`, where an IPv6 address is in brackets.
fn host_and_port(address: &str) -> Result<(String, u16)> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host.to_owned(), port.parse().ok()?)));
    parts
        .filter(|(host, port)| !host.is_empty() && *port > 0)
        .ok_or_else(|| Error::invalid(format!("NCCL_COMM_ID is `{address}`, which is not HOST:PORT")))
}

impl Job {
    /// None unless the variables are those of one of several ranks.
    pub fn find(environment: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let variable =
            |name: &str| environment(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        let number = |name: &str| {
            let parse = |text: String| {
                text.parse::<usize>().map_err(|_| Error::invalid(format!("{name} is `{text}`, which is not a number")))
            };
            variable(name).map(parse).transpose()
        };
        let is_present = |launcher: &&Launcher| variable(launcher.rank).and(variable(launcher.count)).is_some();
        let Some(launcher) = LAUNCHERS.iter().find(is_present) else { return Ok(None) };
        let (Some(rank), Some(count @ 2..)) = (number(launcher.rank)?, number(launcher.count)?) else {
            return Ok(None);
        };
        if rank >= count {
            let Launcher { rank: own, count: all, .. } = launcher;
            return Err(Error::invalid(format!("{own} is {rank}, and must be below {all}, which is {count}")));
        }

        // A script may copy a launcher's rank and count to RANK and WORLD_SIZE. That launcher's other variables still hold.
        let is_count = |name: &str| variable(name) == Some(count.to_string());
        let launchers = || LAUNCHERS.iter().filter(|launcher| is_count(launcher.count));
        let local_rank = launchers().find_map(|launcher| number(launcher.local_rank).transpose()).transpose()?;
        let is_local = launchers().any(|launcher| is_count(launcher.local_count));
        let ids = |launcher: &Launcher| launcher.job.iter().filter_map(|name| variable(name)).collect::<Vec<_>>();
        let id = launchers().map(ids).find(|ids| !ids.is_empty()).map(|ids| ids.join("."));
        let id = id.or_else(|| is_local.then(hydra_proxy)?.map(|process| format!("hydra {process}")));

        let (host, port) = match variable("NCCL_COMM_ID") {
            Some(address) => host_and_port(&address).map(|(host, port)| (Some(host), port))?,
            None => {
                let master_port = number("MASTER_PORT")?.map_or(Ok(USUAL_MASTER_PORT), |port| {
                    u16::try_from(port).map_err(|_| Error::invalid(format!("MASTER_PORT is {port}, which is no port")))
                })?;
                let host = variable("MASTER_ADDR").or(variable("SLURM_STEP_NODELIST").as_deref().map(first_host));
                (host, master_port.checked_add(1).unwrap_or(USUAL_MASTER_PORT + 1))
            }
        };
        if host.is_none() && !is_local {
            return Err(Error::invalid("the job may span machines, so set MASTER_ADDR to that of rank 0"));
        }
        Ok(Some(Self {
            rank,
            count,
            local_rank: local_rank.unwrap_or(rank),
            host: host.filter(|_| !is_local).map(|host| host.trim_matches(['[', ']']).to_owned()),
            ports: port..=port.saturating_add(PORTS - 1),
            // Jobs whose ranges of ports overlap may differ in nothing else.
            name: format!("{}:{port}", id.as_deref().unwrap_or("unnamed")),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(variables: &str) -> Result<Option<Job>> {
        Job::find(|name| {
            variables.split(' ').find_map(|pair| pair.strip_prefix(&format!("{name}="))).map(str::to_owned)
        })
    }

    #[test]
    fn reads_each_launcher() {
        let job = |local_rank, host: Option<&str>, port: u16, id: &str| {
            let (host, name) = (host.map(str::to_owned), format!("{id}:{port}"));
            Some(Job { rank: 5, count: 8, local_rank, host, ports: port..=port + 15, name })
        };
        let torchrun =
            "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=900 TORCHELASTIC_RUN_ID=x";
        let around_torchrun = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_JOB_ID=7";
        assert_eq!(find(&format!("{torchrun} {around_torchrun}")).unwrap(), job(1, Some("a"), 901, "x"));
        let mpirun =
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=5 OMPI_COMM_WORLD_LOCAL_SIZE=8";
        assert_eq!(find(&format!("{mpirun} PMIX_NAMESPACE=n@1")).unwrap(), job(5, None, 29501, "n@1"));
        let srun = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[07-09,12]b,other SLURM_JOB_ID=7 SLURM_STEP_ID=2";
        for more in ["SLURM_STEP_TASKS_PER_NODE=4(x2)", "RANK=5 WORLD_SIZE=8 MASTER_ADDR=", "PMI_RANK=5 PMI_SIZE=8"] {
            assert_eq!(find(&format!("{srun} {more}")).unwrap(), job(1, Some("gpu07b"), 29501, "7.2"), "{more}");
        }
        assert_eq!(find(&format!("{srun} SLURM_STEP_TASKS_PER_NODE=8")).unwrap(), job(1, None, 29501, "7.2"));
        assert_eq!(find("PMI_RANK=5 PMI_SIZE=8 NCCL_COMM_ID=b:1").unwrap(), job(5, Some("b"), 1, "unnamed"));
        assert_eq!(find("PMI_RANK=5 PMI_SIZE=8 NCCL_COMM_ID=[::2]:9").unwrap(), job(5, Some("::2"), 9, "unnamed"));
    }

    #[test]
    fn one_task_is_no_job_and_a_doubtful_one_is_refused() {
        assert_eq!(
            ["", "RANK=0 WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_NTASKS=4"].map(|text| find(text).unwrap()),
            [None, None, None]
        );
        for (variables, cause) in [
            ("PMI_RANK=1 PMI_SIZE=2", "set MASTER_ADDR"),
            ("RANK=x WORLD_SIZE=2", "RANK is `x`"),
            ("RANK=2 WORLD_SIZE=2", "RANK is 2, and must be below WORLD_SIZE"),
            ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=65536", "MASTER_PORT is 65536"),
            ("RANK=1 WORLD_SIZE=2 NCCL_COMM_ID=a", "NCCL_COMM_ID is `a`"),
        ] {
            assert!(find(variables).unwrap_err().message.contains(cause), "{variables}");
        }
    }
}
