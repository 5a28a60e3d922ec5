//! The outputs of a probe for completion ids, with the original's quirks.

use std::cell::Cell;
use std::ffi::c_int;

use super::arguments::{Out, rank_or_any, set_member};
use super::types::*;
use crate::Rank;
use crate::error::Error;
use crate::protocol::{CompletionId, Event, Queues};
use crate::runtime::Runtime;

/// The arguments that the probing and the waiting call share.
pub struct Probe {
    proc: c_int,
    queues: Queues,
    flag: Out<c_int>,
    remaining: Option<Out<c_int>>,
    id: Out<photon_cid>,
    source: Out<c_int>,
    callback: Option<unsafe extern "C" fn(photon_cid)>,
}

impl Probe {
    /// Checks the arguments, and writes the outputs of a probe that finds nothing.
    ///
    /// # Safety
    /// The pointers must be null or writable, and the callback must be safe to call with an id.
    #[inline]
    pub unsafe fn begin(
        proc: c_int,
        flag: *mut c_int,
        remaining: *mut c_int,
        id: *mut photon_cid,
        source: *mut c_int,
        callback: Option<unsafe extern "C" fn(photon_cid)>,
        flags: c_int,
    ) -> Result<Self, Error> {
        // SAFETY: the caller's condition.
        let (flag, remaining, id, source) = unsafe {
            let flag = Out::required(flag, "the flag")?;
            flag.set(0);
            (
                flag,
                Out::optional(remaining),
                Out::required(id, "the id")?,
                Out::required(source, "the source")?,
            )
        };
        let queues = Queues {
            local: flags & PHOTON_PROBE_EVQ != 0,
            remote: flags & PHOTON_PROBE_LEDGER != 0,
        };
        if flags & !PHOTON_PROBE_ANY != 0 || !(queues.local || queues.remote) {
            return Err(Error::Invalid { what: "the probe's flags", value: flags });
        }
        source.set(proc);
        remaining.iter().for_each(|remaining| remaining.set(0));
        if queues.local {
            // Programs compare the id without looking at the flag.
            set_member!(id, value, 0);
        }
        Ok(Self { proc, queues, flag, remaining, id, source, callback })
    }

    /// Has `find` look for an event, and then counts the live requests.
    #[inline]
    pub fn look(
        &self,
        runtime: &Runtime,
        find: impl FnOnce(Option<Rank>, Queues) -> Result<Option<Event>, Error>,
    ) -> Result<Option<Event>, Error> {
        let peer = rank_or_any(runtime, self.proc)?;
        let event = find(peer, self.queues);
        if let Some(remaining) = &self.remaining {
            remaining.set(runtime.engine.remaining(peer).try_into().unwrap_or(c_int::MAX));
        }
        event
    }

    /// Runs the callback and then writes the outputs, which a nested probe may share.
    #[inline]
    pub fn report(&self, event: Option<Event>) -> Result<(), Error> {
        let (id, source) = match event {
            None => return Ok(()),
            Some(Event::Failed(peer, id, fault)) => {
                self.hand_out(id, peer.cast_signed());
                return Err(Error::Peer { peer, fault: *fault });
            }
            Some(Event::Local(id)) => {
                self.call_back(as_posted(&id));
                (id, self.proc)
            }
            Some(Event::Remote(peer, id)) => {
                // Eight bytes are the same id whichever way they were given.
                let id = match id {
                    CompletionId::Bytes { words, len: 8 } => CompletionId::Value(words[0]),
                    other => other,
                };
                self.call_back(match &id {
                    CompletionId::Value(value) => by_pointer(value, 8),
                    bytes => as_posted(bytes),
                });
                (id, peer.cast_signed())
            }
        };
        self.hand_out(id, source);
        self.flag.set(1);
        Ok(())
    }

    #[inline]
    fn call_back(&self, id: photon_cid) {
        if let Some(callback) = self.callback {
            // SAFETY: the condition of `begin`.
            unsafe { callback(id) };
        }
    }

    #[inline]
    fn hand_out(&self, id: CompletionId, source: c_int) {
        thread_local! {
            /// Keeps the bytes of the thread's latest id readable.
            static LATEST: Cell<Option<Box<[u64]>>> = const { Cell::new(None) };
        }
        let photon_cid { value, size } = as_posted(&id);
        set_member!(self.id, value, value);
        set_member!(self.id, size, size);
        self.source.set(source);
        if let CompletionId::Bytes { words, .. } = id {
            let _ = LATEST.try_with(|latest| latest.set(Some(words)));
        }
    }
}

#[inline]
fn by_pointer(first: *const u64, size: u32) -> photon_cid {
    photon_cid { value: first.expose_provenance() as u64, size }
}

#[inline]
fn as_posted(id: &CompletionId) -> photon_cid {
    match id {
        CompletionId::Value(value) => photon_cid { value: *value, size: 0 },
        CompletionId::Bytes { words, len } => by_pointer(words.as_ptr(), *len),
    }
}
