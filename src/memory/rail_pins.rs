//! One registration's pins on several rails.
//!
//! Pinning takes time and counts against the locked-memory limit, so a rail other than the first
//! pins a registration only once it is used there.

use std::sync::{Arc, OnceLock};

use super::{Extent, Pin, Pinner};
use crate::log;

struct RailPins {
    extent: Extent,
    /// By rail. `None` stands for one that has failed.
    pins: Box<[OnceLock<Option<Pin>>]>,
}

impl Pin {
    /// This pin of `extent` on the first of so many `rails`, with room for those on the others.
    pub fn shared_by_rails(self, extent: Extent, rails: usize) -> Self {
        if rails == 1 {
            return self;
        }
        let Self { local_key, remote_key, rights, .. } = self;
        let further = (1..rails).map(|_| OnceLock::new());
        let pins = [OnceLock::from(Some(self))].into_iter().chain(further).collect();
        Self { local_key, remote_key, rights, region: Box::new(RailPins { extent, pins }) }
    }

    /// The same range on another `rail`, whose `pinner` pins it the first time. The result holds
    /// this pin, so that unregistering waits for it too.
    pub fn on_rail(self: Arc<Self>, rail: usize, pinner: &dyn Pinner) -> Option<Arc<Self>> {
        if rail == 0 {
            return Some(self);
        }
        let RailPins { extent, pins } = self.region.downcast_ref()?;
        let pin = || {
            let pinned = pinner.pin(*extent, self.rights);
            pinned.inspect_err(|why| log!(Info, "a further rail {why}")).ok()
        };
        let &Self { local_key, remote_key, rights, .. } = pins[rail].get_or_init(pin).as_ref()?;
        Some(Arc::new(Self { local_key, remote_key, rights, region: Box::new(self) }))
    }
}
