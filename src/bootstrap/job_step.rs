//! Recognising a job step of several ranks whose launcher offers no way to reach them.
//!
//! Without this each of its processes would run as a job of one, and seem to succeed. Variables
//! that describe only an allocation, such as `SLURM_NTASKS` or `PBS_NP`, are not evidence: a batch
//! script may well run a single process.

use std::{env, process};

use crate::error::SetupError;

/// A variable, and the largest value that it has in a step of one process: 1 for a size, and
/// otherwise the number of the first rank.
type Sign = (&'static str, u64);

const SLURM: [Sign; 2] = [("SLURM_STEP_NUM_TASKS", 1), ("SLURM_PROCID", 0)];

/// These names are so plain that one alone means nothing.
const TORCHRUN: [Sign; 2] = [("WORLD_SIZE", 1), ("RANK", 0)];

const OTHERS: [Sign; 17] = [
    // Cray's PMI, and Hydra
    ("PMI_SIZE", 1),
    ("PMI_RANK", 0),
    ("PMIX_RANK", 0),
    // Cray's mpiexec and aprun
    ("PALS_LOCAL_SIZE", 1),
    ("PALS_RANKID", 0),
    ("ALPS_APP_PE", 0),
    ("OMPI_COMM_WORLD_SIZE", 1),
    ("OMPI_COMM_WORLD_RANK", 0),
    ("MV2_COMM_WORLD_SIZE", 1),
    ("MV2_COMM_WORLD_RANK", 0),
    ("FLUX_JOB_SIZE", 1),
    ("FLUX_TASK_RANK", 0),
    // LSF's jsrun and blaunch
    ("JSM_NAMESPACE_SIZE", 1),
    ("JSM_NAMESPACE_RANK", 0),
    ("LSF_PM_TASKID", 1),
    // pbsdsh
    ("PBS_VNODENUM", 0),
    ("PBS_NODENUM", 0),
];

/// Fails if the environment shows that this process is one of several ranks.
pub fn check_alone() -> Result<(), SetupError> {
    let evidence = evidence(|name| env::var(name).ok()?.trim().parse().ok());
    if evidence.is_empty() {
        return Ok(());
    }
    Err(SetupError(format!(
        "this process is one of several ranks ({}), but its launcher offers no way to reach the \
         others (PHOTON_ROOT, PMI_FD, PMI_PORT or PMIX_NAMESPACE): use srun --mpi=pmi2 or \
         --mpi=pmix, call MPI_Init first, or set PHOTON_ROOT, PHOTON_SECRET, PHOTON_RANK and \
         PHOTON_SIZE. For a job of one, set PHOTON_RANK=0 PHOTON_SIZE=1",
        evidence.join(", ")
    )))
}

/// Each variable that shows several ranks, with its value.
fn evidence(number: impl Fn(&str) -> Option<u64>) -> Vec<String> {
    // `srun --pty` gives its first task a terminal, for a shell in which the user runs commands.
    let is_typed_command = number("SLURM_PTY_PORT").is_some()
        && number("SLURM_PROCID") == Some(0)
        && number("SLURM_TASK_PID") != Some(process::id().into());
    let slurm = SLURM.iter().filter(|_| !is_typed_command);
    let torchrun = TORCHRUN.iter().filter(|_| TORCHRUN.iter().all(|it| number(it.0).is_some()));
    let shown = |&(name, most): &Sign| {
        number(name).filter(|&value| value > most).map(|value| format!("{name}={value}"))
    };
    OTHERS.iter().chain(slurm).chain(torchrun).filter_map(shown).collect()
}
