//! Answering `photon-info --pid`.
//!
//! Each worker has a datagram socket, which its progress thread watches. A question is the id of
//! the first peer to describe, and its answer is one [`Page`]. Nothing is kept between questions, no
//! descriptor is opened, and an answer that cannot be sent at once is dropped. So a caller that
//! stops, dies or never reads costs the worker no more than the writing of a page.

use std::fmt::{Display, Write};
use std::io;

use arrayvec::ArrayString;

use super::link::Unfinished;
use super::{Client, Connection, Link, Token};
use crate::PeerId;
use crate::sys::datagram::DatagramSocket;
use crate::sys::poller::Poller;
use crate::sys::random;

/// How the name of each such socket begins. The rest is random, so that nobody can take it first.
/// The number changes if a line of a page changes its meaning.
pub const INSPECTION_SOCKET: &str = "photon-inspection-1-";

/// The most bytes in a page.
pub const PAGE_LEN: usize = 64 << 10;

/// More than the lines of one peer take up.
const ROOM_FOR_A_PEER: usize = 32 << 10;

/// One page looks at no more ids than this, used or not.
const IDS_PER_PAGE: u32 = 1 << 16;

/// So many of the oldest in each queue are listed, which bounds the time under a peer's lock.
pub const MOST_LISTED: usize = 16;

/// An answer. Each line is a word that says what it is, a space, and the rest.
pub struct Page(ArrayString<PAGE_LEN>);

impl Page {
    /// Says what the worker is, as in "rank 1 of 4".
    pub fn title(&mut self, title: impl Display) {
        self.line("title", title);
    }

    /// Begins the lines of a peer.
    pub fn peer(&mut self, name: impl Display) {
        self.line("peer", name);
    }

    /// Says that `what` waits for what is `awaited`. Before the first peer, that is of the whole
    /// worker.
    pub fn waiting(&mut self, what: impl Display, awaited: impl Display) {
        self.line("waiting", format_args!("{what}\t{awaited}"));
    }

    /// Lists the operations in `link`. A `label` is what the program knows one by.
    pub fn operations<'a, T: Token, L: Display>(
        &mut self,
        link: &'a Link<T>,
        label: impl Fn(&'a T) -> L,
    ) {
        let mut unlisted = link.unfinished_count();
        for Unfinished { token, kind, awaited } in link.unfinished(MOST_LISTED) {
            self.waiting(format_args!("{kind} ({})", label(token)), awaited);
            unlisted -= 1;
        }
        self.unlisted(unlisted);
    }

    /// Says that so many more wait than have been listed.
    pub fn unlisted(&mut self, count: usize) {
        self.line("unlisted", count);
    }

    fn line(&mut self, word: &str, rest: impl Display) {
        let before = self.0.len();
        if writeln!(self.0, "{word} {rest}").is_err() {
            self.0.truncate(before);
        }
    }
}

/// A worker's socket for those questions.
pub(super) struct Inspector(DatagramSocket);

impl Inspector {
    /// Opens the socket, which `poller` is to report as `token`.
    pub fn open(poller: &Poller, token: u64) -> io::Result<Self> {
        let name = format!("{INSPECTION_SOCKET}{}", hex::encode(random::bytes::<12>()?));
        let socket = DatagramSocket::bind(&name)?;
        poller.add(&socket, token).map(|()| Self(socket))
    }

    /// Takes one datagram, and answers it if it is a question from this process's own user.
    #[inline(never)]
    pub fn answer(&self, client: &impl Client) {
        let mut question = [0; size_of::<PeerId>() + 1];
        let Ok((len, sender)) = self.0.receive(&mut question) else { return };
        let Ok(first) = question[..len].try_into().map(PeerId::from_le_bytes) else { return };
        if sender.is_our_user() {
            let page = &mut Page(ArrayString::new());
            write_page(client, first, page);
            if !sender.has_ended() {
                // The caller asks again if this is lost.
                let _ = self.0.send_to(&sender.name, page.0.as_bytes());
            }
        }
    }
}

fn write_page<C: Client>(client: &C, first: PeerId, page: &mut Page) {
    let worker = client.worker();
    page.line("from", first);
    if first == 0 {
        client.describe(page);
    }
    for id in first..worker.capacity() {
        if id - first == IDS_PER_PAGE || page.0.remaining_capacity() < ROOM_FOR_A_PEER {
            return page.line("next", id);
        }
        if let Some(peer) = worker.known_peer(id) {
            write_peer(client, &worker.lock_peer(peer), page);
        }
    }
}

fn write_peer<C: Client>(client: &C, connection: &Connection<C::Session>, page: &mut Page) {
    if !client.describe_peer(connection, page) {
        return;
    }
    let counters = connection.counters();
    counters.transport().into_iter().for_each(|name| page.line("transport", name));
    connection.failure().into_iter().for_each(|fault| page.line("error", fault));
    if let Some(time) = connection.known_stall() {
        page.line("stalled_seconds", time.as_secs());
    }
    counters.by_name().for_each(|(name, count)| page.line("count", format_args!("{name} {count}")));
}
