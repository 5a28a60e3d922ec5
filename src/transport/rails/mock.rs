//! Rails over adapters that need no registry.

use std::sync::Arc;

use super::lane::{RailKey, RailMemory};
use super::{MOST_LANES, Place, Rail, Rails};
use crate::memory::{Extent, RecentPins};
use crate::transport::Local;
use crate::transport::adapter::AdapterTransport;

struct AllPinned(fn(u64) -> Option<Extent>);

impl RailMemory for AllPinned {
    fn expose(&self, fingerprint: u64) -> Option<RailKey> {
        self.0(fingerprint).map(|extent| RailKey { key: 1, extent })
    }

    fn has_pinned(&self, _: Local, _: &mut RecentPins) -> bool {
        true
    }
}

impl Rails {
    /// Rails whose owner has the ranges that `registered` gives for each fingerprint.
    pub fn over_mocks(
        transports: impl Iterator<Item = Arc<AdapterTransport>>,
        registered: fn(u64) -> Option<Extent>,
        shortest_stripe: usize,
    ) -> Arc<Self> {
        let rail = |(position, transport)| {
            Rail::new(transport, Arc::new(AllPinned(registered)), Place { position, speed: 1 })
        };
        let rails = (0..).zip(transports).map(rail).collect();
        Arc::new(Self::new(rails, MOST_LANES, shortest_stripe).unwrap())
    }
}
