//! What a rank tells `photon-info --pid`: its blocked calls, and what waits at each peer.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Instant;

use rustix::process::Pid;

use super::flow::{Lane, Shortage};
use super::requests::{Fin, Phase, Request};
use super::session::{Continuation, Session};
use super::{Awaited, Class, Connection, Id, Job, Ledger, RequestId};
use crate::Rank;
use crate::rma::{MOST_LISTED, Page};
use crate::sys::heap;
use crate::sys::lock::Mutex;

/// The calls that have waited for long enough to sleep, by when they did so first and their thread.
#[derive(Default)]
pub struct BlockedCalls(Mutex<BTreeMap<(Instant, i32), Awaited>>);

/// One call's entry among those, from its first [`update`](Self::update) until it is dropped.
pub struct BlockedCall<'a> {
    all: &'a BlockedCalls,
    key: Option<(Instant, i32)>,
}

impl BlockedCalls {
    /// For a call that may come to block. It costs nothing unless it does.
    #[inline(always)]
    pub fn prepare(&self) -> BlockedCall<'_> {
        BlockedCall { all: self, key: None }
    }
}

impl BlockedCall<'_> {
    /// Says what the call waits for now.
    #[cold]
    pub fn update(&mut self, awaited: Awaited) {
        if self.key.is_some() || !heap::is_short() {
            let new_key = || (Instant::now(), Pid::as_raw(Some(rustix::thread::gettid())));
            self.all.0.lock().insert(*self.key.get_or_insert_with(new_key), awaited);
        }
    }
}

impl Drop for BlockedCall<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(key) = &self.key {
            self.all.0.lock().remove(key);
        }
    }
}

impl Job {
    /// See [`Client::describe`](crate::rma::Client::describe).
    pub(super) fn describe_rank(&self, page: &mut Page) {
        page.title(format_args!("rank {} of {}", self.rank, self.size()));
        let calls = self.blocked_calls.0.lock();
        for ((since, thread), awaited) in calls.iter().take(MOST_LISTED) {
            let seconds = since.elapsed().as_secs_f64();
            page.waiting(format_args!("thread {thread} (blocked for {seconds:.1} s)"), awaited);
        }
        page.unlisted(calls.len().saturating_sub(MOST_LISTED));
        drop(calls);
        if let member @ Some(_) = self.any_awaited_member() {
            page.waiting("a collective", Awaited::Collective(member));
        }
    }
}

/// See [`Client::describe_peer`](crate::rma::Client::describe_peer).
pub(super) fn describe_peer(Connection { peer, link, session, .. }: &Connection, page: &mut Page) {
    page.peer(format_args!("rank {peer}"));
    page.operations(link, |then| Label(*peer, then));
    describe_held_events(session, page);
    describe_requests(session, page);
    describe_arrivals(session, page);
}

/// What the program knows an operation to a rank by.
struct Label<'a>(Rank, &'a Continuation);

impl Display for Label<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1 {
            Continuation::Report { local: Some(local), .. } => match local.id() {
                Id::Value(id) => write!(out, "local id {id}"),
                Id::Bytes(_) => out.write_str("local id by pointer"),
            },
            Continuation::Report { local: None, .. } => out.write_str("no local id"),
            Continuation::Offered(serial) | Continuation::Request(serial) => {
                write!(out, "request {:#x}", RequestId::new(self.0, *serial).0)
            }
            Continuation::Unblock(_) => out.write_str("its remote id is held back"),
            Continuation::Flush(_) => out.write_str("for a flush or a barrier"),
            Continuation::Nothing => out.write_str("the library's own"),
        }
    }
}

fn describe_held_events(session: &Session, page: &mut Page) {
    let mut unlisted = session.sender.held_count();
    for lane in Lane::ALL {
        let what = match lane {
            Lane::Ids => "a remote id or a send request",
            Lane::Messages => "a message",
            Lane::Offers => "an offer",
        };
        for (place, (then, is_blocked)) in session.sender.held(lane).take(MOST_LISTED).enumerate() {
            let awaited = match session.sender.shortage_of(lane) {
                _ if is_blocked => "the end of its own transfer",
                _ if place > 0 => "those that are held back ahead of it",
                Some(Shortage::Credit) => "the peer's program to take earlier ones (cap.max_rd)",
                Some(Shortage::Room) => "room at the peer (PHOTON_MAX_UNRECEIVED, or its memory)",
                None => "memory here",
            };
            page.waiting(format_args!("{what} ({})", Label(session.rank, then)), awaited);
            unlisted -= 1;
        }
    }
    page.unlisted(unlisted);
}

fn describe_requests(session: &Session, page: &mut Page) {
    let mut unlisted = session.requests.len();
    for (serial, request) in session.requests.sample(MOST_LISTED) {
        unlisted -= 1;
        let Some(awaited) = awaited_by(request) else { continue };
        let (id, Request { tag, size, .. }) = (RequestId::new(session.rank, serial).0, request);
        let what = match (&request.handle, request.class) {
            (Some(_), _) => "a handle",
            (None, Class::Posted) => "a posted buffer",
            (None, Class::Transfer) => "an operation that has ended",
        };
        page.waiting(format_args!("{what} (request {id:#x}, tag {tag}, {size} bytes)"), awaited);
    }
    page.unlisted(unlisted);
}

/// What a request waits for, unless that is operations which are listed themselves.
fn awaited_by(request: &Request) -> Option<&'static str> {
    let owes_fin = request.handle.as_ref().is_some_and(|handle| handle.fin == Fin::NotAsked);
    match (request.phase, request.class) {
        (Phase::Unused, _) => Some("this program to post its transfer or its FIN"),
        (_, Class::Posted) if request.pending > 0 => Some("the peer's FIN"),
        _ if request.pending > 0 => None,
        (Phase::Awaited, _) => Some("this program to test it, or to wait for it"),
        _ => owes_fin.then_some("this program to send its FIN"),
    }
}

/// What has arrived, or ended, and waits for the program. Each queue gets one line.
fn describe_arrivals(session: &Session, page: &mut Page) {
    for (queue, name) in [(&session.local_events, "local"), (&session.remote_events, "remote")] {
        if !queue.is_empty() {
            let what = format_args!("the queue of {name} ids (length {})", queue.len());
            page.waiting(what, "this program to probe");
        }
    }
    if let Some(oldest) = session.messages.front() {
        let (count, len) = (session.messages.len(), oldest.len());
        let what =
            format_args!("the queue of messages (length {count}, the oldest of {len} bytes)");
        page.waiting(what, "this program to receive");
    }
    for (ledger, name) in [(Ledger::Send, "send"), (Ledger::Receive, "receive")] {
        if let Some(super::offers::Label { tag, size, .. }) = session.offers.oldest(ledger) {
            let what =
                format_args!("the oldest offer in the {name} ledger (tag {tag}, {size} bytes)");
            page.waiting(what, "a matching wait by this program");
        }
    }
}
