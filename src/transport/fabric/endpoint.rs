//! The one reliable-datagram endpoint that serves all peers, and its completion queue.
//!
//! Every method calls the provider, and so needs a large stack.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::abi::*;
use super::contexts::{Contexts, Purpose};
use super::domain::Domain;
use super::library::{Code, Functions, Owned, call, check};
use crate::error::Fault;
use crate::log;
use crate::sys::signal_handlers::Dispositions;
use crate::sys::stream::iovec;
use crate::transport::adapter::{Action, Event, QueueId, Receive, Work};

/// The longest address of any provider.
pub const LONGEST_NAME: usize = 256;

pub const POLL_BATCH: usize = 16;

const NONE: Any = ptr::null_mut();

/// Each member is closed before those that it is bound to.
pub struct Endpoint {
    raw: Owned<fid_ep>,
    peers: Owned<fid_av>,
    completions: Owned<fid_cq>,
    /// Nothing reads it: a peer that fails shows on its control socket.
    _errors: Option<Owned<fid_eq>>,
    domain: Arc<Domain>,
    functions: Arc<Functions>,
    /// The descriptor that the completion queue offers to sleep on.
    wait: Option<c_int>,
    /// How many more receives may be posted.
    receive_room: usize,
    pub contexts: Contexts,
    /// What has been read from the completion queue, and not yet reported.
    pub events: VecDeque<Event>,
}

