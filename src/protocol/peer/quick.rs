//! What every message does to a peer, by short paths.
//!
//! Each knows just how it changes the summary, and so need not work it out afresh.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::state::Connection;
use super::{ONE_LIVE, Peer, PeerState, Summary, bit};
use crate::memory::Remote;
use crate::protocol::books::Books;
use crate::protocol::id::{Completion, Id};
use crate::protocol::inbox::{Label, Parcel, parcel_of};
use crate::protocol::message::{Message, Scratch};
use crate::protocol::room::Charge;
use crate::sys::bytes::Source;
use crate::sys::sync::rarely;
use crate::transport::{Admission, AnyLink};

impl Peer {
    /// Does what posting would for the commonest put, if nothing is in its way.
    #[inline(always)]
    pub fn try_put(
        &self,
        data: Source<'static>,
        to: Remote,
        packed: bool,
        local: Option<u64>,
        remote: u64,
    ) -> bool {
        let state = &mut *self.lock();
        let Some((link, books)) = self.admit(state) else { return false };
        let word = match link.try_put(data, to, remote, packed) {
            Admission::Full => return false,
            Admission::Finished if link.is_busy() => {
                self.finish_put(books, local) | bit(Summary::BUSY)
            }
            Admission::Finished => self.finish_put(books, local),
            Admission::Started => {
                books.start_quick_put(local);
                (self.published.load(Relaxed) + ONE_LIVE)
                    | bit(Summary::BUSY)
                    | bit(Summary::UNSENT)
            }
        };
        books.allowance.use_credit();
        books.posted += 1;
        state.activity.stir();
        self.published.store(word | bit(Summary::UNCONFIRMED), Release);
        true
    }

    /// [`try_put`](Self::try_put) for a packed put in one cell of shared memory. Whatever needs a
    /// call is declined or left to the end, so that the values can stay in registers.
    #[inline(always)]
    pub fn try_short_put(
        &self,
        data: Source<'_>,
        to: Remote,
        local: Option<u64>,
        remote: u64,
    ) -> Option<()> {
        let state = &mut *self.try_lock()?;
        state.activity.stir();
        let (AnyLink::Shm(link), books) = self.admit(state)? else { return None };
        if !link.try_write_short(data, to, remote) {
            return None;
        }
        books.allowance.use_credit();
        books.posted += 1;
        self.published.store(self.finish_put(books, local) | bit(Summary::UNCONFIRMED), Release);
        link.announce();
        Some(())
    }

    /// Sends a short contribution straight over shared memory, if nothing is in its way. It then
    /// says whether any of the peer's is waiting.
    #[inline(always)]
    pub fn try_contribute(&self, label: Label, bytes: Source<'_>) -> Option<bool> {
        let state = &mut *self.lock();
        let Connection::Open(AnyLink::Shm(link)) = &mut state.connection else { return None };
        let (is_clear, scratch) =
            (self.summary().contains(Summary::CLEAR), &mut Scratch::default());
        (is_clear && link.try_send(Message::Contribution { label, bytes }.encode(scratch))).then(
            || {
                state.activity.stir();
                state.books.contributions_sent += 1;
                state.books.inbox.has_contributions()
            },
        )
    }

    /// Takes a contribution with this label straight from shared memory, if that overtakes none.
    #[inline(always)]
    pub fn try_take_contribution(&self, label: Label) -> Option<Parcel> {
        let state = &mut *self.lock();
        let Connection::Open(AnyLink::Shm(link)) = &mut state.connection else { return None };
        let is_clear = self.summary().contains(Summary::CLEAR) && state.books.inbox.is_quiet();
        let scratch = &mut Scratch::default();
        let wanted = Message::Contribution { label, bytes: Source::EMPTY }.encode(scratch);
        let parcel =
            is_clear.then(|| link.try_receive_record(wanted.kind, wanted.word, parcel_of))??;
        state.books.inbox.contributions_received += 1;
        Some(parcel)
    }

    /// The link, if a put with a remote id may go straight to it.
    #[inline(always)]
    fn admit<'a>(&self, state: &'a mut PeerState) -> Option<(&'a mut AnyLink, &'a mut Books)> {
        let word = self.published.load(Relaxed);
        let is_clear = word & bit(Summary::CLEAR) != 0 && word / ONE_LIVE < state.room;
        let Connection::Open(link) = &mut state.connection else { return None };
        (is_clear && state.books.allowance.has_credit()).then_some((link, &mut state.books))
    }

    /// Gives the word to publish.
    #[inline(always)]
    fn finish_put(&self, books: &mut Books, local: Option<u64>) -> u64 {
        let Some(id) = local else { return self.published.load(Relaxed) };
        books.local_events.push_into_room(Id::Value(id).into());
        (self.published.load(Relaxed) + ONE_LIVE) | bit(Summary::LOCAL_EVENTS)
    }

    #[inline(always)]
    pub fn take_local(&self) -> Option<Completion> {
        let Books { local_events: events, end, delivery, .. } = &mut self.lock().books;
        let completion = events.pop()?.explained(|| *end);
        if completion.fault().is_some() {
            delivery.error_event_probed();
        }
        let emptied = if events.is_empty() { bit(Summary::LOCAL_EVENTS) } else { 0 };
        self.published.store(self.published.load(Relaxed) - ONE_LIVE - emptied, Release);
        Some(completion)
    }

    /// Also says whether it is time to return credits or room.
    #[inline(always)]
    pub fn take_remote(&self) -> Option<(Completion, bool)> {
        let books = &mut self.lock().books;
        let completion = books.remote_events.pop()?;
        let emptied = if books.remote_events.is_empty() { bit(Summary::REMOTE_EVENTS) } else { 0 };
        self.published.store(self.published.load(Relaxed) - emptied, Release);
        let is_room_due = match completion.id() {
            Id::Value(_) => false,
            Id::Bytes(bytes) => books.budget.remove(Charge::id_by_pointer(bytes.len())),
        };
        Some((completion, books.debt.probed() | is_room_due))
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
