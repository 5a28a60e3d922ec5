//! What all the endpoints and listeners of a program share: one worker, and its one thread.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::listener::Backlog;
use super::report::{LogQueue, Reporter};
use super::session::Session;
use super::terms::{Side, Terms};
use super::{Connection, Error, Options, inspection};
use crate::PeerId;
use crate::error::{Fault, SetupError};
use crate::log::Level;
use crate::rma::{self, Client, Page, Status, Wakeup, Worker};
use crate::secret::Secret;
use crate::settings::Settings;
use crate::sys::lock::Mutex;
use crate::sys::random;
use crate::transport::{Selection, SharedAdapter};
use crate::wireup::{self, Admission, Authenticated, Credentials, ListenerId, Notice, Plan};

/// The most endpoints that may be open at once.
const MOST_ENDPOINTS: u32 = 1 << 16;

/// Endpoints and listeners keep this alive. Its thread ends when it is dropped.
pub struct Context(pub(super) Arc<Endpoints>);

/// The client of the worker.
pub struct Endpoints {
    worker: Worker<Session>,
    /// The peer ids that have been given back, and how many have ever been given out.
    free_ids: Mutex<(Vec<PeerId>, u32)>,
    pub(super) listeners: Mutex<BTreeMap<ListenerId, Arc<Backlog>>>,
    /// Of the Unix socket that clients on this host move to, once there is a listener.
    unix_id: Mutex<Option<[u8; 12]>>,
    adapter: SharedAdapter,
    pub(super) log: Arc<LogQueue>,
}

impl Context {
    /// Starts the thread.
    pub fn new() -> io::Result<Self> {
        let wakeup = Arc::new(Wakeup::new()?);
        let endpoints = Arc::new(Endpoints {
            log: Arc::new(LogQueue::new(wakeup.clone())),
            worker: Worker::new(MOST_ENDPOINTS, wakeup, |_| Session::default())?,
            free_ids: Mutex::default(),
            listeners: Mutex::default(),
            unix_id: Mutex::default(),
            adapter: SharedAdapter::default(),
        });
        endpoints.worker.open_poll_set()?;
        rma::start_progress_thread(&endpoints).map(|()| Self(endpoints))
    }

    /// See [`Worker::settle`].
    pub fn settle(&self) -> bool {
        self.0.worker.settle()
    }

    /// See [`Worker::halt_transports`].
    pub fn halt(&self) {
        self.0.worker.halt_transports();
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.0.worker.stop();
    }
}

impl Endpoints {
    /// The transports for an end whose peer may be on another host if it `is_spread`.
    pub(super) fn select(
        &self,
        options: &Options,
        settings: &Settings,
        is_spread: bool,
    ) -> Result<Selection, Error> {
        let transports = Selection::for_endpoint(
            settings,
            (options.reads, is_spread),
            (MOST_ENDPOINTS, &self.adapter),
        )?;
        // That lock keeps two threads from adding it at once.
        rma::with_wireup(self, |_, _| self.adapter.get().map(|it| self.worker.add_transport(it)))
            .transpose()?;
        Ok(transports)
    }

    /// The id of the Unix socket, which is opened at the first call. Nobody knows its secret, so it
    /// admits only a client that has greeted a listener already.
    pub(super) fn unix_id(&self, admission: Admission) -> io::Result<[u8; 12]> {
        let mut known = self.unix_id.lock();
        if let Some(id) = *known {
            return Ok(id);
        }
        let (id, socket) = wireup::bind_unix_socket()?;
        let credentials = Credentials::new(Some(&Secret::new(&random::bytes::<32>()?)), &[], &[]);
        rma::with_wireup(self, |wireup, _| wireup.listen(vec![socket], credentials, admission))?;
        Ok(*known.insert(id))
    }

    /// Makes a peer of the other end of a `greeted` socket. It must be [released](Self::release).
    pub(super) fn add_peer(
        &self,
        side: &Side,
        greeted: &Authenticated,
        terms: Terms,
        backlog: Option<Arc<Backlog>>,
    ) -> Result<PeerId, SetupError> {
        let id = match &mut *self.free_ids.lock() {
            (free, _) if !free.is_empty() => free.pop(),
            (_, count) => (*count < MOST_ENDPOINTS).then(|| std::mem::replace(count, *count + 1)),
        };
        let id =
            id.ok_or_else(|| SetupError(format!("{MOST_ENDPOINTS} endpoints are open already")))?;
        let reporter = Reporter::new(side, greeted, self.log.clone());
        self.worker.lock(id).reuse(Session::new(id, terms, reporter, backlog));
        Ok(id)
    }

