//! The clients that a listener has admitted, and that its program has yet to take.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::shifts::Deadline;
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

    pub fn is_closed(&self) -> bool {
        self.queue.lock().is_closed
    }

    pub fn has_room(&self) -> bool {
        let queue = self.queue.lock();
        queue.arriving.len() + queue.ready.len() < LONGEST
    }

    /// Keeps a place for a client until its [`arrive`](Self::arrive).
    pub fn expect(&self, socket: &Arc<Stream>) {
        let mut queue = self.queue.lock();
        if queue.is_closed {
            socket.hang_up();
        }
        queue.arriving.push(socket.clone());
    }

    /// The client on `socket` is connected, or has failed.
    pub fn arrive(&self, socket: &Arc<Stream>, mut endpoint: Option<Endpoint>) {
        let mut queue = self.queue.lock();
        queue.arriving.retain(|other| !Arc::ptr_eq(other, socket));
        if !queue.is_closed {
            queue.ready.extend(endpoint.take());
        }
        drop(queue);
        self.changed.notify_one();
        self.bell.ring();
    }

    pub fn take(&self, deadline: Deadline) -> Result<Endpoint, Error> {
        let mut queue = self.queue.lock();
        let is_barren = |queue: &mut Queue| queue.ready.is_empty() && !queue.is_closed;
        self.changed.wait_while_until(&mut queue, is_barren, deadline.0);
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
        let mut queue = self.queue.lock();
        queue.is_closed = true;
        queue.arriving.iter().for_each(|socket| socket.hang_up());
        self.changed.notify_all();
        self.bell.ring();
        std::mem::take(&mut queue.ready)
    }
}
