//! The types and constants of endpoints.

use std::ffi::{c_char, c_int, c_void};

/// The peer may read the window.
pub const PHOTON_WINDOW_READ: c_int = 1;
/// The peer may write it.
pub const PHOTON_WINDOW_WRITE: c_int = 2;
/// Not for programs: how this header has `photon_window_register` refuse a size.
pub const PHOTON_WINDOW_TOO_LARGE_: c_int = 0x4000_0000;

/// A window's wire bytes have the least significant byte of each member first, as in SMB Direct.
pub const PHOTON_WINDOW_LITTLE_ENDIAN: c_int = 0;
/// They have the most significant first.
pub const PHOTON_WINDOW_BIG_ENDIAN: c_int = 1;

/// How many wire bytes a window has.
pub const PHOTON_WINDOW_WIRE_SIZE: c_int = 16;

/// For `photon_endpoint_fd`: a message is waiting to be received.
pub const PHOTON_ENDPOINT_RECV: c_int = 1;
/// A send would not wait.
pub const PHOTON_ENDPOINT_SEND: c_int = 2;
/// A posted transfer has ended, and has yet to be freed by a test, a wait or a cancel.
pub const PHOTON_ENDPOINT_TRANSFER: c_int = 4;

/// Names a posted read or write of one endpoint. It is never 0.
pub type photon_transfer = u64;

/// For the log callback: a call has failed.
pub const PHOTON_LOG_ERROR: c_int = 1;
/// Something works, but probably not as intended, or a connection has broken.
pub const PHOTON_LOG_WARN: c_int = 2;
/// A connection has begun or ended, or a caller was turned away.
pub const PHOTON_LOG_INFO: c_int = 3;

/// Names a range that one endpoint has lent to its peer.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct photon_window_t {
    /// Where it starts, as its owner counts.
    pub offset: u64,
    /// The key that the peer must show to use it.
    pub token: u32,
    /// How many bytes it has, or all ones from 4 GiB on.
    pub length: u32,
}

/// The options of an endpoint, or of all that a listener accepts. A member that is 0 has its default.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct photon_endpoint_options_t {
    /// The size of this struct, by which later releases tell what it has. 0 means the members up to
    /// `log_context`.
    pub size: u32,
    /// The messages that may wait here for the network (16).
    pub send_depth: u32,
    /// The messages that may wait here to be received (16). The peer's sends then wait, as they do
    /// once the messages here take up `PHOTON_MAX_UNRECEIVED` bytes.
    pub receive_depth: u32,
    /// The longest message (1 MiB). The lower of the two ends' limits holds for both.
    pub max_message_size: u32,
    /// The blocking reads that may be under way in each direction (16, at most 255). The lower of the
    /// two ends' limits holds, and further reads wait.
    pub max_reads: u32,
    /// How long the peer may be silent when it owes an answer (`PHOTON_TIMEOUT`).
    pub timeout_ms: u32,
    /// What the other end must prove that it knows (none). It is never sent.
    pub secret: *const c_void,
    /// How many bytes the secret has.
    pub secret_size: u64,
    /// Gets each message in place of standard error, whatever `PHOTON_LOG` says. Any thread may call
    /// it, until the listener and its endpoints have been closed.
    pub log:
        Option<unsafe extern "C" fn(context: *mut c_void, level: c_int, message: *const c_char)>,
    /// Its first argument.
    pub log_context: *mut c_void,
}
