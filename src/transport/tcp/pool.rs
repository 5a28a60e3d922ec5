//! The fragments that headers and short payloads are packed into, which all links share.

use crate::sys::lock::Lock;

/// The size of a link's first fragment, which is all that a conversation needs.
pub const EAGER: usize = 64 << 10;

/// The size of those that a backlog takes.
pub const LARGEST: usize = 128 << 10;

/// So many of each size are kept for the next link that is busy.
const KEPT: usize = 4;

/// Bytes that never outgrow their capacity, and so never move.
pub type Fragment = Vec<u8>;

pub struct Pool([Lock<Vec<Fragment>>; 2]);

impl Pool {
    pub fn new() -> Self {
        Self([(); 2].map(|()| Lock::new(Vec::with_capacity(KEPT))))
    }

    /// An empty fragment of one of the two sizes.
    pub fn take(&self, size: usize) -> Fragment {
        let kept = self.0[usize::from(size > EAGER)].lock().pop();
        kept.unwrap_or_else(|| Vec::with_capacity(size))
    }

    pub fn give_back(&self, mut fragment: Fragment) {
        fragment.clear();
        let mut kept = self.0[usize::from(fragment.capacity() > EAGER)].lock();
        if kept.len() < KEPT {
            kept.push(fragment);
        }
    }
}
