//! The fragments that headers and short payloads are packed into, which all links share.

use crate::sys::heap;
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
    /// It starts with one fragment, so that traffic can move however short memory gets.
    pub fn new() -> Self {
        let pool = Self([(); 2].map(|()| Lock::new(Vec::with_capacity(KEPT))));
        pool.give_back(Vec::with_capacity(EAGER));
        pool
    }

    /// An empty fragment of one of the two sizes. While memory is short it is one of either size
    /// that was kept, or none.
    pub fn take(&self, size: usize) -> Option<Fragment> {
        let kept = |is_large: bool| self.0[usize::from(is_large)].lock().pop();
        let new = || {
            let mut fragment = Vec::new();
            (!heap::is_short() && fragment.try_reserve_exact(size).is_ok()).then_some(fragment)
        };
        kept(size > EAGER).or_else(new).or_else(|| kept(size <= EAGER))
    }

    pub fn give_back(&self, mut fragment: Fragment) {
        fragment.clear();
        let mut kept = self.0[usize::from(fragment.capacity() > EAGER)].lock();
        if kept.len() < KEPT {
            kept.push(fragment);
        }
    }
}
