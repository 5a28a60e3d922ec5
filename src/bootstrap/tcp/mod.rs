//! The exchange over sockets: a tree of connections with rank 0 at its root.
//!
//! Every other rank, a member, calls the root, which `PHOTON_ROOT` names or an [`Invitation`]
//! describes, and the two prove a secret to each other. The root gives the member a parent, and
//! hangs up unless it is that parent itself. Once all are in, the root stops listening and only then
//! lets them start, so a rank that races ahead to a second `photon_init` cannot reach the listener
//! of the first. From then on the root answers each round either with everyone's bytes or with the
//! reason why the job has failed.

mod addresses;
mod children;
mod connection;
mod dial;
mod invitation;
mod layout;
mod listener;
mod member;
mod root;
#[cfg(test)]
mod tests;
mod wire;

use std::net::IpAddr;
use std::time::{Duration, Instant};

pub(super) use self::invitation::{Invitation, accept};
use self::listener::RankListener;
use self::member::Member;
use self::root::Root;
use super::{Exchange, Opened, Place, within};
use crate::error::SetupError;
use crate::settings::Settings;

/// What a rank needs to know to meet the others.
struct Job<'a> {
    place: Place,
    secret: &'a [u8],
    settings: &'a Settings,
    /// How long the ranks have to find their places in the tree.
    time_to_join: Duration,
}

impl Job<'_> {
    fn within_time_to_join(&self) -> String {
        match self.time_to_join {
            time if time == self.settings.timeout => within(time),
            time => format!("within {:.1} s", time.as_secs_f64()),
        }
    }

    fn exchange(&self, role: Role) -> Box<dyn Exchange> {
        Box::new(TcpExchange { place: self.place, secret: self.secret.to_vec(), role: Ok(role) })
    }
}

enum Role {
    Alone,
    Root(Root),
    Member(Box<Member>),
}

struct TcpExchange {
    place: Place,
    secret: Vec<u8>,
    /// The first failure is final, since it may have left a message half sent.
    role: Result<Role, SetupError>,
}

/// Meets the other ranks at `PHOTON_ROOT`.
pub(super) fn open(claimed: Option<Place>, settings: &Settings) -> Opened {
    let place = find_place(claimed, settings)?;
    let secret = settings.secret.as_ref().map(|secret| secret.0.as_bytes());
    let job =
        Job { place, secret: secret.unwrap_or_default(), settings, time_to_join: settings.timeout };
    if place.size == 1 {
        return Ok(job.exchange(Role::Alone));
    }
    let unset = |name| {
        SetupError(format!(
            "a job of {} ranks needs {name} for PHOTON_EXCH_TCP: set it, or start the program \
             with photon-run, mpirun or srun",
            place.size
        ))
    };
    let name = settings.root.as_ref().ok_or_else(|| unset("PHOTON_ROOT"))?;
    secret.ok_or_else(|| unset("PHOTON_SECRET"))?;
    Ok(job.exchange(if place.rank == 0 {
        let deadline = Instant::now() + job.time_to_join;
        Role::Root(Root::assemble(&job, RankListener::at_name(&job, name, deadline)?, deadline)?)
    } else {
        Role::Member(Member::join(&job, |deadline| dial::named_root(&job, name, deadline))?.into())
    }))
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
