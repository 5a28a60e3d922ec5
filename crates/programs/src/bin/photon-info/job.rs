//! The C interface, which the check goes through as a program would.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::time::Duration;

use photon::Rank;
use photon::internals::Destination;
use photon::internals::abi::types::*;
use photon::internals::abi::{self, photon_get_with_completion, photon_put_with_completion};

/// Registered memory, in a form that can be sent to other ranks: its address and its key.
pub type Window = (usize, u64, u64);

/// Which way a transfer goes.
#[derive(Clone, Copy)]
pub enum Direction {
    Put,
    Get,
}

/// The initialized library. Errors are its own words.
pub struct Job {
    transfers: u64,
}

fn check(code: c_int) -> Result<(), String> {
    if code == PHOTON_OK {
        return Ok(());
    }
    // SAFETY: it gives a C string, which lasts until the next call.
    Err(unsafe { CStr::from_ptr(abi::photon_last_error()) }.to_string_lossy().into_owned())
}

impl Job {
    /// Joins whatever job this process was started in.
    pub fn join() -> Result<Self, String> {
        let cap = photon_cfg_cap_t { max_rd: -1, small_pwc_size: -1, ..Default::default() };
        let mut config = photon_config_t { meta_exch: PHOTON_EXCH_TCP, cap, ..Default::default() };
        // SAFETY: the config is writable, and has no strings or callbacks.
        check(unsafe { abi::photon_init(&mut config) }).map(|()| Self { transfers: 0 })
    }

    /// Lets the other ranks read and write `memory`.
    pub fn expose(&self, memory: Destination<'static>) -> Result<Window, String> {
        let (address, len) = (memory.as_source().address(), memory.len() as u64);
        let mut key = ptr::null();
        // SAFETY: the memory lives for ever and is only copied. Key records do too.
        unsafe {
            check(abi::photon_register_buffer(address as _, len))?;
            check(abi::photon_get_buffer_private(address as _, len, &mut key))?;
            Ok((address, (*key).key0, (*key).key1))
        }
    }

    /// Starts connecting to `peer`. A failure shows in [`path`](Self::path).
    pub fn approach(&self, peer: Rank) {
        abi::photon_peer_status(peer.cast_signed());
    }

    /// The name of the transport to `peer`.
    pub fn path(&self, peer: Rank) -> Result<String, String> {
        let mut name = ptr::null();
        // SAFETY: there is room for the pointer, which is to a static C string.
        unsafe {
            check(abi::photon_peer_transport(peer.cast_signed(), &mut name))?;
            Ok(CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }

    /// Copies between `local`, which is exposed, and `offset` in the peer's window, and waits.
    pub fn transfer(
        &mut self,
        direction: Direction,
        local: Destination<'static>,
        (peer, (address, key0, key1), offset): (Rank, Window, usize),
        timeout: Duration,
    ) -> Result<(), String> {
        let (peer, size) = (peer.cast_signed(), local.len() as u64);
        let mut here =
            photon_buffer_t { addr: local.as_source().address(), size, ..Default::default() };
        let priv_ = photon_buffer_priv_t { key0, key1 };
        let mut there = photon_buffer_t { addr: address + offset, size, priv_ };
        let post = match direction {
            Direction::Put => photon_put_with_completion,
            Direction::Get => photon_get_with_completion,
        };
        self.transfers += 1;
        let id = photon_cid { value: self.transfers, size: 0 };
        // SAFETY: the descriptors are readable, and the local memory lives for ever.
        check(unsafe { post(peer, size, &mut here, &mut there, id, id, PHOTON_REQ_PWC_NO_RCE) })?;
        match next_completion(peer, timeout)? {
            Some(completed) if completed == id.value => Ok(()),
            Some(completed) => Err(format!("transfer {} completed as {completed}", id.value)),
            None => Err("a transfer did not complete within PHOTON_TIMEOUT".into()),
        }
    }
}

fn next_completion(peer: c_int, timeout: Duration) -> Result<Option<u64>, String> {
    let (mut found, mut id, mut source) = (0, photon_cid::default(), 0);
    let milliseconds = timeout.as_millis().try_into().unwrap_or(-1);
    // SAFETY: the outputs are writable or optional.
    check(unsafe {
        abi::photon_wait_completion(
            peer,
            &mut found,
            ptr::null_mut(),
            &mut id,
            &mut source,
            None,
            PHOTON_PROBE_EVQ,
            milliseconds,
        )
    })?;
    Ok((found != 0).then_some(id.value))
}

impl Drop for Job {
    fn drop(&mut self) {
        abi::photon_finalize();
    }
}
