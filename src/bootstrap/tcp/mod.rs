//! `PHOTON_EXCH_TCP`: a star of connections with rank 0, the root, at its centre.
//!
//! Every other rank, a member, connects to the root and the two prove the job's secret to each
//! other. Once all are in, the root stops listening and only then lets them start, so a rank that
//! races ahead to a second `photon_init` cannot reach the listener of the first. From then on the
//! root answers each round either with everyone's bytes or with the reason why the job has failed.

mod addresses;
mod connection;
mod listener;
mod member;
mod root;
#[cfg(test)]
mod tests;
pub(super) mod wire;

use std::net::IpAddr;
use std::time::Duration;

use super::{Exchange, Place, within};
use crate::error::SetupError;
use crate::secret::Secret;
use crate::settings::{HostAndPort, Settings};
use crate::sys::interfaces::Filter;

/// What a rank needs to know to meet the others.
struct Job<'a> {
    place: Place,
    root: &'a HostAndPort,
    secret: Secret,
    interfaces: &'a Filter,
    timeout: Duration,
}

enum Role {
    Alone,
    Root(root::Root),
    Member(member::Member),
}

struct TcpExchange {
    place: Place,
    secret: Vec<u8>,
    /// The first failure is final, since it may have left a message half sent.
    role: Result<Role, SetupError>,
}

pub(super) fn open(
    claimed: Option<Place>,
    settings: &Settings,
) -> Result<Box<dyn Exchange>, SetupError> {
    let place = find_place(claimed, settings)?;
    let secret = settings.secret.as_ref().map(|secret| secret.0.as_bytes());
    let role = if place.size == 1 {
        Role::Alone
    } else {
        let unset = |name| {
            SetupError(format!(
                "a job of {} ranks needs {name} for PHOTON_EXCH_TCP: set it, or start the \
                 program with photon-run, mpirun or srun",
                place.size
            ))
        };
        let job = Job {
            place,
            root: settings.root.as_ref().ok_or_else(|| unset("PHOTON_ROOT"))?,
            secret: Secret::new(secret.ok_or_else(|| unset("PHOTON_SECRET"))?),
            interfaces: &settings.tcp_interfaces,
            timeout: settings.timeout,
        };
        match place.rank {
            0 => Role::Root(root::Root::assemble(&job)?),
            _ => Role::Member(member::Member::join(&job)?),
        }
    };
    Ok(Box::new(TcpExchange { place, secret: secret.unwrap_or_default().to_vec(), role: Ok(role) }))
}

/// The rank and size from the config, or else from the environment, or else those of a job of one.
fn find_place(claimed: Option<Place>, settings: &Settings) -> Result<Place, SetupError> {
    let (Place { rank, size }, source) = match (claimed, settings.rank, settings.size) {
        (Some(place), ..) => (place, "the config's address and nproc"),
        (None, Some(rank), Some(size)) => (Place { rank, size }, "PHOTON_RANK and PHOTON_SIZE"),
        (None, None, None) if settings.root.is_none() => return Ok(Place { rank: 0, size: 1 }),
        (None, ..) => {
            return Err(SetupError::new(
                "PHOTON_EXCH_TCP needs both PHOTON_RANK and PHOTON_SIZE when the config's nproc is 0",
            ));
        }
    };
    if rank < size {
        Ok(Place { rank, size })
    } else {
        Err(SetupError(format!(
            "{source} ask for rank {rank} in a job of {size}, but ranks count from 0"
        )))
    }
}

impl Exchange for TcpExchange {
    fn place(&self) -> Place {
        self.place
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        let all = match &mut self.role {
            Ok(Role::Alone) => Ok(mine.to_vec()),
            Ok(Role::Root(root)) => root.allgather(mine),
            Ok(Role::Member(member)) => member.allgather(mine),
            Err(error) => Err(error.clone()),
        };
        all.inspect_err(|error| self.role = Err(error.clone()))
    }

    fn secret(&self) -> &[u8] {
        &self.secret
    }

    fn local_address(&self) -> Option<IpAddr> {
        match &self.role {
            Ok(Role::Root(root)) => root.local_address(),
            Ok(Role::Member(member)) => member.local_address(),
            Ok(Role::Alone) | Err(_) => None,
        }
    }
}
