//! Why a network path does not lead to a peer. None of this shows that the peer has ended.

use std::fmt::{self, Display};
use std::net::{Ipv6Addr, SocketAddr};

use super::OsError;
use crate::sys::interfaces::as_ipv6;

/// What was seen of a TCP connection that failed, and what probably lies behind that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PathCause {
    #[error(
        "the connection was refused; the process is not running there, or a firewall or NAT is in \
         the way"
    )]
    Refused,
    #[error("a firewall rejects the connection; open the port (see PHOTON_TCP_PORTS)")]
    Rejected,
    #[error(
        "nothing answers; a link is down, or a firewall drops the packets (see PHOTON_TCP_PORTS)"
    )]
    NoAnswer,
    #[error("there is no route to that address; a link is down, or the address is behind NAT")]
    NoRoute,
    #[error(
        "this host has that address too, so the two are probably in containers behind NAT; give \
         them the hosts' network, or one that they share"
    )]
    OwnAddress,
    #[error("another program answers there; the address is behind NAT, or the port was reused")]
    WrongProgram,
    #[error(
        "the connection was reset, by a firewall or NAT, or by that host after an outage or the \
         end of the process"
    )]
    Reset,
    #[error("its host has stopped answering (PHOTON_TIMEOUT)")]
    Silent,
    #[error(
        "long packets are lost although its host answers; the MTU of an interface is probably \
         larger than a switch or tunnel on the path can carry"
    )]
    BlackHole,
    /// Linux's error numbers fit a byte, which keeps a [`Fault`](super::Fault) small.
    #[error("{}", OsError((*.0).into()))]
    Other(u8),
}

impl PathCause {
    /// What an `error` in connecting means.
    pub fn of_connecting(error: OsError) -> Self {
        match error.0 {
            libc::ECONNREFUSED => Self::Refused,
            libc::EACCES | libc::EPERM => Self::Rejected,
            libc::ETIMEDOUT => Self::NoAnswer,
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN | libc::EHOSTDOWN => {
                Self::NoRoute
            }
            libc::ECONNRESET | libc::EPIPE => Self::Reset,
            other => Self::Other(other as u8),
        }
    }
}

/// An address and port, and why a peer cannot be reached there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathFailure {
    host: Ipv6Addr,
    port: u16,
    /// How many more of the peer's addresses were tried.
    pub others: u8,
    /// What happened at this one.
    pub cause: PathCause,
}

impl PathFailure {
    /// The failure of the path to `address`.
    pub fn new(address: SocketAddr, cause: PathCause) -> Self {
        Self { host: as_ipv6(address.ip()), port: address.port(), others: 0, cause }
    }
}

impl Display for PathFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::new(self.host.to_canonical(), self.port).fmt(f)?;
        if self.others > 0 {
            write!(f, " (and {} more of its addresses)", self.others)?;
        }
        write!(f, ": {}", self.cause)
    }
}

impl std::error::Error for PathFailure {}
