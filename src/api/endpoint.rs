//! Listeners, and connections between processes that start separately.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::error::zeroed;
use super::process::{self, ENDPOINTS, ProcessLocal, inside_call};
use super::{Buffer, EndpointOptions, Error, Interest, Result, Rights, Window, bounded};
use crate::endpoint::{self, exit};
use crate::sys::fd::StandardReserved;
use crate::sys::stack::on_large_stack;

/// Runs a call that opens descriptors, and may load an adapter's libraries.
fn open<T>(make: impl FnOnce() -> Result<T, endpoint::Error>) -> Result<T> {
    let _reserved = StandardReserved::enter();
    let made = on_large_stack(|| inside_call(make));
    made.map_err(Error::of_endpoint).inspect_err(|_| exit::hold_other_thread())
}

/// A port that clients connect to. Dropping it [closes](Self::close) it.
pub struct Listener {
    inner: ProcessLocal<endpoint::Listener>,
    port: u16,
}

impl Listener {
    /// Listens on `port` of `host`, which is a name or an address. Port 0 picks a free one, and an
    /// empty host means every address that `PHOTON_TCP_INTERFACE` allows.
    ///
    /// Clients can connect from now on, before [`accept`](Self::accept) is called.
    pub fn bind(host: &str, port: u16, options: &EndpointOptions) -> Result<Self> {
        let (host, options) = (Some(host).filter(|host| !host.is_empty()), options.checked()?);
        let inner = open(|| endpoint::Listener::open(process::context()?, host, port, options))?;
        Ok(Self { port: inner.port(), inner: ProcessLocal::new(Arc::new(inner)) })
    }

    /// The port that it has.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Waits for the next client, for ever if there is no `timeout`. Its endpoint may outlive the
    /// listener.
    pub fn accept(&self, timeout: Option<Duration>) -> Result<Endpoint> {
        self.inner
            .call(|it| it.accept(bounded(timeout)).map(Endpoint::new).map_err(Error::of_endpoint))
    }

    /// A descriptor for an event loop, which is readable while a client is waiting, and once the
    /// listener has been closed. It must not be read. [`accept`](Self::accept) with a timeout of zero
    /// never waits.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        let inner = self.inner.get()?;
        inside_call(|| inner.fd()).map_err(Error::of_endpoint)
    }

    /// Gives the port up, and closes the connections that were never accepted. An `accept` that is
    /// waiting on another thread fails.
    pub fn close(&self) {
        if let Ok(inner) = self.inner.get() {
            on_large_stack(|| inside_call(|| inner.close()));
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Listener").field("port", &self.port).finish()
    }
}

/// One end of a connection to a process that need not be trusted. It carries messages, and the
/// peer can reach no memory but the [`Window`]s that it is lent.
///
/// Any number of threads may use it. Dropping it [closes](Self::close) it. If the process exits
/// first, as by [`std::process::exit`], what was sent is still delivered.
pub struct Endpoint {
    pub(super) inner: ProcessLocal<endpoint::Endpoint>,
    transport: &'static str,
    max_message_size: usize,
}

impl Endpoint {
    fn new(inner: endpoint::Endpoint) -> Self {
        let inner = Arc::new(inner);
        ENDPOINTS.add(&inner);
        Self {
            transport: inner.transport().to_str().unwrap_or_default(),
            max_message_size: inner.largest_message() as usize,
            inner: ProcessLocal::new(inner),
        }
    }

    /// Connects to the listener on `port` of `host`, which is a name or an address.
    ///
    /// It fails at once if nothing listens there. A `timeout` must allow for a few round trips.
    pub fn connect(
        host: &str,
        port: u16,
        options: &EndpointOptions,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let (options, timeout) = (options.checked()?, bounded(timeout));
        open(|| {
            endpoint::Endpoint::connect(process::context, (host, port), options, timeout)
                .map(Self::new)
        })
    }

    pub(super) fn call<T>(
        &self,
        call: impl FnOnce(&endpoint::Endpoint) -> Result<T, endpoint::Error>,
    ) -> Result<T> {
        self.inner.call(|inner| call(inner).map_err(Error::of_endpoint))
    }

