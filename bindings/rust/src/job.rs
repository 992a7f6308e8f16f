//! What `torchrun`, `mpirun` and `srun` tell the processes that they start.

use crate::{Error, Result};

/// The one after `torchrun`'s usual port.
const USUAL_PORT: usize = 29501;

/// Each launcher's variables for the rank, the number of ranks, the rank on this machine and the number there.
const LAUNCHERS: [[&str; 4]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""],
];

#[derive(Debug, PartialEq)]
pub struct Job {
    pub rank: usize,
    pub count: usize,
    pub local_rank: usize,
    /// Whether every rank is known to be on this machine.
    pub is_local: bool,
    /// Where rank 0 listens, as NCCL takes it.
    pub address: String,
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

impl Job {
    /// None unless the variables are those of one of several ranks.
    pub fn find(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let number = |name: &str| {
            let parse = |text: String| {
                text.trim()
                    .parse::<usize>()
                    .map_err(|_| Error::invalid(format!("{name} is `{text}`, which is not a number")))
            };
            variable(name).map(parse).transpose()
        };
        let Some(names) = LAUNCHERS.iter().find(|names| names[..2].iter().all(|name| variable(name).is_some())) else {
            return Ok(None);
        };
        let [rank, count, local_rank, local_count] = names.map(number);
        let (Some(rank), Some(count @ 2..)) = (rank?, count?) else { return Ok(None) };
        let (is_local, port) =
            (local_count? == Some(count), number("MASTER_PORT")?.map_or(USUAL_PORT, |port| port + 1));
        let host = variable("MASTER_ADDR")
            .or(variable("SLURM_STEP_NODELIST").as_deref().map(first_host))
            .or(is_local.then(|| "127.0.0.1".into()));
        let address =
            variable("NCCL_COMM_ID").or(
                host.map(|host| if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
            );
        let address =
            address.ok_or_else(|| Error::invalid("the job may span machines, so set MASTER_ADDR to that of rank 0"))?;
        Ok(Some(Self { rank, count, local_rank: local_rank?.unwrap_or(rank), is_local, address }))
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
        let job = |local_rank, is_local, address: &str| {
            Some(Job { rank: 5, count: 8, local_rank, is_local, address: address.into() })
        };
        let torchrun = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=900 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";
        assert_eq!(find(torchrun).unwrap(), job(1, false, "a:901"));
        let mpirun =
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=5 OMPI_COMM_WORLD_LOCAL_SIZE=8";
        assert_eq!(find(mpirun).unwrap(), job(5, true, "127.0.0.1:29501"));
        let srun = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[07-09,12]b,other";
        assert_eq!(find(srun).unwrap(), job(1, false, "gpu07b:29501"));
        assert_eq!(find("PMI_RANK=5 PMI_SIZE=8 NCCL_COMM_ID=b:1").unwrap(), job(5, false, "b:1"));
    }

    #[test]
    fn one_task_is_no_job_and_a_doubtful_one_is_refused() {
        assert_eq!(
            ["", "RANK=0 WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_NTASKS=4"].map(|text| find(text).unwrap()),
            [None, None, None]
        );
        assert!(find("PMI_RANK=1 PMI_SIZE=2").unwrap_err().message.contains("MASTER_ADDR"));
        assert!(find("RANK=x WORLD_SIZE=2").unwrap_err().message.contains("RANK is `x`"));
    }
}