impl Endpoint {
    /// An endpoint for a job of `size`, that will have at most so many `receives` posted.
    ///
    /// # Safety
    /// `info` must be the one that `domain` was opened with.
    pub unsafe fn open(
        functions: Arc<Functions>,
        domain: Arc<Domain>,
        info: NonNull<fi_info>,
        (size, receives): (u32, usize),
    ) -> Result<Self, Code> {
        let (info, contexts) = (info.as_ptr(), Contexts::new().ok_or(Code(libc::ENOMEM))?);
        // SAFETY: the caller's condition. Zeroed attributes are valid, and each `new` makes an
        // object.
        unsafe {
            let open_queue = |wait_obj| {
                let size = domain.offer.completion_entries(receives);
                let mut wanted =
                    fi_cq_attr { size, format: FI_CQ_FORMAT_MSG, wait_obj, ..mem::zeroed() };
                Owned::new(|made| call!(domain.raw, ops, cq_open(&mut wanted, made, NONE)))
            };
            let with_descriptor = open_queue(FI_WAIT_FD).and_then(|queue| {
                let mut wait: c_int = -1;
                call!(queue, fid.ops, control(FI_GETWAIT, (&raw mut wait).cast()))?;
                Ok((queue, (wait >= 0).then_some(wait)))
            });
            let (completions, wait) =
                with_descriptor.or_else(|_| open_queue(FI_WAIT_NONE).map(|queue| (queue, None)))?;
            let r#type = (*(*info).domain_attr).av_type;
            let mut wanted = fi_av_attr { r#type, count: size as usize, ..mem::zeroed() };
            let peers =
                Owned::new(|made| call!(domain.raw, ops, av_open(&mut wanted, made, NONE)))?;
            // Only writes need the delivery completion that was asked for, and each says so itself.
            (*(*info).tx_attr).op_flags = 0;
            // The shm provider sets signal handlers here. They must be gone before it makes its
            // file, which they would delete at any fault that the program itself handles.
            let dispositions = Dispositions::save();
            let raw = Owned::new(|made| call!(domain.raw, ops, endpoint(info, made, NONE)))?;
            drop(dispositions);
            call!(raw, fid.ops, bind(peers.fid(), 0))?;
            call!(raw, fid.ops, bind(completions.fid(), FI_SEND | FI_RECV))?;
            // efa aborts the process at an error that it has no queue to report in.
            let open_errors = || {
                let mut wanted: fi_eq_attr = mem::zeroed();
                Owned::new(|made| call!(domain.fabric, ops, eq_open(&mut wanted, made, NONE)))
            };
            let _errors = (domain.offer.provider == "efa").then(open_errors).transpose()?;
            _errors.iter().try_for_each(|it| call!(raw, fid.ops, bind(it.fid(), 0)).map(drop))?;
            call!(raw, fid.ops, control(FI_ENABLE, NONE))?;
            domain.bind_regions_to(raw.fid());
            let events = VecDeque::with_capacity(POLL_BATCH);
            Ok(Self {
                raw,
                peers,
                completions,
                _errors,
                domain,
                functions,
                wait,
                receive_room: receives,
                contexts,
                events,
            })
        }
    }

    pub fn name(&self) -> Result<Vec<u8>, Code> {
        let (mut name, mut len) = (vec![0; LONGEST_NAME], LONGEST_NAME);
        // SAFETY: the endpoint is open, and the buffer is as long as the call is told.
        unsafe { call!(self.raw, cm, getname(name.as_mut_ptr(), &mut len)) }?;
        name.truncate(len);
        Ok(name)
    }

    /// Gives the handle of the peer with this `name`.
    pub fn insert_address(&self, name: &[u8]) -> Result<u64, Fault> {
        // The provider takes no length, and some names are C strings.
        let (mut padded, mut handle) = ([0; LONGEST_NAME + 1], FI_ADDR_UNSPEC);
        padded.iter_mut().take(LONGEST_NAME).zip(name).for_each(|(to, &from)| *to = from);
        // SAFETY: the vector is open, and the buffer is longer than any name.
        match unsafe { call!(self.peers, ops, insert(padded.as_ptr(), 1, &mut handle, 0, NONE)) } {
            Ok(1) => Ok(handle),
            Ok(_) => Err(Fault::Adapter("the provider does not accept the peer's address")),
            Err(code) => Err(self.fault(code)),
        }
    }

    /// [`insert_address`](Self::insert_address) that first ends any connection to the peer.
    /// `ofi_rxm` would otherwise go on using one whose queue pair has failed.
    pub fn insert_address_afresh(&self, name: &[u8]) -> Result<u64, Fault> {
        let mut handle = self.insert_address(name)?;
        // SAFETY: the vector is open, and has just given the handle.
        unsafe { call!(self.peers, ops, remove(&mut handle, 1, 0)) }
            .map_err(|it| self.fault(it))?;
        self.insert_address(name)
    }

    /// Whether the provider has the target's processor stand in for the device's writes or reads.
    /// efa then tells the initiator nothing of a wrong key, and before 1.18 it cannot be asked.
    pub fn emulates_rdma(&self) -> bool {
        let is_emulated = |option| {
            let (mut answer, mut len) = (1_u8, 1);
            let into = (&raw mut answer).cast();
            // SAFETY: the endpoint is open, and the answer is a C `bool`.
            let _ =
                unsafe { call!(self.raw, ops, getopt(FI_OPT_ENDPOINT, option, into, &mut len)) };
            answer != 0
        };
        self.domain.offer.protocol() == "efa" && EFA_EMULATIONS.into_iter().any(is_emulated)
    }

    fn fault(&self, code: Code) -> Fault {
        Fault::Adapter(self.functions.explain(code))
    }

    /// Has `post` start an operation with a context. Says whether there was room for it.
    fn start(
        &mut self,
        purpose: Purpose,
        post: impl FnOnce(&Self, Any) -> Result<usize, Code>,
    ) -> Result<bool, Fault> {
        let Some(context) = self.contexts.take(purpose) else { return Ok(false) };
        let result = post(self, context).inspect_err(|_| _ = self.contexts.give_back(context));
        self.was_taken(result)
    }

    fn was_taken(&self, result: Result<usize, Code>) -> Result<bool, Fault> {
        match result {
            Ok(_) => Ok(true),
            Err(Code(FI_EAGAIN)) => Ok(false),
            Err(code) => Err(self.fault(code)),
        }
    }

    pub fn wants_receives(&self) -> bool {
        self.receive_room > 0
    }

    /// Says whether the provider had room for it. The endpoint must [want](Self::wants_receives)
    /// one.
    ///
    /// # Safety
    /// As for `Adapter::post_receives`.
    pub unsafe fn post_receive(&mut self, receive: &Receive) -> Result<bool, Fault> {
        let (bytes, descriptor) = (iovec(receive.bytes.as_source()), as_descriptor(receive.key));
        // SAFETY: the caller keeps the buffer valid, and the context outlives the operation.
        let is_posted = self.start(Purpose::Receive(receive.index), |this, context| unsafe {
            call!(
                this.raw,
                msg,
                recv(bytes.iov_base, bytes.iov_len, descriptor, FI_ADDR_UNSPEC, context)
            )
        })?;
        self.receive_room -= usize::from(is_posted);
        Ok(is_posted)
    }

    /// Says whether the provider had room for it.
    ///
    /// # Safety
    /// As for `Queue::post`.
    pub unsafe fn post(&mut self, queue: QueueId, peer: u64, work: &Work) -> Result<bool, Fault> {
        let bytes @ libc::iovec { iov_base: start, iov_len: len } = iovec(work.bytes);
        let Some(mut descriptor) = work.key.map(as_descriptor) else {
            // SAFETY: only sends go inline, and the call copies their bytes.
            return self.was_taken(unsafe { call!(self.raw, msg, inject(start, len, peer)) });
        };
        let is_transfer = !matches!(work.action, Action::Send);
        // SAFETY: the caller keeps the bytes valid, and the context outlives the operation.
        self.start(Purpose::Work { queue, slot: work.slot, is_transfer }, |this, context| unsafe {
            let (Action::Write(target) | Action::Read(target)) = work.action else {
                return call!(this.raw, msg, send(start, len, descriptor, peer, context));
            };
            let message = fi_msg_rma {
                msg_iov: &bytes,
                desc: &mut descriptor,
                iov_count: 1,
                addr: peer,
                rma_iov: &this.domain.locate(target.address, target.key, len),
                rma_iov_count: 1,
                context,
                data: 0,
            };
            match work.action {
                Action::Read(_) => call!(this.raw, rma, readmsg(&message, FI_COMPLETION)),
                _ => call!(this.raw, rma, writemsg(&message, FI_COMPLETION | FI_DELIVERY_COMPLETE)),
            }
        })
    }

    /// Lets the provider make progress, and adds a batch to the events. Says whether there may be
    /// more.
    #[inline]
    pub fn read_completions(&mut self) -> bool {
        let mut batch = [const { MaybeUninit::<fi_cq_msg_entry>::uninit() }; POLL_BATCH];
        // SAFETY: the queue is open, and the batch is as large as the call is told.
        match unsafe { call!(self.completions, ops, read(batch.as_mut_ptr().cast(), POLL_BATCH)) } {
            Ok(count) => {
                for entry in &batch[..count] {
                    // SAFETY: the call has written that many.
                    let entry = unsafe { entry.assume_init_ref() };
                    self.note(entry.op_context, Ok(entry.len));
                }
                count == POLL_BATCH
            }
            Err(Code(FI_EAVAIL)) => self.read_error(),
            Err(Code(FI_EAGAIN | libc::EINTR)) => false,
            Err(code) => {
                self.events.push_back(Event::Broken(self.fault(code)));
                false
            }
        }
    }

    #[cold]
    fn read_error(&mut self) -> bool {
        // SAFETY: zeroes are valid. The second entry is room for what later versions add.
        let mut room: [fi_cq_err_entry; 2] = unsafe { mem::zeroed() };
        // SAFETY: the queue is open.
        let found = unsafe { call!(self.completions, ops, readerr(room.as_mut_ptr(), 0)) } == Ok(1);
        let (code, detail) = (room[0].err.saturating_abs(), room[0].prov_errno);
        if found {
            let fault = self.fault(Code(code));
            if code != libc::ECANCELED {
                log!(Info, "{fault} (the provider's code is {detail})");
            }
            // Completions have been lost, and nothing says whose.
            self.events.extend((code == FI_EOVERRUN).then_some(Event::Broken(fault)));
            self.note(room[0].op_context, Err(fault));
        }
        found
    }

    fn note(&mut self, context: Any, outcome: Result<usize, Fault>) {
        self.events.push_back(match (self.contexts.give_back(context), outcome) {
            (Some(Purpose::Receive(index)), _) => {
                self.receive_room += 1;
                Event::Received { index, len: outcome.unwrap_or(0) }
            }
            (Some(Purpose::Work { queue, slot, .. }), Ok(_)) => Event::Done(queue, slot),
            (Some(Purpose::Work { queue, .. }), Err(fault)) => Event::Failed(queue, fault),
            (Some(Purpose::Abandoned) | None, _) => return,
        });
    }

    pub fn wait_descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is open for as long as the completion queue.
        self.wait.map(|wait| unsafe { BorrowedFd::borrow_raw(wait) })
    }

    /// Whether the provider promises to make its descriptor readable when it next needs a poll.
    pub fn may_sleep(&self) -> bool {
        let (fabric, mut queue) = (self.domain.fabric.as_ptr(), self.completions.fid());
        // SAFETY: both are open.
        self.wait.is_some()
            && unsafe {
                (*(*fabric).ops)
                    .trywait
                    .is_some_and(|try_wait| check(try_wait(fabric, &mut queue, 1)).is_ok())
            }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.domain.close_bound_regions();
    }
}

fn as_descriptor(key: u64) -> Any {
    ptr::with_exposed_provenance_mut(key as usize)
}