    /// What carries the connection: `shm`, `verbs`, `fabric` or `tcp`.
    pub fn transport(&self) -> &'static str {
        self.transport
    }

    /// The longest message that both ends allow.
    pub fn max_message_size(&self) -> usize {
        self.max_message_size
    }

    /// What has passed through it, and what is waiting.
    pub fn counters(&self) -> Result<crate::Counters> {
        self.call(|inner| Ok(inner.counters()))
    }

    /// Sends a copy of `message`, which may be empty.
    ///
    /// It waits while the peer has no room, for ever if there is no `timeout`. If the time runs out,
    /// nothing of the message has been sent.
    pub fn send(&self, message: &[u8], timeout: Option<Duration>) -> Result<()> {
        self.call(|inner| inner.send(message.into(), bounded(timeout)))
    }

    /// [`send`](Self::send) for the bytes of a [`Buffer`].
    pub fn send_buffer(&self, message: &Buffer, timeout: Option<Duration>) -> Result<()> {
        // SAFETY: a send has its own copy when it returns.
        let bytes = unsafe { message.bytes(false) }?.as_source();
        self.call(|inner| inner.send(bytes, bounded(timeout)))
    }

    /// Waits for the next message, for ever if there is no `timeout`. Once the connection has ended
    /// and no message is left, the error is [`Disconnected`](crate::ErrorKind::Disconnected).
    pub fn receive(&self, timeout: Option<Duration>) -> Result<Vec<u8>> {
        let (mut message, started) = (Vec::new(), Instant::now());
        // A message that does not fit stays, and another thread may take it before we ask again.
        loop {
            let left = bounded(timeout).map(|timeout| timeout.saturating_sub(started.elapsed()));
            let len = self.call(|inner| inner.receive(message.as_mut_slice().into(), left))?;
            if len <= message.len() {
                message.truncate(len);
                return Ok(message);
            }
            message = zeroed(len)?;
        }
    }

    /// Waits until the connection has ended, for any reason. Messages may still be waiting.
    pub fn wait_disconnect(&self, timeout: Option<Duration>) -> Result<()> {
        self.call(|inner| inner.await_end(bounded(timeout)))
    }

    /// A descriptor for an event loop, which is readable while any of `interest` holds, and once the
    /// connection has ended. It must not be read. The same interest gives the same descriptor.
    ///
    /// A send, a receive or a wait with a timeout of zero never waits.
    pub fn fd(&self, interest: Interest) -> Result<BorrowedFd<'_>> {
        let inner = self.inner.get()?;
        inside_call(|| inner.fd(interest)).map_err(Error::of_endpoint)
    }

    /// Does the work that is ready on this thread, and says whether this endpoint's own sends and
    /// transfers have moved.
    ///
    /// No program needs to call it. An event loop that has nothing else to do can, to spare a
    /// transfer the wake-ups of the library's thread, which stands by until a few milliseconds after
    /// the last call or until [`hand_over`](Self::hand_over).
    pub fn progress(&self) -> Result<bool> {
        self.call(|it| Ok(it.progress()))
    }

    /// Leaves the work to the library's thread again at once, after calls of
    /// [`progress`](Self::progress).
    pub fn hand_over(&self) -> Result<()> {
        self.call(|it| {
            it.hand_over();
            Ok(())
        })
    }

    /// Lends a [`Buffer`], or something like a `Vec<u8>` that makes one, to the peer and to nobody
    /// else. The window keeps the buffer until it is dropped.
    pub fn lend(&self, buffer: impl Into<Buffer>, rights: Rights) -> Result<Window> {
        Window::new(&self.inner, buffer.into(), rights)
    }

    /// Lends `bytes` to the peer while `scope` runs. When this returns, also by a panic, the window
    /// has been taken back, and nothing touches the bytes again.
    ///
    /// They cannot be used meanwhile:
    ///
    /// ```compile_fail,E0502
    /// # fn lend(endpoint: photon::Endpoint) {
    /// let mut bytes = [0; 4];
    /// endpoint.with_window(&mut bytes, photon::Rights::Write, |_| bytes.to_vec());
    /// # }
    /// ```
    ///
    /// The window cannot leave the scope:
    ///
    /// ```compile_fail,E0521
    /// # fn lend(endpoint: photon::Endpoint) {
    /// let mut kept = None;
    /// endpoint.with_window(&mut [0; 4], photon::Rights::Write, |window| kept = Some(window));
    /// # }
    /// ```
    pub fn with_window<T>(
        &self,
        bytes: &mut [u8],
        rights: Rights,
        scope: impl FnOnce(&Window) -> T,
    ) -> Result<T> {
        // SAFETY: `scope` has only a shared reference to the window, which never gives its buffer out.
        // So both are dropped in this call.
        let buffer = unsafe { Buffer::from_raw_parts(bytes.as_mut_ptr(), bytes.len(), true, ()) };
        self.lend(buffer, rights).map(|window| scope(&window))
    }

    /// Delivers what was sent, ends the connection and takes its windows back. Transfers and calls
    /// that are under way fail, and so do later ones.
    ///
    /// It fails if messages were lost, and says how many. It is no error that the peer has closed
    /// or died.
    pub fn close(&self) -> Result<()> {
        on_large_stack(|| self.call(endpoint::Endpoint::close))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Ok(inner) = self.inner.get() {
            on_large_stack(|| {
                inside_call(|| {
                    // A window or a transfer may keep `inner` for longer. A loss has been logged.
                    let _ = inner.close();
                    ENDPOINTS.remove(inner);
                });
            });
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Endpoint").field("transport", &self.transport).finish_non_exhaustive()
    }
}
