//! Credits, which bound what one peer can make another hold until its program asks for it.
//!
//! The sender spends them, in messages or in bytes, and the receiver grants them again as its
//! program takes what has arrived. Each client decides what is charged, and what waits meanwhile.

/// The sender's side. Both numbers count from the start of the connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Credits {
    granted: u64,
    spent: u64,
    /// The receiver has been told that the sender is waiting, and has granted nothing since.
    has_asked: bool,
}

impl Credits {
    /// Those that the sender has before anything is granted.
    pub fn new(initial: u64) -> Self {
        Self { granted: initial, spent: 0, has_asked: false }
    }

    /// How many may be spent.
    #[inline(always)]
    pub fn available(&self) -> u64 {
        self.granted.saturating_sub(self.spent)
    }

    /// How many have been spent.
    pub fn spent(&self) -> u64 {
        self.spent
    }

    /// Spends so many, even if that overdraws.
    #[inline(always)]
    pub fn spend(&mut self, count: u64) {
        self.spent += count;
    }

    /// Takes back those of something that will never arrive.
    pub fn refund(&mut self, count: u64) {
        self.granted = self.granted.saturating_add(count);
    }

    /// The receiver has granted so many more.
    pub fn grant(&mut self, count: u64) {
        self.grant_total(self.granted.saturating_add(count));
    }

    /// The receiver has granted so many in all.
    pub fn grant_total(&mut self, total: u64) {
        (self.granted, self.has_asked) = (self.granted.max(total), false);
    }

    /// Says whether to tell the receiver that the sender is waiting: once between two grants.
    pub fn ask(&mut self) -> bool {
        !std::mem::replace(&mut self.has_asked, true)
    }

    /// Whether the sender has asked, and had no answer.
    pub fn has_asked(&self) -> bool {
        self.has_asked
    }

    /// Lets the sender ask again.
    pub fn forget_request(&mut self) {
        self.has_asked = false;
    }
}

/// The receiver's side. Credits go back in batches, or at once to a sender that waits for them.
#[derive(Clone, Copy, Debug)]
pub struct CreditReturn {
    /// Below zero while the program has yet to take what came over an earlier connection.
    owed: i64,
    /// So much is worth a message.
    batch: i64,
    usual_batch: i64,
}

impl Default for CreditReturn {
    fn default() -> Self {
        Self::new(1, 0)
    }
}

impl CreditReturn {
    /// For a sender that has `limit` credits, with so many `held` from an earlier connection, which
    /// earn none.
    pub fn new(limit: u64, held: u64) -> Self {
        let batch = limit.div_ceil(2).cast_signed();
        Self { owed: -held.cast_signed(), batch, usual_batch: batch }
    }

    /// The program has taken what was charged so many.
    #[inline(always)]
    pub fn add(&mut self, count: u64) {
        self.owed += count.cast_signed();
    }

    /// Whether one more can be [added](Self::add) without making them due.
    #[inline(always)]
    pub fn can_defer(&self) -> bool {
        self.owed + 1 < self.batch
    }

    /// Whether any are owed at all.
    pub fn is_owed(&self) -> bool {
        self.owed > 0
    }

    /// The sender is waiting.
    pub fn hurry(&mut self) {
        self.batch = 1;
    }

    /// Whether it is time to [`take`](Self::take) them.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.owed >= self.batch
    }

    /// Gives how many are to go back now.
    pub fn take(&mut self) -> u64 {
        let count = self.owed.max(0);
        if count > 0 {
            (self.owed, self.batch) = (0, self.usual_batch);
        }
        count.cast_unsigned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refund_after_an_absurd_grant_does_not_overflow() {
        let mut credits = Credits::new(1);
        credits.spend(1);
        credits.grant(u64::MAX);
        credits.refund(1);
        assert_eq!(credits.available(), u64::MAX - 1);
    }
}
