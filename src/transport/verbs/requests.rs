//! The work requests of one queue pair, as the library takes them. They are filled in once, so that
//! a post changes only what differs.

use std::ptr;

use verbs_sys::*;

use super::completions::{RECEIVE_FLAG, work_id};
use super::domain::device_address;
use super::library::{Blank, check};
use crate::error::OsError;
use crate::transport::adapter::{Action, QueueId, Receive, Work};

/// Requests, each with its one segment.
struct Chain<R>(Box<[(R, ibv_sge)]>);

// SAFETY: its pointers are used only during one post.
unsafe impl<R> Send for Chain<R> {}

pub struct Sends {
    chain: Chain<ibv_send_wr>,
    id: QueueId,
}

impl Sends {
    pub fn new(id: QueueId, depth: usize) -> Self {
        let blank = |_| (ibv_send_wr::blank(), ibv_sge::blank());
        Self { chain: Chain((0..depth).map(blank).collect()), id }
    }

    /// Posts all of `batch`, which is not empty, as one chain.
    ///
    /// # Safety
    /// The queue pair must be live, and the rest as for `Queue::post`.
    #[inline]
    pub unsafe fn post(&mut self, pair: *mut ibv_qp, batch: &[Work]) -> Result<(), OsError> {
        let mut first = ptr::null_mut();
        for ((request, part), work) in self.chain.0[..batch.len()].iter_mut().zip(batch).rev() {
            describe(work, request, part);
            (request.wr_id, request.next) = (work_id(self.id, work.slot.into()), first);
            first = request;
        }
        // SAFETY: the chain is valid during the call, and the caller keeps its bytes valid.
        check(unsafe { ibv_post_send(pair, first, &mut ptr::null_mut()) })
    }
}

#[inline(always)]
fn describe(work: &Work, request: &mut ibv_send_wr, part: &mut ibv_sge) {
    let when = |wanted: bool, flag: ibv_send_flags| if wanted { flag.0 } else { 0 };
    request.send_flags = when(work.signalled, ibv_send_flags::IBV_SEND_SIGNALED)
        | when(work.key.is_none(), ibv_send_flags::IBV_SEND_INLINE);
    request.opcode = match work.action {
        Action::Send => ibv_wr_opcode::IBV_WR_SEND,
        Action::Write(_) if work.immediate.is_some() => {
            request.__bindgen_anon_1.imm_data = work.immediate.unwrap_or(0).to_be();
            ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM
        }
        Action::Write(_) => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
        Action::Read(_) => ibv_wr_opcode::IBV_WR_RDMA_READ,
    };
    if let Action::Write(target) | Action::Read(target) = work.action {
        request.wr.rdma.remote_addr = device_address(target.address, target.key);
        request.wr.rdma.rkey = target.key as u32;
    }
    *part = segment(work.bytes.address(), work.bytes.len(), work.key.unwrap_or(0));
    // Some devices take a segment of no bytes for one of 2 GiB.
    (request.sg_list, request.num_sge) = (part, (!work.bytes.is_empty()).into());
}

#[inline(always)]
fn segment(address: usize, len: usize, key: u64) -> ibv_sge {
    ibv_sge { addr: device_address(address as u64, key), length: len as u32, lkey: key as u32 }
}

/// The receive buffers, which are posted in turn.
pub struct Receives {
    chain: Chain<ibv_recv_wr>,
    next: usize,
}

impl Receives {
    pub fn new(id: QueueId, receives: &[Receive]) -> Self {
        let describe = |&Receive { index, bytes, key }: &Receive| {
            let wr_id = work_id(id, RECEIVE_FLAG | index);
            let part = segment(bytes.as_source().address(), bytes.len(), key);
            (ibv_recv_wr { wr_id, num_sge: 1, ..Blank::blank() }, part)
        };
        Self { chain: Chain(receives.iter().map(describe).collect()), next: 0 }
    }

    pub fn count(&self) -> usize {
        self.chain.0.len()
    }

    /// Posts the next `count` buffers.
    ///
    /// # Safety
    /// The queue pair must be live, and the rest as for `Queue::repost_receives`.
    pub unsafe fn post(&mut self, pair: *mut ibv_qp, count: usize) -> Result<(), OsError> {
        let ((later, sooner), mut first) = (self.chain.0.split_at_mut(self.next), ptr::null_mut());
        let (in_sooner, len) = (count.min(sooner.len()), later.len() + sooner.len());
        for (request, part) in
            sooner[..in_sooner].iter_mut().chain(&mut later[..count - in_sooner]).rev()
        {
            (request.sg_list, request.next) = (part, first);
            first = request;
        }
        self.next = (self.next + count) % len;
        // SAFETY: the chain is valid during the call, and the caller keeps its buffers valid.
        check(unsafe { ibv_post_recv(pair, first, &mut ptr::null_mut()) })
    }
}
