//! Scattered and strided puts and gets, which report an id at each end.

use super::completion::{access_of, check_key};
use super::{Ids, Job};
use crate::Rank;
use crate::error::{BadPieces, Error};
use crate::memory::{Extent, Key, Remote};
use crate::rma::{Access, PieceMap, Pieces};
use crate::transport::Local;

impl Job {
    /// Posts the transfer of a `map`, which may be empty. `local` is its local extent, which the
    /// registration of `key` must contain, or any one if that is [`Key::NONE`]. With no key it need
    /// not be registered. `remote` is the start of its remote extent.
    pub fn post_pieces(
        &self,
        peer: Rank,
        map: PieceMap,
        (local, key): (Local, Option<Key>),
        remote: Remote,
        ids: Ids<'_>,
    ) -> Result<(), Error> {
        let (bytes, pieces) =
            (local.bytes(), (!map.is_empty()).then(|| Pieces::new(map, local, remote)));
        let extent = Extent::new(bytes.address() as u64, bytes.len() as u64)?;
        self.post_paced(ids.local.is_some(), || {
            let connection = &mut *self.worker.lock(peer);
            let Some(pieces) = &pieces else {
                return connection.post_with_ids(access_of(local, remote), ids);
            };
            match key {
                Some(Key::NONE) => connection.session.check_registered(bytes)?,
                Some(key) if !connection.session.registry.covers(key.fingerprint(), extent) => {
                    return Err(BadPieces::OutsideKey.into());
                }
                _ => {}
            }
            check_key(peer, remote)?;
            connection.post_with_ids(Access::Pieces(pieces), ids)
        })
    }
}
