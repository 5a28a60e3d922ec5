//! The clients that a listener has admitted, and that its program has yet to take.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::deadline::Deadline;
use super::{Endpoint, Error};
use crate::sys::poller::Bell;
use crate::sys::stream::Stream;

/// With so many, further clients wait in the kernel's queue.
const LONGEST: usize = 128;

#[derive(Default)]
struct Queue {
    /// The sockets of those whose links are being made.
    arriving: Vec<Arc<Stream>>,
    ready: VecDeque<Endpoint>,
    is_closed: bool,
}

pub struct Backlog {
    queue: Mutex<Queue>,
    changed: Condvar,
    /// Rung when there may be room again, and at the close.
    pub bell: Bell,
}

impl Backlog {
    pub fn new() -> io::Result<Self> {
        Ok(Self { queue: Mutex::default(), changed: Condvar::new(), bell: Bell::new()? })
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_closed(&self) -> bool {
        self.lock().is_closed
    }

    pub fn has_room(&self) -> bool {
        let queue = self.lock();
        queue.arriving.len() + queue.ready.len() < LONGEST
    }

    /// Keeps a place for a client until its [`arrive`](Self::arrive).
    pub fn expect(&self, socket: &Arc<Stream>) {
        let mut queue = self.lock();
        if queue.is_closed {
            socket.hang_up();
        }
        queue.arriving.push(socket.clone());
    }

    /// The client on `socket` is connected, or has failed.
    pub fn arrive(&self, socket: &Arc<Stream>, mut endpoint: Option<Endpoint>) {
        let mut queue = self.lock();
        queue.arriving.retain(|other| !Arc::ptr_eq(other, socket));
        if !queue.is_closed {
            queue.ready.extend(endpoint.take());
        }
        drop(queue);
        self.changed.notify_one();
        self.bell.ring();
        endpoint.into_iter().for_each(Endpoint::abandon);
    }

    pub fn take(&self, deadline: Deadline) -> Result<Endpoint, Error> {
        let is_barren = |queue: &mut Queue| queue.ready.is_empty() && !queue.is_closed;
        let waited = self.changed.wait_timeout_while(self.lock(), deadline.left(), is_barren);
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        match queue.ready.pop_front() {
            Some(oldest) => {
                self.bell.ring();
                Ok(oldest)
            }
            None if queue.is_closed => Err(Error::Closed("listener")),
            None => Err(Error::TimedOut("a client")),
        }
    }

    /// Ends every wait, and gives the clients that were never taken.
    pub fn close(&self) -> VecDeque<Endpoint> {
        let mut queue = self.lock();
        queue.is_closed = true;
        queue.arriving.iter().for_each(|socket| socket.hang_up());
        self.changed.notify_all();
        self.bell.ring();
        std::mem::take(&mut queue.ready)
    }
}