    /// Ends the connection to a peer, if it has not ended, and closes its sockets.
    pub(super) fn hang_up(&self, id: PeerId) {
        self.worker.lock(id).hang_up(Fault::Left);
        rma::with_wireup(self, |wireup, _| wireup.forget(id));
    }

    /// [`hang_up`](Self::hang_up), after which the id may name another peer.
    pub(super) fn release(&self, id: PeerId) {
        self.hang_up(id);
        self.worker.lock(id).reuse(Session::default());
        self.free_ids.lock().0.push(id);
    }

    fn backlog(&self, listener: ListenerId) -> Option<Arc<Backlog>> {
        self.listeners.lock().get(&listener).cloned()
    }

    /// Anybody can cause this, so it is no warning.
    fn turn_away(
        &self,
        backlog: &Backlog,
        caller: Option<SocketAddr>,
        why: impl std::fmt::Display,
    ) {
        let say = |caller| {
            self.log.say(
                &backlog.side.options.logger,
                Level::Info,
                format_args!("{caller}: turned away: {why}"),
            )
        };
        caller.into_iter().for_each(say);
    }
}

impl Client for Endpoints {
    type Session = Session;

    fn worker(&self) -> &Worker<Session> {
        &self.worker
    }

    fn admit(&self, listener: ListenerId, caller: &Authenticated) -> Option<(PeerId, Plan)> {
        let backlog = self.backlog(listener)?;
        let met = backlog.side.meet(&caller.introduction, backlog.side.timeout);
        let admitted =
            met.ok_or(SetupError::new("its greeting is malformed")).and_then(|(terms, plan)| {
                Ok((self.add_peer(&backlog.side, caller, terms, Some(backlog.clone()))?, plan))
            });
        let (id, plan) =
            admitted.map_err(|why| self.turn_away(&backlog, caller.socket.peer(), why)).ok()?;
        backlog.add_arriving(id);
        Some((id, plan))
    }

    fn connected(&self, Connection { peer, link, session, .. }: &mut Connection, _: bool) {
        session.windows.start_generation(link, session.reporter.transport.is_some());
        session.reporter.connected(link.transport().unwrap_or_default());
        session.backlog.take().into_iter().for_each(|backlog| backlog.mark_connected(*peer));
    }

    fn notice(&self, notice: Notice) {
        match notice {
            Notice::Rejected { listener, caller, why } => {
                self.backlog(listener).into_iter().for_each(|it| self.turn_away(&it, caller, why));
            }
            Notice::Shortage { listener, cause } => {
                if let Some(backlog) = self.backlog(listener) {
                    self.log.say(
                        &backlog.side.options.logger,
                        Level::Warn,
                        format_args!("clients must wait: {cause}"),
                    );
                }
            }
            Notice::TransportFailed { peer, kind, path, why, .. } => {
                let path = path.map(|path| format!(" {path}")).unwrap_or_default();
                let reporter = &self.worker.lock(peer).session.reporter;
                reporter.say(Level::Warn, format_args!("{kind} does not work{path}: {why}"));
            }
            // Only ranks are dialed in the background, and `connected` reports a replacement.
            Notice::Unanswered { .. } | Notice::Unreachable { .. } | Notice::Replaced { .. } => {}
        }
    }

    fn review(&self) -> bool {
        self.worker.peers_with(Status::UNFINISHED).map(|id| self.worker.lock(id).review()).count()
            > 0
    }

    fn describe(&self, page: &mut Page) {
        page.title("endpoints");
    }

    fn describe_peer(&self, connection: &Connection, page: &mut Page) -> bool {
        let is_open = connection.session.reporter.transport.is_some();
        is_open.then(|| inspection::describe_peer(connection, page)).is_some()
    }

    fn review_period(&self) -> Duration {
        Duration::from_millis(100)
    }

    fn run_deferred(&self) {
        let backlogs =
            Vec::from_iter(self.listeners.lock().iter().map(|(&id, it)| (id, it.clone())));
        for (listener, backlog) in backlogs {
            backlog.take_failed().into_iter().for_each(|id| self.release(id));
            if let Some(is_full) = backlog.take_change_of_fullness() {
                rma::with_wireup(self, |wireup, _| wireup.set_paused(listener, is_full));
            }
        }
        self.log.deliver();
    }
}
