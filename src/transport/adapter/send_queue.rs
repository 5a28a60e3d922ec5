//! A channel's send queue: batching work requests, and counting them so that it never overflows.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use super::buffers::Buffers;
use super::driver::{Action, Capacity, DEEPEST_QUEUE, Queue, Target, Work};
use crate::error::Fault;
use crate::sys::bytes::{Destination, Source};

/// Where work completes in order, only one request in this many is signalled.
const SIGNAL_EVERY: usize = 32;

fn is_inline_send(work: &Work) -> bool {
    matches!(work, Work { action: Action::Send, key: None, .. })
}

/// Work is numbered from 0. It is *staged* until [`post`](Self::post), and *retired* once it and
/// all before it are known to be done. Each slot has a buffer for a send.
pub struct SendQueue {
    /// Declared first, so that it stops before its buffers are freed.
    pub driver: Box<dyn Queue>,
    buffers: Arc<Buffers>,
    pub capacity: Capacity,
    staged: Vec<Work>,
    next: u64,
    retired: u64,
    /// Where work is not in order, the slots that are done and not yet retired.
    done: u128,
    /// How many frames have been staged, and how many had been before the work in each slot.
    frames: u32,
    frames_before: Box<[u32; DEEPEST_QUEUE]>,
    unsignalled: usize,
    /// One request in so many is signalled.
    signal_period: usize,
    /// That of the next request, and that of the oldest which is not retired.
    slot: u8,
    oldest_slot: u8,
}

impl SendQueue {
    /// There must be a buffer for each slot.
    pub fn new(mut driver: Box<dyn Queue>, buffers: Buffers, capacity: Capacity) -> Self {
        let buffers = Arc::new(buffers);
        driver.hold(buffers.clone());
        let staged = Vec::with_capacity(capacity.depth);
        // Signal often enough that a full queue always has a completion to come. With memory windows
        // signal all: a refused access fails the queue, and only completions then tell what had arrived.
        let signal_period = match capacity.in_order && !capacity.has_windows {
            true => SIGNAL_EVERY.min(capacity.depth / 2),
            false => 1,
        };
        let (next, retired, done, frames, slot, oldest_slot) = Default::default();
        // The first request is signalled, since it tests the path.
        let unsignalled = signal_period;
        Self {
            driver,
            buffers,
            capacity,
            staged,
            next,
            retired,
            done,
            frames,
            frames_before: Box::new([0; DEEPEST_QUEUE]),
            unsignalled,
            signal_period,
            slot,
            oldest_slot,
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.next - self.retired < self.capacity.depth as u64
    }

    #[inline]
    pub fn has_staged(&self) -> bool {
        !self.staged.is_empty()
    }

    /// Whether all the work before a `mark` that staging gave is retired.
    pub fn has_reached(&self, mark: u64) -> bool {
        self.retired >= mark
    }

    /// The slot of the work that was staged last.
    pub fn latest_slot(&self) -> u8 {
        self.slot.checked_sub(1).unwrap_or((self.capacity.depth - 1) as u8)
    }

    #[inline(always)]
    fn slot_after(&self, slot: u8) -> u8 {
        if usize::from(slot) + 1 < self.capacity.depth { slot + 1 } else { 0 }
    }

    #[inline]
    fn next_buffer(&self) -> Destination<'static> {
        // SAFETY: the queue is dropped first, and has a share in any buffer that it uses after
        // that.
        unsafe { self.buffers.lend(self.slot.into()) }
    }

    /// Stages work, for which there must be room, and gives the mark just after it.
    #[inline(always)]
    pub fn stage(&mut self, action: Action, bytes: Source<'static>, key: Option<u64>) -> u64 {
        assert!(self.has_room());
        self.staged.push(Work {
            slot: self.slot,
            action,
            bytes,
            key,
            immediate: None,
            signalled: false,
        });
        self.frames_before[usize::from(self.slot) % DEEPEST_QUEUE] = self.frames;
        self.slot = self.slot_after(self.slot);
        (self.next, self.unsignalled) = (self.next + 1, self.unsignalled + 1);
        if self.unsignalled >= self.signal_period {
            self.signal();
        }
        self.next
    }

    /// Stages a send of a `prefix` and a `body`, which hold so many `frames`.
    #[inline(always)]
    pub fn stage_send(
        &mut self,
        prefix: &(impl IntoBytes + Immutable),
        body: Source<'_>,
        frames: u32,
    ) {
        let prefix = Source::from(prefix.as_bytes());
        let send = self.next_buffer().part(0, prefix.len() + body.len());
        let key = (send.len() > self.capacity.longest_inline).then(|| self.buffers.key());
        self.stage(Action::Send, send.as_source(), key);
        self.frames = self.frames.wrapping_add(frames);
        send.part(0, prefix.len()).copy_from(prefix);
        send.part(prefix.len(), body.len()).copy_from(body);
    }

