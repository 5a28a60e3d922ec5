//! Meeting through a launcher, at a cost to each rank that does not grow with the job.
//!
//! Rank 0 publishes its address and a secret, and the ranks do the rest over sockets. If some rank
//! cannot get there, the root lets none start, and all go on through the launcher's store. That
//! takes a request for each rank in each round, but lets start-up succeed, or name what is wrong.

use std::env;
use std::net::IpAddr;
use std::time::Duration;

use super::Store;
use crate::bootstrap::tcp::{self, Invitation};
use crate::bootstrap::{Exchange, Place};
use crate::error::SetupError;
use crate::log;
use crate::settings::Settings;

/// How Open MPI, Hydra and Slurm give the number of ranks on this host.
const LOCAL_SIZES: [&str; 3] =
    ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"];

/// The exchange of one start-up.
pub struct Meeting<S> {
    store: S,
    /// A key cannot be written twice, so each has this prefix and the number of its round.
    prefix: String,
    rounds: u32,
    timeout: Duration,
    /// The exchange over sockets, or why there is none.
    tree: Result<Box<dyn Exchange>, SetupError>,
}

impl<S: Store> Meeting<S> {
    /// Collective. The job must not have used the `prefix` before.
    pub fn open(mut store: S, prefix: String, settings: &Settings) -> Result<Self, SetupError> {
        let (place, timeout, name) = (store.place(), settings.timeout, format!("{prefix}-root"));
        let tree = if place.size == 1 {
            tcp::open(Some(place), settings)
        } else if place.rank == 0 {
            let is_all = |name| env::var(name).is_ok_and(|it| it.parse() == Ok(place.size));
            let invitation = Invitation::new(place, !LOCAL_SIZES.into_iter().any(is_all), settings);
            store.publish(&name, Some(invitation.as_ref().map_or(&[], |it| &it.bytes)), timeout)?;
            invitation.and_then(|invitation| {
                invitation.assemble(place, settings).inspect_err(|cause| {
                    log!(Warn, "starting through the launcher alone, which is slower: {cause}");
                })
            })
        } else {
            store.publish(&name, None, timeout)?;
            tcp::accept(&store.read(&name, 0..1, timeout)?.concat(), place, settings)
        };
        if let Err(cause) = &tree {
            log!(Info, "all of start-up goes through the launcher: {cause}");
        }
        Ok(Self { store, prefix, rounds: 0, timeout, tree })
    }

    fn allgather_in_store(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        self.rounds += 1;
        let name = format!("{}-{}", self.prefix, self.rounds);
        self.store.publish(&name, Some(mine), self.timeout)?;
        let all = self.store.read(&name, 0..self.size(), self.timeout)?;
        match all.iter().position(|theirs| theirs.len() != mine.len()) {
            Some(rank) => Err(SetupError(format!("rank {rank} is out of step"))),
            None => Ok(all.concat()),
        }
    }
}

impl<S: Store> Exchange for Meeting<S> {
    fn place(&self) -> Place {
        self.store.place()
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        let cause = match &mut self.tree {
            Ok(tree) => return tree.allgather(mine),
            Err(cause) => cause.clone(),
        };
        // The launcher does not say who is missing, but the tree may have.
        let explain = |error| SetupError(format!("{error}; before that, {cause}"));
        self.allgather_in_store(mine).map_err(explain)
    }

    fn secret(&self) -> &[u8] {
        self.tree.as_ref().map_or(&[], |tree| tree.secret())
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.tree.as_ref().ok()?.local_address()
    }
}
