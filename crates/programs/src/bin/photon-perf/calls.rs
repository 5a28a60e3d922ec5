//! The C interface, which the measurements go through as a program's would.

use std::ffi::{CStr, c_int, c_void};
use std::{mem, ptr};

use photon::internals::abi::types::*;
use photon::internals::abi::*;

/// The library's own words for a failure.
pub type Outcome<T = ()> = Result<T, String>;

const ID: photon_cid = photon_cid { value: 1, size: 0 };

#[inline]
fn check(code: c_int) -> Outcome {
    // SAFETY: it gives a C string, which lasts until the next call.
    let words = || unsafe { CStr::from_ptr(photon_last_error()) }.to_string_lossy().into_owned();
    if code == PHOTON_OK { Ok(()) } else { Err(words()) }
}

/// The initialized library.
pub struct Job {
    pub rank: usize,
    pub size: usize,
}

impl Job {
    /// Joins whatever job this process was started in, with every limit at its default.
    pub fn join() -> Outcome<Self> {
        // SAFETY: the limits are all integers. The config is writable, and has no pointers.
        unsafe {
            let cap = mem::transmute::<[c_int; 10], photon_cfg_cap_t>([-1; 10]);
            let mut config =
                photon_config_t { meta_exch: PHOTON_EXCH_TCP, cap, ..Default::default() };
            check(photon_init(&mut config))?;
            Ok(Self { rank: config.address as usize, size: config.nproc as usize })
        }
    }

    /// Sleeps until every rank has called this.
    pub fn barrier(&self) -> Outcome {
        let (mut request, none) = (0, ptr::null_mut());
        // SAFETY: the request is writable, and a barrier has no buffers.
        unsafe {
            check(photon_collective_init(
                PHOTON_COLL_BARRIER,
                ID,
                &mut request,
                PHOTON_REQ_PWC_NO_LCE,
            ))?;
            check(photon_collective_join(request, none, none, 0, PHOTON_INT8, none))
        }
    }

    /// Makes buffers of `len` bytes here and at the other of `ranks`, which must call this too.
    pub fn pair(&self, ranks: [usize; 2], len: usize, from_pool: bool) -> Outcome<Pair> {
        let (source, target, none) =
            (allocate(len, from_pool)?, allocate(len, from_pool)?, Default::default());
        let leads = self.rank == ranks[0];
        let (ranks, peer) = (ranks.map(|rank| rank as c_int), ranks[usize::from(leads)] as c_int);
        let mut pair =
            Pair { leads, ranks, peer, source, target, their_source: none, their_target: none };
        [pair.their_source, pair.their_target] = pair.swap([source, target])?[usize::from(leads)];
        Ok(pair)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        photon_finalize();
    }
}

/// Registered memory that lasts as long as the job, with every page touched.
fn allocate(len: usize, from_pool: bool) -> Outcome<photon_buffer_t> {
    let (mut buffer, mut key) =
        (photon_buffer_t { size: len as u64, ..Default::default() }, ptr::null());
    // SAFETY: the outputs are writable, and the memory is never freed or borrowed.
    unsafe {
        if from_pool {
            check(photon_pool_alloc(buffer.size, &mut buffer))?;
        } else {
            let start = libc::aligned_alloc(4096, len.next_multiple_of(4096));
            check(photon_register_buffer(start, buffer.size))?;
            check(photon_get_buffer_private(start, buffer.size, &mut key))?;
            (buffer.addr, buffer.priv_) = (start.expose_provenance(), *key);
        }
        start_of(&buffer).write_bytes(1, len);
    }
    Ok(buffer)
}

fn start_of(buffer: &photon_buffer_t) -> *mut c_void {
    ptr::with_exposed_provenance_mut(buffer.addr)
}

/// One of the two ranks that measure. No length may exceed that of its buffers.
pub struct Pair {
    /// Whether this is the one that starts each exchange.
    pub leads: bool,
    ranks: [c_int; 2],
    peer: c_int,
    source: photon_buffer_t,
    target: photon_buffer_t,
    their_source: photon_buffer_t,
    their_target: photon_buffer_t,
}

/// Makes a call of the library's whose pointers are to locals and to the pair's buffers.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: the locals outlive the call, and the buffers every operation on them.
        check(unsafe { $function($($argument),*) })
    };
}

