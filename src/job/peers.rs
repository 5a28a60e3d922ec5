//! Asking how the other ranks are reached, and whether they still can be.

use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;

use super::Job;
use crate::Rank;
use crate::error::Error;

impl Job {
    /// Why the channel to `peer` is by the transport that it is, once there is one.
    pub fn transport_reason(&self, peer: Rank) -> &'static CStr {
        self.worker.lock(peer).session.reason
    }

    /// The name of the transport to `peer`, once there is a channel. It asks for one if need be.
    pub(super) fn transport_to(&self, peer: Rank) -> Result<Option<&'static CStr>, Error> {
        self.worker.lock(peer).open()
    }

    /// Lets the next use of `peer` connect afresh, if its connection failed for a reason that may
    /// pass. A post does this itself, and a wait must do it once, when it begins.
    pub(super) fn reopen(&self, peer: Rank) {
        // A peer that is gone for good may still have left something to take.
        let _ = self.worker.lock(peer).reopen();
    }

    /// Fails if `peer` is gone, or if its connection has failed and no other has been made since.
    /// It asks for a connection if there is none.
    pub fn check_status(&self, peer: Rank) -> Result<(), Error> {
        let connection = &mut *self.worker.lock(peer);
        connection.reopen()?;
        let is_connected = connection.open()?.is_some();
        let failure = connection.session.last_end.filter(|_| !is_connected);
        failure.map_or(Ok(()), |fault| Err(Error::Peer { peer, fault }))
    }

    /// Fails if there are other ranks, and all are out of reach. It connects to one that is not
    /// known to be, so that the answer will change when that one goes. With `reopen`, earlier
    /// failures that may pass do not count.
    pub(super) fn check_not_alone(&self, reopen: bool) -> Result<(), Error> {
        let (size, mut passing) = (self.size(), None);
        for offset in self.departed.load(Relaxed)..size - 1 {
            let peer = (self.rank + 1 + offset) % size;
            if reopen {
                self.reopen(peer);
            }
            match self.transport_to(peer) {
                Err(error @ Error::Peer { fault, .. }) if !fault.is_final() => {
                    passing = Some(error)
                }
                Err(Error::Peer { .. }) if passing.is_none() => {
                    self.departed.fetch_max(offset + 1, Relaxed);
                }
                Err(Error::Peer { .. }) => {}
                _ => return Ok(()),
            }
        }
        if size > 1 { Err(passing.unwrap_or(Error::Alone)) } else { Ok(()) }
    }

    /// The number of live requests to `peer`, or to all.
    #[inline]
    pub fn remaining(&self, peer: Option<Rank>) -> u64 {
        let live = |rank| self.worker.known_peer(rank).map_or(0, |peer| peer.live().into());
        peer.map_or_else(|| self.worker.peers_with_live().map(live).sum(), live)
    }

    /// The ranks that have been used, in order.
    pub(super) fn known_ranks(&self) -> impl Iterator<Item = Rank> {
        (0..self.size()).filter(|&rank| self.worker.known_peer(rank).is_some())
    }
}
