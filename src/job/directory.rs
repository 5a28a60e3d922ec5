//! How to reach each rank, and how to know it when it calls.

use std::ffi::CStr;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::secret::Secret;
use crate::settings::TransportKind::{Fabric, Verbs};
use crate::sys::listener::Listener;
use crate::sys::stream::Traffic;
use crate::transport::Selection;
use crate::wireup::{
    Address, Admission, Authenticated, Credentials, Network, Notice, Plan, Role, Target, Wireup,
};
use crate::{Rank, log};

/// A rank that is dropped for being slow calls again, so strangers need little room.
const ADMISSION: Admission =
    Admission { most: 128, grace: Duration::ZERO, stay: Duration::from_secs(3), declines: true };

/// What start-up has found out about the job.
#[derive(Clone)]
pub struct Directory {
    pub rank: Rank,
    pub secret: Secret,
    /// By rank.
    pub addresses: Box<[Address]>,
    pub network: Network,
    pub transports: Selection,
    pub timeout: Duration,
}

impl Directory {
    /// They name the rank that listens, so another rank that answers at its address fails the
    /// greeting.
    fn credentials(&self, listener: Rank) -> Credentials {
        let purpose: [&[u8]; 2] = [b"rank", &listener.to_le_bytes()];
        Credentials::new(Some(&self.secret), &purpose, &self.rank.to_le_bytes())
    }

    fn plan(&self, peer: Rank) -> Plan {
        let address = &self.addresses[peer as usize];
        Plan {
            transports: self
                .transports
                .iter()
                .filter(|it| address.has(it.kind()))
                .cloned()
                .collect(),
            timeout: self.timeout,
            trial: self.timeout,
            unix_name: address.unix_name(),
            role: Role::Rank { has_priority: self.rank < peer },
        }
    }

    pub fn listen(&self, sockets: Vec<Listener>, wireup: &mut Wireup) -> io::Result<()> {
        wireup.listen(sockets, self.credentials(self.rank), ADMISSION).map(drop)
    }

    pub fn dial(&self, peer: Rank, wireup: &mut Wireup) {
        let address = &self.addresses[peer as usize];
        let target = Target {
            routes: self.network.routes(address),
            unix_name: address.unix_name(),
            credentials: self.credentials(peer),
            traffic: Traffic::Control,
            silence: Some(self.timeout),
        };
        wireup.connect(peer, (target, address.is_near), self.plan(peer));
    }

    pub fn admit(&self, caller: &Authenticated) -> Option<(Rank, Plan)> {
        let peer = Rank::from_le_bytes(caller.introduction[..].try_into().ok()?);
        (peer != self.rank && (peer as usize) < self.addresses.len())
            .then(|| (peer, self.plan(peer)))
    }

    /// Why `peer` is reached by that `transport`. It `is_local` if its Unix socket has answered.
    pub fn reason_for(&self, peer: Rank, transport: &CStr, is_local: bool) -> &'static CStr {
        log!(Debug, "reaching rank {peer} by {}", transport.to_string_lossy());
        let address = &self.addresses[peer as usize];
        self.transports.reason_for(transport, |kind| address.has(kind), is_local || address.is_near)
    }
}

pub fn log_notice(notice: Notice) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    /// A port that is cut off fails for every peer, and a few of those show the pattern.
    const MOST_NAMED: u64 = 3;
    static FAILED_PATHS: AtomicU64 = AtomicU64::new(0);
    match notice {
        Notice::Rejected { why, .. } => log!(Debug, "dropped a connection: {why}"),
        Notice::Shortage { cause, .. } => log!(Info, "other ranks must wait to connect: {cause}"),
        Notice::Unanswered { peer, address } => log!(
            Warn,
            "{address} has accepted a connection for rank {peer}, and has not answered within \
             PHOTON_TIMEOUT: that rank is stopped, or another program has the port"
        ),
        Notice::Unreachable { peer, account } => {
            log!(Warn, "no address of rank {peer} leads to it{account}");
        }
        Notice::TransportFailed { peer, kind, path, has_next: true, why } => {
            let path = path.map(|path| format!(" {path}")).unwrap_or_default();
            log!(Info, "{kind} cannot reach rank {peer}{path}, and tries another port: {why}");
        }
        Notice::TransportFailed { peer, kind, path: Some(path), why, .. } => {
            let failure = format!("{kind} cannot reach rank {peer} {path}: {why}");
            match FAILED_PATHS.fetch_add(1, Relaxed) + 1 {
                ..MOST_NAMED => log!(Warn, "{failure}"),
                MOST_NAMED => log!(Warn, "{failure}; PHOTON_LOG=info shows any others"),
                _ => log!(Info, "{failure}"),
            }
        }
        Notice::Replaced { peer, failure, transport, now } => {
            let now = format!("{} {now}", transport.to_string_lossy());
            match failure {
                Some((why, path)) => log!(
                    Warn,
                    "the connection to rank {peer} {} failed, and has been made again by {} with \
                     nothing lost: {why}",
                    path.unwrap_or_default(),
                    now.trim_end()
                ),
                None => log!(Info, "rank {peer} has had the connection made again, by {now}"),
            }
        }
        // A pair learns this only when it connects, so rank 0 cannot say it for the job.
        Notice::TransportFailed {
            peer, kind: kind @ (Verbs | Fabric), path: None, why, ..
        } if !HAS_WARNED.swap(true, Relaxed) => {
            log!(
                Warn,
                "{kind} does not reach rank {peer}: {why}; PHOTON_LOG=info shows any others"
            );
        }
        Notice::TransportFailed { peer, kind, path: None, why, .. } => {
            log!(Info, "{kind} does not reach rank {peer}: {why}");
        }
    }
}
