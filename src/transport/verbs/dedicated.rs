//! Verbs for peers that are not trusted: each gets a protection domain and queues of its own.

use std::net::Ipv4Addr;
use std::sync::Arc;

use super::setup::{has_usable_port, open_dedicated};
use crate::error::{Fault, SetupError};
use crate::log;
use crate::settings::{Settings, TransportKind};
use crate::sys::fd::StandardReserved;
use crate::transport::adapter::AdapterTransport;
use crate::transport::{Connecting, Device, Setup, Transport};

/// Opens an adapter for each channel.
pub struct DedicatedVerbs {
    settings: Settings,
    reads: u8,
}

impl DedicatedVerbs {
    /// The transport for peers that may each have so many `reads` under way. It fails if the host
    /// has no port that the `settings` allow.
    pub fn new(settings: &Settings, reads: u8) -> Result<Self, SetupError> {
        has_usable_port(settings).map(|()| Self { settings: settings.clone(), reads })
    }
}

impl Transport for DedicatedVerbs {
    fn kind(&self) -> TransportKind {
        TransportKind::Verbs
    }

    fn device(&self) -> Device {
        Device::local(self.kind().c_name())
    }

    fn prepare(self: Arc<Self>, setup: Setup) -> Result<Box<dyn Connecting>, Fault> {
        // The library opens descriptors of its own.
        let _reserved = StandardReserved::enter();
        let near = setup.local_address.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let opened = open_dedicated(&self.settings, near, self.reads).map_err(|why| {
            log!(Warn, "cannot use verbs: {why}");
            Fault::Adapter("its port cannot be opened")
        });
        AdapterTransport::prepare_dedicated(opened?, setup)
    }
}
