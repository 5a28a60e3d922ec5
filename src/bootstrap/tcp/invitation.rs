//! Meeting at a root whose address and secret a launcher passes on.

use std::time::{Duration, Instant};

use super::listener::RankListener;
use super::member::Member;
use super::root::Root;
use super::{Job, Role, dial};
use crate::bootstrap::{Opened, Place};
use crate::error::{Context, SetupError};
use crate::settings::Settings;
use crate::sys::random;
use crate::wireup::Callers;

const SECRET_BYTES: usize = 32;

/// Rank 0's listener, and what the other ranks need in order to call it.
pub struct Invitation {
    listener: RankListener,
    /// A new secret, and then the listener's address.
    pub bytes: Vec<u8>,
}

/// The launcher's barrier has shown that every rank is running, so one that does not call soon
/// cannot. Time must be left to start without the tree.
fn job<'a>(place: Place, secret: &'a [u8], settings: &'a Settings) -> Job<'a> {
    let ample = Duration::from_secs(5) + Duration::from_millis(10) * place.size;
    Job { place, secret, settings, time_to_join: ample.min(settings.timeout / 2) }
}

impl Invitation {
    /// Starts listening. A job that is not `spread` over hosts needs no port.
    pub fn new(place: Place, is_spread: bool, settings: &Settings) -> Result<Self, SetupError> {
        let secret: [u8; SECRET_BYTES] = random::bytes().cannot("get random bytes")?;
        let callers = if is_spread { Callers::Anywhere } else { Callers::None };
        let (listener, address) =
            RankListener::on_free_port(&job(place, &secret, settings), callers, None)?;
        Ok(Self { listener, bytes: [&secret[..], &address].concat() })
    }

    /// Waits until every other rank has accepted it.
    pub fn assemble(self, place: Place, settings: &Settings) -> Opened {
        let job = job(place, &self.bytes[..SECRET_BYTES], settings);
        let root = Root::assemble(&job, self.listener, Instant::now() + job.time_to_join)?;
        Ok(job.exchange(Role::Root(root)))
    }
}

/// Joins the root whose [`Invitation`] has these `bytes`, and waits until every other rank has.
pub fn accept(bytes: &[u8], place: Place, settings: &Settings) -> Opened {
    let parts = bytes.split_at_checked(SECRET_BYTES);
    let (secret, address) = parts.ok_or_else(|| SetupError::new("rank 0 does not listen"))?;
    let job = job(place, secret, settings);
    let member = Member::join(&job, |deadline| dial::inviting_root(&job, address, deadline))?;
    Ok(job.exchange(Role::Member(member.into())))
}
