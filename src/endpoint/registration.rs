//! Memory that is registered once, and lent in windows to any number of endpoints.
//!
//! An adapter's registration serves every queue pair of its protection domain, and not every device
//! can confine a peer to a part of one. So no adapter is given this memory. Its windows are checked
//! by the owner's library over every transport, and a loan pins nothing.

use std::sync::Arc;

use super::window::check_lendable;
use super::{Endpoint, Error, Window};
use crate::memory::Permission;
use crate::sys::bytes::Destination;
use crate::sys::lock::Mutex;

/// A range that has been checked, from which windows can be lent at a small, fixed cost.
pub struct Registration {
    /// Until it is withdrawn.
    bytes: Mutex<Option<Destination<'static>>>,
    /// The most that a window may allow.
    permission: Permission,
}

impl Registration {
    /// Checks `bytes`, for windows that allow no more than `permission`.
    pub fn new(bytes: Destination<'static>, permission: Permission) -> Result<Self, Error> {
        check_lendable(bytes, permission)?;
        Ok(Self { bytes: Mutex::new(Some(bytes)), permission })
    }

    /// Takes back all its windows from the endpoints that are `open`, and allows no new one.
    pub fn withdraw(&self, open: impl FnOnce() -> Vec<Arc<Endpoint>>) {
        // A loan looks at this under its endpoint's lock, so it either fails or is found below.
        *self.bytes.lock() = None;
        open().iter().for_each(|endpoint| endpoint.lock().session.windows.revoke_all_of(self));
    }

    fn part(
        &self,
        (at, size): (u64, u64),
        permission: Permission,
    ) -> Result<Destination<'static>, Error> {
        let bytes = self.bytes.lock().ok_or(Error::NoSuch("region"))?;
        let (length, most) = (bytes.len() as u64, self.permission);
        if at.checked_add(size).is_none_or(|end| end > length) {
            return Err(Error::PastTheEnd { size, at, what: "region", length });
        }
        if (permission.read && !most.read) || (permission.write && !most.write) {
            return Err(Error::BeyondRights);
        }
        Ok(bytes.part(at as usize, size as usize))
    }
}

impl Endpoint {
    /// Lets the peer use the part of `registration` that has this `place`: an offset and a size.
    pub fn lend_from(
        &self,
        registration: &Arc<Registration>,
        place: (u64, u64),
        permission: Permission,
    ) -> Result<Window, Error> {
        let session = &mut self.lock().session;
        let bytes = registration.part(place, permission)?;
        session.obstacle().map_or(Ok(()), Err)?;
        session.windows.lend_checked(bytes, permission, Some(registration.clone()))
    }
}
