//! Scattered reads and writes of a peer's window, blocking and posted.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use super::arguments::{Direction, Out, address_of, check_range, read_timeout};
use super::boundary::Call;
use super::handles::{ENDPOINTS, photonEndpoint};
use super::pieces::read_pieces;
use super::types::*;
use super::windows::read_window;
use crate::endpoint::{Endpoint, Error, Request, TransferId};

/// The arguments that say what a transfer moves.
struct Arguments {
    direction: Direction,
    data: *const c_void,
    size: u64,
    remote: *const photon_window_t,
    pieces: *const photon_piece_t,
    count: u64,
}

impl Arguments {
    /// It takes no longer for a large buffer: the link checks the pages of the pieces.
    ///
    /// # Safety
    /// Each pointer must be null or sound, and `data` must stay so until the transfer has ended.
    unsafe fn read(self) -> Result<Request, Error> {
        let address = address_of(self.data.cast_mut());
        check_range(address, self.size, "the buffer")?;
        // SAFETY: the caller's condition.
        unsafe {
            let (local, window) =
                (self.direction.local(address, self.size), read_window(self.remote)?);
            Request::scattered(local, window, read_pieces(self.pieces, self.count)?)
        }
    }

    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn carry_out(self, call: Call, ep: photonEndpoint) -> c_int {
        // SAFETY: the caller's condition.
        ENDPOINTS.run(call, ep, |endpoint| endpoint.carry_out(&unsafe { self.read() }?))
    }

    /// # Safety
    /// As for [`read`](Self::read), and `out` must be null or writable.
    unsafe fn post(self, call: Call, ep: photonEndpoint, out: *mut photon_transfer) -> c_int {
        // SAFETY: the caller's condition.
        ENDPOINTS.run(call, ep, |endpoint| unsafe {
            let out = Out::required(out, "the transfer's pointer")?;
            out.set(0);
            out.set(endpoint.post(&self.read()?)?.0);
            Ok(())
        })
    }
}

/// Writes `count` pieces of the `size` bytes at `data` into the peer's window, as one operation, and
/// returns once they are there.
///
/// The pieces' offsets count from `data` and from the start of the window. All are checked before any
/// moves, and where they overlap in the window the later one wins. It is otherwise like
/// `photon_window_write`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_write_pieces(
    ep: photonEndpoint,
    data: *const c_void,
    size: u64,
    remote: *const photon_window_t,
    pieces: *const photon_piece_t,
    count: u64,
) -> c_int {
    let arguments = Arguments { direction: Direction::Put, data, size, remote, pieces, count };
    // SAFETY: the caller's pointers are null or sound, and nothing uses them after the call.
    unsafe { arguments.carry_out(Call("photon_window_write_pieces"), ep) }
}

/// Reads `count` pieces of the peer's window into the `size` bytes at `data`. It is otherwise like
/// `photon_window_write_pieces`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_read_pieces(
    ep: photonEndpoint,
    data: *mut c_void,
    size: u64,
    remote: *const photon_window_t,
    pieces: *const photon_piece_t,
    count: u64,
) -> c_int {
    let arguments = Arguments { direction: Direction::Get, data, size, remote, pieces, count };
    // SAFETY: the caller's pointers are null or sound, and nothing uses them after the call.
    unsafe { arguments.carry_out(Call("photon_window_read_pieces"), ep) }
}

/// Starts what `photon_window_write_pieces` does, and returns without waiting.
///
/// `remote` and `pieces` are free again on return. `data` is in use until a test or a wait has
/// reported the transfer's end, or it has been cancelled, or the endpoint closed. The transfer needs
/// no further call to go on, and takes effect in order with the endpoint's others and its messages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_post_write(
    ep: photonEndpoint,
    data: *const c_void,
    size: u64,
    remote: *const photon_window_t,
    pieces: *const photon_piece_t,
    count: u64,
    out: *mut photon_transfer,
) -> c_int {
    let arguments = Arguments { direction: Direction::Put, data, size, remote, pieces, count };
    // SAFETY: the caller's pointers are null or sound, and `data` stays so until the end.
    unsafe { arguments.post(Call("photon_window_post_write"), ep, out) }
}

/// Starts what `photon_window_read_pieces` does. It is otherwise like `photon_window_post_write`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_post_read(
    ep: photonEndpoint,
    data: *mut c_void,
    size: u64,
    remote: *const photon_window_t,
    pieces: *const photon_piece_t,
    count: u64,
    out: *mut photon_transfer,
) -> c_int {
    let arguments = Arguments { direction: Direction::Get, data, size, remote, pieces, count };
    // SAFETY: the caller's pointers are null or sound, and `data` stays so until the end.
    unsafe { arguments.post(Call("photon_window_post_read"), ep, out) }
}

/// The result of a transfer that ends within `timeout`, which is then freed.
fn take_result(
    endpoint: &Endpoint,
    transfer: photon_transfer,
    timeout: Option<Duration>,
) -> Option<Result<(), Error>> {
    let id = TransferId(transfer);
    endpoint.await_transfer(id, timeout).inspect(|_| endpoint.forget(id))
}

/// Sets `*flag` to 0 if a transfer is under way. Otherwise it sets it to 1, frees the transfer and
/// returns its result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_transfer_test(
    ep: photonEndpoint,
    transfer: photon_transfer,
    flag: *mut c_int,
) -> c_int {
    ENDPOINTS.run(Call("photon_transfer_test"), ep, |endpoint| {
        // SAFETY: the caller's pointer is null or writable.
        let flag = unsafe { Out::required(flag, "the flag's pointer") }?;
        let result = take_result(endpoint, transfer, Some(Duration::ZERO));
        flag.set(result.is_some().into());
        result.unwrap_or(Ok(()))
    })
}

/// Waits for a transfer to end, frees it and returns its result. After `PHOTON_ERROR_TIMEOUT` it is
/// still under way.
///
/// No timer ends a transfer while the peer is only slow or stopped.
#[unsafe(no_mangle)]
pub extern "C" fn photon_transfer_wait(
    ep: photonEndpoint,
    transfer: photon_transfer,
    timeout_ms: c_int,
) -> c_int {
    ENDPOINTS.run(Call("photon_transfer_wait"), ep, |endpoint| {
        let result = take_result(endpoint, transfer, read_timeout(timeout_ms)?);
        result.unwrap_or(Err(Error::TRANSFER_TIMED_OUT))
    })
}

/// Ends a transfer and frees it. Once this has returned, its buffer is not touched again.
///
/// Any part of the transfer may have been done, and bytes of a write that had left may still land.
/// The call does not wait for the peer's process, and the connection carries on. A wait for the
/// transfer on another thread returns `PHOTON_ERROR`.
#[unsafe(no_mangle)]
pub extern "C" fn photon_transfer_cancel(ep: photonEndpoint, transfer: photon_transfer) -> c_int {
    ENDPOINTS.run(Call("photon_transfer_cancel"), ep, |endpoint| {
        let id = TransferId(transfer);
        endpoint.cancel(id).map(|()| endpoint.forget(id))
    })
}
