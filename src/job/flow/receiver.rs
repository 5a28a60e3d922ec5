//! The receiver's side: granting room as far as there is memory, and returning credits.

use super::{Charge, INITIAL_ROOM, Lane};
use crate::job::message::{Message, Outbox};
use crate::rma::CreditReturn;

/// At least so much room is kept granted ahead, and for long messages up to so much.
const LEAST_WINDOW: u64 = 1 << 20;
const MOST_WINDOW: u64 = 16 << 20;

/// The bytes of one lane. `granted` and `used` count from the start of the connection.
struct Account {
    granted: u64,
    used: u64,
    held: u64,
    /// The size of what the sender waits to send, or 0.
    needed: u64,
    window: u64,
    /// Memory that is never touched. It is given up when what was granted finds no other.
    reserve: Vec<u8>,
}

impl Account {
    fn new(held: u64) -> Self {
        let (window, reserve) = (LEAST_WINDOW, Vec::new());
        Self { granted: INITIAL_ROOM, used: 0, held, needed: 0, window, reserve }
    }

    fn unused(&self) -> u64 {
        self.granted.saturating_sub(self.used)
    }

    /// Whether half of the latest grant has been used.
    fn is_low(&self) -> bool {
        self.unused() < self.window.min(self.granted) / 2
    }

    /// Sets aside memory for so many `bytes`, and says whether it could.
    fn reserve(&mut self, bytes: u64) -> bool {
        let capacity = self.reserve.capacity() as u64;
        if (bytes..=bytes.max(self.window)).contains(&capacity) {
            return true;
        }
        let mut reserve = Vec::new();
        let is_possible = reserve.try_reserve_exact(bytes as usize).is_ok();
        if is_possible {
            self.reserve = reserve;
        }
        is_possible || capacity >= bytes
    }
}

pub struct Receiver {
    pub credits: CreditReturn,
    /// How many unprobed events it holds.
    limit: u32,
    /// The bytes that the lanes share.
    shared: u64,
    /// What each may hold even when the others have taken all of those.
    own: u64,
    accounts: Box<[Account; 3]>,
}

impl Receiver {
    /// Holds up to so many `events`, within so many `bytes` and one message.
    pub fn new(events: u32, bytes: u64) -> Self {
        let (own, for_ids) = (bytes / 256, (16 * u64::from(events)).min(bytes / 2));
        Self {
            credits: CreditReturn::new(events.into(), 0),
            limit: events,
            shared: bytes - for_ids - 2 * own,
            own,
            accounts: Box::new(Lane::ALL.map(|_| Account::new(0))),
        }
    }

    /// Begins afresh for a new connection, with so many `events` of the old one still held.
    pub fn reset(&mut self, events: usize) {
        self.credits = CreditReturn::new(self.limit.into(), events as u64);
        self.accounts.iter_mut().for_each(|account| *account = Account::new(account.held));
    }

    /// Something has arrived. Says whether it is time to [`grant`](Self::grant) more.
    pub fn add(&mut self, Charge { lane, bytes }: Charge) -> bool {
        let account = &mut self.accounts[lane as usize];
        account.used = account.used.saturating_add(bytes);
        account.held += bytes;
        if account.reserve.capacity() as u64 > account.window {
            account.reserve = Vec::new();
        }
        account.is_low()
    }

    /// The program has taken something. Says whether it is time to [`grant`](Self::grant) more.
    #[inline(always)]
    pub fn remove(&mut self, Charge { lane, bytes }: Charge) -> bool {
        self.credits.add(lane.needs_credit().into());
        self.accounts[lane as usize].held -= bytes;
        self.credits.is_due() || (bytes > 0 && self.accounts.iter().any(|it| it.needed > 0))
    }

    /// The sender has `used` so much of a lane, and has no room for its next so many `bytes`.
    pub fn note_need(&mut self, Charge { lane, bytes }: Charge, used: u64) {
        let account = &mut self.accounts[lane as usize];
        account.used = used;
        // If the room is on its way already, the sender needs nothing more.
        account.needed = if bytes > account.unused() { bytes } else { 0 };
        account.window = account.window.max(bytes.saturating_mul(4).min(MOST_WINDOW));
    }

    /// Returns the credits that are due, and grants room in each lane that is low, as far as the
    /// limit and the memory allow. `prepare` says whether the queue of a lane could grow by so
    /// many bytes' worth.
    pub fn grant(&mut self, outbox: &mut Outbox, mut prepare: impl FnMut(Lane, u64) -> bool) {
        if self.credits.is_due() {
            outbox.push(Message::Credit(self.credits.take()));
        }
        for lane in Lane::ALL {
            let committed = self.accounts.iter().map(|it| it.held + it.unused()).sum::<u64>();
            let account = &mut self.accounts[lane as usize];
            let free = (self.shared + account.unused()).saturating_sub(committed);
            let free = free.max(self.own.saturating_sub(account.held));
            let choices = match account.needed {
                0 if account.is_low() && free >= account.window => [account.window; 2],
                needed @ 1.. if free > 0 => [needed.max(account.window.min(free)), needed],
                _ => continue,
            };
            let is_backed = |&room: &u64| prepare(lane, room) && account.reserve(room);
            if let Some(room) = choices.into_iter().find(is_backed) {
                (account.granted, account.needed) = (account.used.saturating_add(room), 0);
                outbox.push(Message::Room { lane, total: account.granted });
            }
        }
    }

    /// Frees the memory that was set aside, so that what was granted can have it.
    #[cold]
    pub fn release_reserves(&mut self) {
        self.accounts.iter_mut().for_each(|account| account.reserve = Vec::new());
    }
}
