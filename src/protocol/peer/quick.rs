//! What every message does to a peer, by short paths.
//!
//! Each knows just how it changes the summary, and so need not work it out afresh.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::state::Connection;
use super::{ONE_LIVE, Peer, Summary, bit};
use crate::memory::Remote;
use crate::protocol::books::Books;
use crate::protocol::id::{Completion, Id};
use crate::sys::bytes::Source;
use crate::sys::sync::rarely;
use crate::transport::Admission;

impl Peer {
    /// Does what posting would for the commonest put, if nothing is in its way.
    #[inline(always)]
    pub fn try_put(
        &self,
        data: Source<'static>,
        to: &Remote,
        packed: bool,
        local: Option<u64>,
        remote: u64,
    ) -> bool {
        let state = &mut *self.lock();
        let (books, word) = (&mut state.books, self.published.load(Relaxed));
        let clear = word & bit(Summary::CLEAR) != 0 && word / ONE_LIVE < state.limit.into();
        let Connection::Open(link) = &mut state.connection else { return rarely(false) };
        if !(clear && books.allowance.has_credit()) {
            return rarely(false);
        }
        let admission = link.try_put(data, to, remote, packed);
        // Loading it again is cheaper than keeping it.
        let mut word = self.published.load(Relaxed);
        match (admission, local) {
            (Admission::Full, _) => return rarely(false),
            (Admission::Finished, None) => {}
            (Admission::Finished, Some(id)) => {
                books.local_events.push(Id::Value(id).into());
                word = (word + ONE_LIVE) | bit(Summary::LOCAL_EVENTS);
            }
            (Admission::Started, _) => {
                rarely(());
                books.start_quick_put(local);
                word = (word + ONE_LIVE) | bit(Summary::BUSY) | bit(Summary::UNSENT);
            }
        }
        books.allowance.use_credit();
        state.activity.stir();
        self.published.store(word, Release);
        true
    }

    #[inline(always)]
    pub fn take_local(&self) -> Option<Completion> {
        let events = &mut self.lock().books.local_events;
        let completion = events.pop()?;
        let emptied = if events.is_empty() { bit(Summary::LOCAL_EVENTS) } else { 0 };
        self.published.store(self.published.load(Relaxed) - ONE_LIVE - emptied, Release);
        Some(completion)
    }

    /// Also says whether it is time to return credits.
    #[inline(always)]
    pub fn take_remote(&self) -> Option<(Completion, bool)> {
        let books = &mut self.lock().books;
        let completion = books.remote_events.pop()?;
        let emptied = if books.remote_events.is_empty() { bit(Summary::REMOTE_EVENTS) } else { 0 };
        self.published.store(self.published.load(Relaxed) - emptied, Release);
        Some((completion, books.debt.probed()))
    }

    /// Takes a plain id from one of the queues, if that needs no wait and no message. It declines
    /// now and then, so that the caller gives the other peers their turn.
    #[inline(always)]
    pub fn try_take(&self, local: bool) -> Option<u64> {
        const IN_A_ROW: usize = 32;
        let flag = bit(if local { Summary::LOCAL_EVENTS } else { Summary::REMOTE_EVENTS });
        if self.published.load(Relaxed) & flag == 0 {
            return None;
        }
        let Books { local_events, remote_events, debt, .. } = &mut self.try_lock()?.books;
        let events = if local { local_events } else { remote_events };
        let id = events.front()?.as_plain()?;
        if events.pops().is_multiple_of(IN_A_ROW) || !(local || debt.can_defer()) {
            return rarely(None);
        }
        if !local {
            debt.probed();
        }
        events.skip();
        let gone = if local { ONE_LIVE } else { 0 } + if events.is_empty() { flag } else { 0 };
        self.published.store(self.published.load(Relaxed) - gone, Release);
        Some(id)
    }

    /// Takes a plain remote id straight from the link, if that would overtake none and polling
    /// has nothing else to do.
    #[inline(always)]
    pub fn try_receive(&self) -> Option<u64> {
        let state = &mut *self.try_lock()?;
        let wanted = bit(Summary::CLEAR.union(Summary::BUSY).union(Summary::REMOTE_EVENTS));
        let clear = self.published.load(Relaxed) & wanted == bit(Summary::CLEAR);
        let Connection::Open(link) = &mut state.connection else { return None };
        if !(clear && state.books.debt.can_defer()) {
            return None;
        }
        let id = link.try_receive()?;
        state.books.debt.probed();
        state.activity.stir();
        state.activity.polled = true;
        Some(id)
    }
}
