//! Saying once, for the whole job, why ranks use TCP between hosts although there are adapters.

use crate::bootstrap::{Exchange, text_of};
use crate::error::SetupError;
use crate::settings::TransportKind::{self, Fabric, Verbs};
use crate::sys::host;
use crate::transport::Selection;
use crate::{Rank, log};

bitflags::bitflags! {
    /// What has come of a rank's search for an adapter.
    #[derive(Clone, Copy)]
    struct Search: u8 {
        const HOST_HAS_ONE = 1;
        const FAILED = 2;
        const USES_VERBS = 4;
        const USES_FABRIC = 8;
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Cause {
    /// So many ranks have looked for an adapter in vain. This one is likeliest to say why.
    Failure { count: usize, rank: Rank },
    /// These two ranks drive their adapters in ways that do not talk to each other.
    Mismatch { verbs: Rank, fabric: Rank },
}

/// Has rank 0 warn if that is so. Collective, in a job that spans hosts.
pub fn report(exchange: &mut dyn Exchange, transports: &Selection) -> Result<(), SetupError> {
    let uses = |kind: TransportKind| transports.iter().any(|it| it.kind() == kind);
    let (failure, mut ours) = (transports.adapter_failure(), Search::empty());
    ours.set(Search::HOST_HAS_ONE, host::has_adapter());
    ours.set(Search::FAILED, failure.is_some());
    ours.set(Search::USES_VERBS, uses(Verbs));
    ours.set(Search::USES_FABRIC, uses(Fabric));
    let all = exchange.allgather(&[ours.bits()])?;
    let all = Vec::from_iter(all.into_iter().map(Search::from_bits_truncate));
    let warning = match find_cause(&all) {
        None => return Ok(()),
        Some(Cause::Failure { count, rank }) => {
            let reason = text_of(exchange, rank, &failure.unwrap_or_default())?;
            if rank == 0 && transports.has_warned_of_adapter() {
                return Ok(());
            }
            format!(
                "{count} of {} ranks use tcp between hosts, although a host has an adapter \
                 (photon-info gives remedies, and PHOTON_TRANSPORT=shm,tcp accepts this); rank \
                 {rank} {reason}",
                all.len()
            )
        }
        Some(Cause::Mismatch { verbs, fabric }) => format!(
            "some ranks use tcp between hosts, because rank {verbs} has opened verbs and rank \
             {fabric} fabric: name one of the two in PHOTON_TRANSPORT"
        ),
    };
    if exchange.rank() == 0 {
        log!(Warn, "{warning}");
    }
    Ok(())
}

/// A rank whose `PHOTON_TRANSPORT` leaves the adapters out has not looked, and is no cause.
fn find_cause(all: &[Search]) -> Option<Cause> {
    let first = |wanted| all.iter().position(|it| it.contains(wanted)).map(|rank| rank as Rank);
    let (verbs, fabric) = (first(Search::USES_VERBS), first(Search::USES_FABRIC));
    first(Search::HOST_HAS_ONE).or(verbs).or(fabric)?;
    match first(Search::FAILED | Search::HOST_HAS_ONE).or(first(Search::FAILED)) {
        Some(rank) => {
            let count = all.iter().filter(|it| it.contains(Search::FAILED)).count();
            Some(Cause::Failure { count, rank })
        }
        None if first(Search::USES_VERBS | Search::USES_FABRIC).is_some() => None,
        None => Some(Cause::Mismatch { verbs: verbs?, fabric: fabric? }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_adapter_that_goes_unused_against_the_users_will_is_a_cause() {
        let (none, left_out) = (Search::FAILED, Search::HOST_HAS_ONE);
        let (down, verbs) = (none | left_out, Search::USES_VERBS);
        for silent in [[none, none], [verbs, verbs], [left_out, left_out], [verbs, left_out]] {
            assert_eq!(find_cause(&silent), None);
        }
        assert_eq!(find_cause(&[verbs, none]), Some(Cause::Failure { count: 1, rank: 1 }));
        assert_eq!(find_cause(&[none, verbs, down]), Some(Cause::Failure { count: 2, rank: 2 }));
        let mixed = [Search::USES_FABRIC, verbs];
        assert_eq!(find_cause(&mixed), Some(Cause::Mismatch { verbs: 1, fabric: 0 }));
    }
}
