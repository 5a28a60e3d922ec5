//! A link of any transport.
//!
//! A short message over shared memory costs so little that an indirect call, and the inlining that
//! it prevents, would be a large part of it. So that transport is known by name here.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::shm::{Channel, ShmLink};
use super::{Admission, Link, Sink, Tripwire};
use crate::error::Fault;
use crate::memory::Remote;
use crate::sys::bytes::Source;
use crate::sys::sync::rarely;

/// Owns a [`Link`]. The methods that every message uses bypass the vtable where they can.
pub enum AnyLink {
    /// Shared memory.
    Shm(Box<ShmLink>),
    /// Any other transport.
    Other(Box<dyn Link>),
}

/// Shares a [`Tripwire`].
pub enum AnyTripwire {
    /// Shared memory.
    Shm(Arc<Channel>),
    /// Any other transport.
    Other(Arc<dyn Tripwire>),
}

macro_rules! dispatch {
    ($any:expr, $inner:ident => $call:expr) => {
        match $any {
            Self::Shm($inner) => $call,
            Self::Other($inner) => {
                rarely(());
                $call
            }
        }
    };
}

impl AnyLink {
    /// See [`Link::try_put`].
    #[inline(always)]
    pub fn try_put(
        &mut self,
        data: Source<'static>,
        to: Remote,
        word: u64,
        packed: bool,
    ) -> Admission {
        dispatch!(self, link => link.try_put(data, to, word, packed))
    }

    /// See [`Link::try_receive`].
    #[inline(always)]
    pub fn try_receive(&mut self) -> Option<u64> {
        dispatch!(self, link => link.try_receive())
    }

    /// See [`Link::poll`].
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        dispatch!(self, link => link.poll(sink))
    }

    /// See [`Link::is_busy`].
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        dispatch!(self, link => link.is_busy())
    }
}

impl AnyTripwire {
    /// See [`Tripwire::is_tripped`].
    #[inline(always)]
    pub fn is_tripped(&self) -> bool {
        dispatch!(self, wire => wire.is_tripped())
    }
}

impl Deref for AnyLink {
    type Target = dyn Link;

    #[inline]
    fn deref(&self) -> &Self::Target {
        dispatch!(self, link => &**link)
    }
}

impl DerefMut for AnyLink {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        dispatch!(self, link => &mut **link)
    }
}
