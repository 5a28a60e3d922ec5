//! The C interface, which the check goes through as a program would.

use std::ffi::{CStr, c_int};
use std::net::Ipv6Addr;
use std::ptr;
use std::time::Duration;

use photon::Rank;
use photon::internals::Destination;
use photon::internals::abi::types::*;
use photon::internals::abi::{self, photon_get_with_completion, photon_put_with_completion};

/// Registered memory, in a form that can be sent to other ranks: its address and its key.
pub type Window = (usize, u64, u64);

/// A peer, its window, and an offset in that.
pub type Remote = (Rank, Window, usize);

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

    /// The name and the address of what this rank sends to the farthest ranks through.
    pub fn device(&self) -> Option<(String, String)> {
        let (mut name, mut gid) = (ptr::null_mut(), photon_addr_t { raw: [0; 16] });
        // SAFETY: there is room for the pointer and the address. The name lasts as long as the job.
        unsafe {
            check(abi::photon_get_dev_name(&mut name)).ok()?;
            check(abi::photon_get_dev_addr(libc::AF_INET6, &mut gid)).ok()?;
            let address = Ipv6Addr::from(gid.raw).to_canonical();
            Some((CStr::from_ptr(name).to_string_lossy().into_owned(), address.to_string()))
        }
    }

    /// Copies between `local`, which is exposed, and the `remote` place, and waits.
    pub fn transfer(
        &mut self,
        direction: Direction,
        local: Destination<'static>,
        remote: Remote,
        timeout: Duration,
    ) -> Result<(), String> {
        let id = self.post(direction, local, remote)?;
        match self.next_completion(remote.0, timeout)? {
            completed if completed == id => Ok(()),
            completed => Err(format!("transfer {id} completed as {completed}")),
        }
    }

    /// Starts such a copy, and gives its local id.
    pub fn post(
        &mut self,
        direction: Direction,
        local: Destination<'static>,
        remote: Remote,
    ) -> Result<u64, String> {
        self.transfers += 1;
        post(direction, local, remote, self.transfers, PHOTON_REQ_PWC_NO_RCE)
            .map(|()| self.transfers)
    }

    /// Starts a put that gives the peer this `id`, and us none.
    pub fn put_with_id(
        &self,
        local: Destination<'static>,
        remote: Remote,
        id: u64,
    ) -> Result<(), String> {
        post(Direction::Put, local, remote, id, PHOTON_REQ_PWC_NO_LCE)
    }

    /// Waits for the next local id of a transfer with `peer`.
    pub fn next_completion(&self, peer: Rank, timeout: Duration) -> Result<u64, String> {
        wait(peer, PHOTON_PROBE_EVQ, timeout)
    }

    /// Waits for the next remote id from `peer`.
    pub fn next_id(&self, peer: Rank, timeout: Duration) -> Result<u64, String> {
        wait(peer, PHOTON_PROBE_LEDGER, timeout)
    }
}

fn post(
    direction: Direction,
    local: Destination<'static>,
    (peer, (address, key0, key1), offset): Remote,
    id: u64,
    flags: c_int,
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
    let id = photon_cid { value: id, size: 0 };
    // SAFETY: the descriptors are readable, and the local memory lives for ever.
    check(unsafe { post(peer, size, &mut here, &mut there, id, id, flags) })
}

fn wait(peer: Rank, queue: c_int, timeout: Duration) -> Result<u64, String> {
    let (mut found, mut id, mut source) = (0, photon_cid::default(), 0);
    let milliseconds = timeout.as_millis().try_into().unwrap_or(-1);
    // SAFETY: the outputs are writable or optional.
    check(unsafe {
        abi::photon_wait_completion(
            peer.cast_signed(),
            &mut found,
            ptr::null_mut(),
            &mut id,
            &mut source,
            None,
            queue,
            milliseconds,
        )
    })?;
    (found != 0)
        .then_some(id.value)
        .ok_or("a transfer did not complete within PHOTON_TIMEOUT".into())
}

impl Drop for Job {
    fn drop(&mut self) {
        abi::photon_finalize();
    }
}