impl Pair {
    /// Both ranks' values, the leader's first. `T` must be plain data.
    pub fn swap<T: Copy>(&mut self, mut ours: T) -> Outcome<[T; 2]> {
        let (mut both, mut request, ranks) = ([ours; 2], 0, self.ranks.as_mut_ptr().cast());
        let (input, output, len) =
            ((&raw mut ours).cast(), both.as_mut_ptr().cast(), size_of::<T>() as c_int);
        call!(photon_collective_init_new_comm(
            ranks,
            2,
            0,
            PHOTON_COLL_ALLGATHER,
            ID,
            &mut request,
            PHOTON_REQ_PWC_NO_LCE
        ))?;
        call!(photon_collective_join(request, input, output, len, PHOTON_UINT8, ptr::null_mut()))
            .map(|()| both)
    }

    pub fn transport(&self) -> Outcome<String> {
        let mut name = ptr::null();
        call!(photon_peer_transport(self.peer, &mut name))?;
        // SAFETY: it is a static C string.
        Ok(unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned())
    }

    #[inline]
    pub fn put(&mut self, len: usize, flags: c_int) -> Outcome {
        call!(photon_put_with_completion(
            self.peer,
            len as u64,
            &mut self.source,
            &mut self.their_target,
            ID,
            ID,
            flags
        ))
    }

    #[inline]
    pub fn get(&mut self, len: usize) -> Outcome {
        let (here, there) = (&raw mut self.target, &raw mut self.their_source);
        call!(photon_get_with_completion(
            self.peer,
            len as u64,
            here,
            there,
            ID,
            ID,
            PHOTON_REQ_PWC_NO_RCE
        ))
    }

    #[inline]
    pub fn add(&mut self, len: usize) -> Outcome {
        let (mut here, there) =
            (photon_buffer_t { size: len as u64, ..self.source }, &raw mut self.their_target);
        let datatype = if len.is_multiple_of(8) { PHOTON_UINT64 } else { PHOTON_UINT8 };
        call!(photon_atomic(
            self.peer,
            &mut here,
            there,
            datatype,
            PHOTON_ATOMIC_SUM,
            1,
            1,
            PHOTON_REQ_PWC_NO_RCE
        ))
    }

    /// Takes the next id from `queue`.
    #[inline]
    pub fn await_id(&mut self, queue: c_int) -> Outcome {
        let (mut found, mut id, mut source) = (0, ID, 0);
        self.spin(|_| {
            call!(photon_probe_completion(
                PHOTON_ANY_SOURCE,
                &mut found,
                ptr::null_mut(),
                &mut id,
                &mut source,
                None,
                queue
            ))?;
            Ok(found != 0)
        })
    }

    /// A probe of a peer that has died just finds nothing, so this asks now and then.
    #[inline]
    fn spin(&mut self, mut is_done: impl FnMut(&mut Self) -> Outcome<bool>) -> Outcome {
        loop {
            for _ in 0..100_000 {
                if is_done(self)? {
                    return Ok(());
                }
            }
            check(photon_peer_status(self.peer))?;
        }
    }

    pub fn send(&mut self, len: usize) -> Outcome<photon_rid> {
        let mut to =
            photon_addr_t { global: photon_addr_global_t { prefix: 0, proc_id: self.peer as u64 } };
        let mut request = 0;
        call!(photon_send(&mut to, start_of(&self.source), len as u64, 0, &mut request))
            .map(|()| request)
    }

    pub fn receive(&mut self) -> Outcome {
        // SAFETY: a status is all integers.
        let (mut found, mut status) = (0, unsafe { mem::zeroed::<photon_status_t>() });
        self.spin(|_| {
            call!(photon_probe(ptr::null_mut(), &mut found, &mut status)).map(|()| found != 0)
        })?;
        call!(photon_recv(status.request, start_of(&self.target), self.target.size, 0))
    }

    pub fn offer(&mut self, len: usize) -> Outcome<photon_rid> {
        let mut request = 0;
        call!(photon_post_send_buffer_rdma(
            self.peer,
            start_of(&self.source),
            len as u64,
            0,
            &mut request
        ))
        .map(|()| request)
    }

    /// Gets the peer's next offer, and has the FIN follow.
    pub fn take_offer(&mut self, len: usize) -> Outcome<photon_rid> {
        let mut handle = 0;
        call!(photon_wait_send_buffer_rdma(self.peer, len as u64, 0, &mut handle))?;
        call!(photon_post_os_get(handle, self.peer, start_of(&self.target), len as u64, 0, 0))?;
        check(photon_send_FIN(handle, self.peer, PHOTON_REQ_NIL)).map(|()| handle)
    }

    pub fn wait(&mut self, request: photon_rid) -> Outcome {
        check(photon_wait(request))
    }
}
