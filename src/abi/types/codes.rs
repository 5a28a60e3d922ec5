//! Results, flags and wildcards.

use std::ffi::c_int;

/// The call succeeded.
pub const PHOTON_OK: c_int = 0;
/// The call needs `photon_init` first.
pub const PHOTON_ERROR_NOINIT: c_int = 1;
/// The call failed. `photon_last_error` says why.
pub const PHOTON_ERROR: c_int = 2;
/// "Try again". No post returns it: what cannot go at once is queued.
pub const PHOTON_ERROR_RESOURCE: c_int = 4;
/// The time that `photon_wait_until` or a call on an endpoint or a listener was given has run out.
pub const PHOTON_ERROR_TIMEOUT: c_int = 16;
/// The endpoint's connection has ended, or the listener has been closed.
pub const PHOTON_ERROR_CLOSED: c_int = 32;

/// A flag for `photon_cancel`, which ignores its flags.
pub const PHOTON_SHUTDOWN: c_int = 8;

/// The ranks find each other over TCP, as under `photon-run`.
pub const PHOTON_EXCH_TCP: c_int = 0;
/// The ranks find each other through MPI, which the program has initialized.
pub const PHOTON_EXCH_MPI: c_int = 1;
/// The ranks find each other through the launcher's process management interface.
pub const PHOTON_EXCH_PMI: c_int = 2;
/// The ranks find each other through XSP. Not supported.
pub const PHOTON_EXCH_XSP: c_int = 4;
/// The ranks find each other through the callbacks in the config's `exch`.
pub const PHOTON_EXCH_EXTERNAL: c_int = 8;

/// Selects the buffers that peers have posted for sending.
pub const PHOTON_SEND_LEDGER: c_int = 0;
/// Selects the buffers that peers have posted for receiving.
pub const PHOTON_RECV_LEDGER: c_int = 1;

/// No flags.
pub const PHOTON_REQ_NIL: c_int = 0;
/// For `photon_send_FIN`: release the handle, whatever its state.
pub const PHOTON_REQ_COMPLETED: c_int = 1;
/// Do not report the local completion id.
pub const PHOTON_REQ_PWC_NO_LCE: c_int = 2;
/// Do not report the remote completion id.
pub const PHOTON_REQ_PWC_NO_RCE: c_int = 4;

/// No call takes this, here or in Photon 1.1. `photon_atomic_fetch` fetches and adds.
pub const PHOTON_AMO_FADD: c_int = 1;
/// No call takes this, here or in Photon 1.1. `photon_atomic_compare_swap` compares and swaps.
pub const PHOTON_AMO_CSWAP: c_int = 2;

/// Probe for local completions.
pub const PHOTON_PROBE_EVQ: c_int = 1;
/// Probe for remote completions.
pub const PHOTON_PROBE_LEDGER: c_int = 2;
/// Probe for both kinds of completion, local ones first.
pub const PHOTON_PROBE_ANY: c_int = 0xffff;

/// Matches every tag.
pub const PHOTON_ANY_TAG: c_int = -1;
/// Matches every rank.
pub const PHOTON_ANY_SOURCE: c_int = -1;
/// Matches every length. Passed as a length, it becomes `UINT64_MAX`.
pub const PHOTON_ANY_SIZE: c_int = -1;
