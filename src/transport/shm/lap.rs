//! How a writer uses the bulk area of its ring. The link times the styles, and picks one.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use strum::FromRepr;

use super::layout::{BULK, Ring};

/// With its cells, a ring that has grown still has at most 4 MiB.
const LONG_LAP: usize = BULK - Ring::SHORTEST_LAP;

/// It holds the packed faces of a halo exchange, and stays in a processor's own cache.
const MEDIUM_LAP: usize = 512 << 10;

/// The rings of a process grow by at most this much in all.
const BUDGET: usize = 64 << 20;

static GROWN: AtomicUsize = AtomicUsize::new(0);

/// A way to copy bodies into a ring.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum Style {
    /// Round a short lap, which takes little memory and little of the caches.
    #[default]
    Short,
    /// Round a long one, whose lines have left the reader's cache by the time that they are reused.
    Long,
    /// Round the short one, past the caches. A reader far away gets the bytes sooner from memory.
    Uncached,
}

impl Style {
    pub const COUNT: u8 = 3;
}

/// One ring's share of the budget.
#[derive(Default)]
pub struct Growth {
    is_granted: bool,
}

impl Growth {
    /// How much of the bulk area to go round in this `style`.
    pub fn lap(&mut self, style: Style) -> usize {
        if style == Style::Long && self.try_grow() { LONG_LAP } else { Ring::SHORTEST_LAP }
    }

    /// How much to go round once packed pieces have filled the shortest lap.
    pub fn lap_for_pieces(&mut self) -> usize {
        if self.try_grow() { MEDIUM_LAP } else { Ring::SHORTEST_LAP }
    }

    fn try_grow(&mut self) -> bool {
        let grow = |grown| Some(grown + LONG_LAP).filter(|&grown| grown <= BUDGET);
        self.is_granted = self.is_granted || GROWN.fetch_update(Relaxed, Relaxed, grow).is_ok();
        self.is_granted
    }
}

impl Drop for Growth {
    fn drop(&mut self) {
        GROWN.fetch_sub(if self.is_granted { LONG_LAP } else { 0 }, Relaxed);
    }
}