    /// Whether a send has been staged last, and not yet posted.
    #[inline(always)]
    pub fn ends_with_send(&self) -> bool {
        matches!(self.staged.last(), Some(Work { action: Action::Send, .. }))
    }

    /// Sends a frame as the `immediate` data of the work that was staged last, if that is a write
    /// with none and the frame has such a form. Says whether so.
    #[inline]
    pub fn stage_immediate(&mut self, immediate: impl FnOnce() -> Option<u32>) -> bool {
        let Some(last @ Work { action: Action::Write(_), immediate: None, .. }) =
            self.staged.last_mut().filter(|_| self.capacity.has_immediates)
        else {
            return false;
        };
        last.immediate = immediate();
        self.frames = self.frames.wrapping_add(last.immediate.is_some().into());
        last.immediate.is_some()
    }

    /// How many frames are not known to be in the peer's buffers. The queue must keep its work in
    /// order. If the latest are unsignalled, this stages a signalled write of no bytes, which needs
    /// no key and no receive buffer, so that a completion will come.
    pub fn unretired_frames(&mut self) -> u64 {
        let frames = match self.retired < self.next {
            true => self.frames.wrapping_sub(self.frames_before[usize::from(self.oldest_slot)]),
            false => 0,
        };
        if frames > 0 && self.unsignalled > 0 && self.has_room() {
            self.stage(Action::Write(Target { address: 0, key: 0 }), Source::EMPTY, None);
            self.signal();
        }
        frames.into()
    }

    /// Stages a write of a copy of `bytes`, which must fit in a buffer.
    pub fn stage_copy(&mut self, bytes: Source<'_>, target: Target) -> u64 {
        let copy = self.next_buffer().part(0, bytes.len());
        copy.copy_from(bytes);
        let key = (!self.capacity.may_write_inline(bytes.len())).then(|| self.buffers.key());
        self.stage(Action::Write(target), copy.as_source(), key)
    }

    /// Stages a read of one byte, only to learn whether the peer allows access to `target`.
    pub fn stage_probe(&mut self, target: Target) -> u64 {
        let byte = self.next_buffer().part(0, 1).as_source();
        self.stage(Action::Read(target), byte, Some(self.buffers.key()))
    }

    /// Asks for the completion of the work that was staged last.
    pub fn signal(&mut self) {
        let in_order = self.capacity.in_order;
        if let Some(last) = self.staged.last_mut().filter(|last| in_order || !is_inline_send(last))
        {
            (last.signalled, self.unsignalled) = (true, 0);
        }
    }

    /// Rings the doorbell for what is staged, and says whether the queue took any.
    #[inline(always)]
    pub fn post(&mut self) -> Result<bool, Fault> {
        if !self.has_staged() {
            return Ok(false);
        }
        // SAFETY: the bytes are either our buffers, which the driver holds, or those of a transfer.
        // These stay valid until the transfer is reported, and a channel that is dropped cancels
        // its transfers first.
        let taken = unsafe { self.driver.post(&self.staged) }?;
        if self.capacity.in_order && taken == self.staged.len() {
            self.staged.clear();
        } else {
            self.forget_posted(taken);
        }
        Ok(taken > 0)
    }

    /// The queue has taken so many of the staged requests.
    #[inline(never)]
    fn forget_posted(&mut self, count: usize) {
        let unreported = |work: &Work| !self.capacity.in_order && !work.signalled;
        let done =
            self.staged.drain(..count).filter(unreported).fold(0, |all, work| all | 1 << work.slot);
        self.retire(done);
    }

    /// Records the slots whose work is `done`, and retires all the work that this allows.
    pub fn retire(&mut self, done: u128) {
        if self.capacity.in_order {
            return self.retire_up_to_latest(done);
        }
        self.done |= done;
        while self.done & 1 << self.oldest_slot != 0 && self.retired < self.next {
            self.done &= !(1 << self.oldest_slot);
            (self.oldest_slot, self.retired) =
                (self.slot_after(self.oldest_slot), self.retired + 1);
        }
    }

    fn retire_up_to_latest(&mut self, done: u128) {
        // The slots wrap round, so those below the oldest hold the newest work.
        let (oldest, depth) = (u32::from(self.oldest_slot), self.capacity.depth as u32);
        let wrapped = (done & ((1 << oldest) - 1)).checked_ilog2().map(|slot| slot + depth);
        if let Some(latest) = wrapped.or(done.checked_ilog2()) {
            let count = u64::from(latest + 1 - oldest).min(self.next - self.retired);
            self.oldest_slot = ((oldest + count as u32) % depth) as u8;
            self.retired += count;
        }
    }
}
