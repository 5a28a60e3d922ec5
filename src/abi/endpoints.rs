//! Listening, connecting, and messages.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr;

use static_assertions::const_assert;

use super::arguments::{Out, address_of, lend, lend_mut, read_timeout};
use super::boundary::Call;
use super::endpoint_options::read_options;
use super::handles::{ENDPOINTS, LISTENERS, photonEndpoint, photonListener, run_logged};
use super::types::*;
use crate::api::process;
use crate::endpoint::{Endpoint, Error, Interest, Listener, Options};
use crate::error;
use crate::sys::bytes::LazyText;
use crate::sys::fd::StandardReserved;
use crate::sys::stack::on_large_stack;

const_assert!(
    PHOTON_ENDPOINT_RECV == Interest::RECEIVE.bits() as c_int
        && PHOTON_ENDPOINT_SEND == Interest::SEND.bits() as c_int
        && PHOTON_ENDPOINT_TRANSFER == Interest::TRANSFER.bits() as c_int
);

/// Runs a call that makes something from a host's name, which may be null, and options.
///
/// # Safety
/// Each pointer must be null or sound.
unsafe fn open<H>(
    call: Call,
    (host, options): (*const c_char, *const photon_endpoint_options_t),
    out: *mut *mut H,
    make: impl FnOnce(String, Options) -> Result<*mut H, Error>,
) -> c_int {
    let _reserved = StandardReserved::enter();
    // SAFETY: the caller's condition.
    on_large_stack(|| unsafe {
        let (out, options) = (Out::required(out, "the handle's pointer"), read_options(options));
        out.iter().for_each(|out| out.set(ptr::null_mut()));
        let logger = options.as_ref().map(|it| it.logger.clone()).unwrap_or_default();
        process::inside_call(|| {
            run_logged(call, &logger, || {
                let out = out?;
                make(LazyText::new(host).read(), options?).map(|handle| out.set(handle))
            })
        })
    })
}

/// Listens on `port` of `host`, which is a name or an address. Port 0 picks a free one.
///
/// A NULL or empty `host` means every address that `PHOTON_TCP_INTERFACE` allows. Clients can connect
/// from now on, before `photon_accept` is called. The options need not outlive the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_listen(
    host: *const c_char,
    port: u16,
    options: *const photon_endpoint_options_t,
    out: *mut photonListener,
) -> c_int {
    let listen = |host: String, options| {
        let host = Some(&*host).filter(|host| !host.is_empty());
        Ok(LISTENERS.add(Listener::open(process::context()?, host, port, options)?))
    };
    // SAFETY: the caller's pointers are null or sound.
    unsafe { open(Call("photon_listen"), (host, options), out, listen) }
}

/// Gives the port that a listener has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_listener_port(listener: photonListener, port: *mut u16) -> c_int {
    LISTENERS.run(Call("photon_listener_port"), listener, |listener| {
        // SAFETY: the caller's pointer is null or writable.
        unsafe { Out::required(port, "the port's pointer") }?.set(listener.port());
        Ok(())
    })
}

/// Gives a descriptor for `poll` or `epoll`, which is readable while a client is waiting.
///
/// `photon_accept` with a timeout of 0 never waits. The descriptor must not be read or closed, and is
/// closed with the listener.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_listener_fd(listener: photonListener, fd: *mut c_int) -> c_int {
    LISTENERS.run(Call("photon_listener_fd"), listener, |listener| {
        // SAFETY: the caller's pointer is null or writable.
        unsafe { Out::required(fd, "the descriptor's pointer") }?.set(listener.fd()?.as_raw_fd());
        Ok(())
    })
}

/// Waits for the next client. Its endpoint outlives the listener.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_accept(
    listener: photonListener,
    timeout_ms: c_int,
    out: *mut photonEndpoint,
) -> c_int {
    LISTENERS.run(Call("photon_accept"), listener, |listener| {
        // SAFETY: the caller's pointer is null or writable.
        let out = unsafe { Out::required(out, "the handle's pointer") }?;
        out.set(ptr::null_mut());
        out.set(ENDPOINTS.add(listener.accept(read_timeout(timeout_ms)?)?));
        Ok(())
    })
}

/// Gives the port up, and closes the connections that were never accepted.
///
/// A `photon_accept` that is waiting on another thread returns `PHOTON_ERROR_CLOSED`.
#[unsafe(no_mangle)]
pub extern "C" fn photon_listener_close(listener: photonListener) -> c_int {
    on_large_stack(|| {
        LISTENERS.retire(Call("photon_listener_close"), listener, |listener| {
            listener.close();
            Ok(())
        })
    })
}

/// Connects to the listener on `port` of `host`, which is a name or an address.
///
/// The timeout must allow for a few round trips. It fails at once if nothing listens there. The options need not outlive the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_connect(
    host: *const c_char,
    port: u16,
    options: *const photon_endpoint_options_t,
    timeout_ms: c_int,
    out: *mut photonEndpoint,
) -> c_int {
    let connect = |name: String, options| match host.is_null() {
        true => Err(error::Error::Null("the host").into()),
        false => Ok(ENDPOINTS.add(Endpoint::connect(
            process::context,
            (&name, port),
            options,
            read_timeout(timeout_ms)?,
        )?)),
    };
    // SAFETY: the caller's pointers are null or sound.
    unsafe { open(Call("photon_connect"), (host, options), out, connect) }
}

