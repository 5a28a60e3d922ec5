//! The transports that one rank has opened.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::shm::Shm;
use super::tcp::Tcp;
use super::{Attention, HalfLink, Introduction, Transport};
use crate::Rank;
use crate::error::{Fault, OsError};
use crate::settings::TransportKind;
use crate::sys::heap;

/// A rank's transports, best first.
#[derive(Default)]
pub struct Transports {
    all: Vec<Arc<dyn Transport>>,
    /// Known by name, because every probe polls it.
    shm: Option<Arc<Shm>>,
    /// Known by name, because its connections come to the control sockets' port.
    tcp: Option<Arc<Tcp>>,
    others: Vec<Arc<dyn Transport>>,
    /// Some other transport has had a link, and so is worth polling.
    others_used: AtomicBool,
}

impl Transports {
    /// Adds shared memory as the next best.
    pub fn add_shm(&mut self, shm: Arc<Shm>) {
        self.shm = Some(shm.clone());
        self.all.push(shm);
    }

    /// Adds TCP as the next best.
    pub fn add_tcp(&mut self, tcp: Arc<Tcp>) {
        self.tcp = Some(tcp.clone());
        self.add(tcp);
    }

    /// TCP, if it is among them.
    pub fn tcp(&self) -> Option<&Tcp> {
        self.tcp.as_deref()
    }

    /// Adds any other transport as the next best.
    pub fn add(&mut self, transport: Arc<dyn Transport>) {
        self.others.push(transport.clone());
        self.all.push(transport);
    }

    /// Shared memory, if it is among them.
    pub fn shm(&self) -> Option<&Arc<Shm>> {
        self.shm.as_ref()
    }

    /// Each of them, best first.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<dyn Transport>> {
        self.all.iter()
    }

    /// Makes our half of a link by the transport of that `kind`.
    pub fn prepare(
        &self,
        kind: TransportKind,
        with: Introduction,
    ) -> Result<Box<dyn HalfLink>, Fault> {
        let transport = self.iter().find(|each| each.kind() == kind).ok_or(Fault::NoPath)?;
        if heap::is_short() {
            return Err(Fault::Connect(OsError(libc::ENOMEM)));
        }
        self.others_used.fetch_or(kind != TransportKind::Shm, SeqCst);
        transport.clone().prepare(with)
    }

    /// Whether a poll that finds nothing makes no system call.
    pub fn are_cheap_to_poll(&self) -> bool {
        !self.others_used.load(Relaxed)
    }

    /// See [`Transport::poll`].
    #[inline(always)]
    pub fn poll(&self, news: &mut dyn FnMut(Rank)) {
        if let Some(shm) = &self.shm {
            shm.poll(news);
        }
        if self.others_used.load(Relaxed) {
            self.poll_others(news);
        }
    }

    #[inline(never)]
    fn poll_others(&self, news: &mut dyn FnMut(Rank)) {
        self.others.iter().for_each(|each| each.poll(news));
    }

    /// See [`Transport::set_attention`].
    pub fn set_attention(&self, attention: Attention) {
        self.iter().for_each(|each| each.set_attention(attention));
    }
}
