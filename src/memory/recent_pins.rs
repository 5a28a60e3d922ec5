//! The pins that a channel has lately used. They spare its transfers the registry's lock, which
//! threads that post to different peers would otherwise share.

use std::sync::{Arc, Weak};

use arrayvec::ArrayVec;

use super::{Extent, Pin, Registry};

const MOST: usize = 4;

/// It keeps no pin alive, so unregistering does not wait for it.
#[derive(Default)]
pub struct RecentPins {
    /// The oldest first.
    pins: ArrayVec<(Extent, Weak<Pin>), MOST>,
    /// They hold while the registry's count of changes is this.
    changes: u64,
}

impl RecentPins {
    /// The pin of a registration around `extent`, for a transfer of this rank's that may `write`.
    #[inline]
    pub fn around(&mut self, extent: Extent, write: bool, registry: &Registry) -> Option<Arc<Pin>> {
        let known = self.pins.iter().find(|(whole, _)| whole.contains(extent));
        // Either unregistering sees this reference, or the count shows the unregistering.
        let known = known.and_then(|(_, pin)| pin.upgrade());
        let pin = known.filter(|_| registry.pin_changes() == self.changes);
        pin.or_else(|| self.look_up(extent, registry)).filter(|pin| pin.rights.write || !write)
    }

    #[inline(never)]
    fn look_up(&mut self, extent: Extent, registry: &Registry) -> Option<Arc<Pin>> {
        let changes = registry.pin_changes();
        if changes != self.changes {
            *self = Self { changes, ..Self::default() };
        }
        let (pin, whole) = registry.pin_around(extent)?;
        if let Some(whole) = whole {
            if self.pins.is_full() {
                self.pins.remove(0);
            }
            self.pins.push((whole, Arc::downgrade(&pin)));
        }
        Some(pin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::PinFailure;
    use crate::memory::{Pinner, Rights};

    /// Its keys are the sizes of their ranges.
    struct Adapter;

    impl Pinner for Adapter {
        fn pin(&self, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
            Ok(Pin { local_key: extent.size(), remote_key: 1, rights, region: Box::new(()) })
        }
    }

    #[test]
    fn it_always_gives_what_the_registry_would() {
        let (registry, mut recent) = (Registry::empty(), RecentPins::default());
        registry.pin_with(Arc::new(Adapter)).unwrap();
        let range = |start, end| Extent { start, end };
        // SAFETY: nothing uses the ranges.
        let register = |start, end| unsafe { registry.register(range(start, end)) }.unwrap();
        let mut pin_at = |start| recent.around(range(start, start + 1), true, &registry);
        register(100, 200);
        let in_use = pin_at(150).unwrap();
        registry.unregister(range(100, 200), false).unwrap();
        assert!(pin_at(150).is_none());
        drop(in_use);

        let mut keys_at = |starts: [u64; 2]| starts.map(|it| pin_at(it).unwrap().local_key);
        register(100, 190);
        assert_eq!(keys_at([110, 150]), [90, 90]);
        register(50, 250);
        assert_eq!(keys_at([110, 150]), [200, 200]);
        register(140, 160);
        assert_eq!(keys_at([110, 150]), [200, 20]);
    }
}