/// Gives what carries the connection: "shm", "verbs", "fabric" or "tcp".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_endpoint_transport(
    ep: photonEndpoint,
    name: *mut *const c_char,
) -> c_int {
    ENDPOINTS.run(Call("photon_endpoint_transport"), ep, |endpoint| {
        // SAFETY: the caller's pointer is null or writable.
        unsafe { Out::required(name, "the name's pointer") }?.set(endpoint.transport().as_ptr());
        Ok(())
    })
}

/// Fills `*out` with what has passed through the endpoint, and what is waiting. It works after the
/// connection has ended too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_endpoint_counters(
    ep: photonEndpoint,
    out: *mut photon_counters_t,
) -> c_int {
    ENDPOINTS.run(Call("photon_endpoint_counters"), ep, |endpoint| {
        // SAFETY: the caller's pointer is null or writable.
        unsafe { Out::required(out, "the counters' pointer") }?.set(endpoint.counters().into());
        Ok(())
    })
}

/// Gives the longest message that both ends allow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_endpoint_max_message_size(
    ep: photonEndpoint,
    size: *mut u64,
) -> c_int {
    ENDPOINTS.run(Call("photon_endpoint_max_message_size"), ep, |endpoint| {
        // SAFETY: the caller's pointer is null or writable.
        unsafe { Out::required(size, "the size's pointer") }?
            .set(endpoint.largest_message().into());
        Ok(())
    })
}

/// Gives a descriptor for `poll` or `epoll`, which is readable while any of `events` holds, and once
/// the connection has ended.
///
/// `events` is any of `PHOTON_ENDPOINT_RECV`, `PHOTON_ENDPOINT_SEND` and `PHOTON_ENDPOINT_TRANSFER`, and
/// the same events give the same descriptor. A call with a timeout of 0 never waits. The descriptor
/// must not be read or closed, and is closed with the endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_endpoint_fd(
    ep: photonEndpoint,
    events: c_int,
    fd: *mut c_int,
) -> c_int {
    ENDPOINTS.run(Call("photon_endpoint_fd"), ep, |endpoint| {
        // SAFETY: the caller's pointer is null or writable.
        let out = unsafe { Out::required(fd, "the descriptor's pointer") }?;
        let interest = u8::try_from(events).ok().and_then(Interest::from_bits);
        let interest =
            interest.ok_or(error::Error::Invalid { what: "the events", value: events })?;
        out.set(endpoint.fd(interest)?.as_raw_fd());
        Ok(())
    })
}

/// Sends a message, which may be empty. `data` may be reused as soon as the call returns.
///
/// It waits while the peer holds `receive_depth` unread messages or `PHOTON_MAX_UNRECEIVED` bytes of
/// them, and while memory is short. After `PHOTON_ERROR_TIMEOUT`, nothing of the message has been sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_endpoint_send(
    ep: photonEndpoint,
    data: *const c_void,
    size: u64,
    timeout_ms: c_int,
) -> c_int {
    ENDPOINTS.run(Call("photon_endpoint_send"), ep, |endpoint| {
        // SAFETY: the caller's bytes are readable.
        let bytes = unsafe { lend(data.expose_provenance(), size, "the message") }?;
        endpoint.send(bytes, read_timeout(timeout_ms)?)
    })
}

/// Receives the next message, and gives its length in `*size`.
///
/// If that exceeds `capacity`, the result is `PHOTON_ERROR` and the message stays. Once the
/// connection has ended and no message is left, it is `PHOTON_ERROR_CLOSED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_endpoint_recv(
    ep: photonEndpoint,
    data: *mut c_void,
    capacity: u64,
    size: *mut u64,
    timeout_ms: c_int,
) -> c_int {
    ENDPOINTS.run(Call("photon_endpoint_recv"), ep, |endpoint| {
        // SAFETY: the caller's pointers are null or writable.
        let (out, into) = unsafe {
            let out = Out::required(size, "the size's pointer")?;
            out.set(0);
            (out, lend_mut(address_of(data), capacity, "the buffer")?)
        };
        let size = endpoint.receive(into, read_timeout(timeout_ms)?)? as u64;
        out.set(size);
        let too_long = error::Error::MessageTooLong { size, room: capacity };
        if size <= capacity { Ok(()) } else { Err(too_long.into()) }
    })
}

/// Returns `PHOTON_OK` once the connection has ended, for any reason. Messages may still be waiting.
#[unsafe(no_mangle)]
pub extern "C" fn photon_endpoint_wait_disconnect(ep: photonEndpoint, timeout_ms: c_int) -> c_int {
    ENDPOINTS.run(Call("photon_endpoint_wait_disconnect"), ep, |endpoint| {
        endpoint.await_end(read_timeout(timeout_ms)?)
    })
}

/// Delivers what was sent, ends the connection, revokes its windows and frees the endpoint.
///
/// It needs no call of the peer's. If the peer's host takes nothing for the options' `timeout_ms`, the
/// result is `PHOTON_ERROR_TIMEOUT`, and the rest is done anyway. If a failure of the connection has
/// lost messages, it is an error too. `photon_last_error` then says how many were left for whom. It is
/// no error that the peer has closed or died. Calls that are waiting on other threads return
/// `PHOTON_ERROR_CLOSED`. Transfers are cancelled and freed, but a write still precedes the messages
/// that were sent after it. `exit` and a return from `main` deliver in the same way.
#[unsafe(no_mangle)]
pub extern "C" fn photon_endpoint_close(ep: photonEndpoint) -> c_int {
    on_large_stack(|| {
        ENDPOINTS.retire(Call("photon_endpoint_close"), ep, |endpoint| endpoint.close())
    })
}
