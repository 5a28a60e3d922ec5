//! Bounds the bytes that one rank holds from another.
//!
//! Whatever waits at the receiver until its program asks for it is charged to a [`Lane`]. The
//! sender may use only the room that the receiver has granted there. The receiver grants more as
//! that is used up, as long as it holds less than `PHOTON_MAX_UNRECEIVED` and can get the memory.
//!
//! Both ends count from the start of the connection. A charge that never arrives, because it was
//! cancelled or refused, is made good when the sender next asks for room.

use super::message::Message;
use super::pipeline::Pipeline;

/// What each lane may use before anything is granted. It is small enough for the heap's reserve.
const INITIAL: u64 = 128 << 10;

/// The receiver keeps at least so much room granted ahead, and for long messages up to so much.
const LEAST_WINDOW: u64 = 1 << 20;
const MOST_WINDOW: u64 = 16 << 20;

/// Each lane keeps its own order and waits on its own, so that a full one holds up no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Remote ids and send requests.
    Ids,
    Messages,
    /// Offers of buffers, and eager sends.
    Offers,
}

impl Lane {
    pub const ALL: [Self; 3] = [Self::Ids, Self::Messages, Self::Offers];
}

/// The memory that something takes up at its receiver, bookkeeping included.
#[derive(Clone, Copy)]
pub struct Charge {
    pub lane: Lane,
    pub bytes: u64,
}

impl Charge {
    /// These are bounded by their number alone, which keeps them off the short paths.
    pub const ID_BY_VALUE: Self = Self { lane: Lane::Ids, bytes: 0 };
    pub const SEND_REQUEST: Self = Self { lane: Lane::Ids, ..Self::offer(0) };

    pub const fn id_by_pointer(len: usize) -> Self {
        Self { lane: Lane::Ids, bytes: 128 + len as u64 }
    }

    pub const fn message(len: usize) -> Self {
        Self { lane: Lane::Messages, bytes: 96 + len as u64 }
    }

    /// An offer that carries so many bytes of data.
    pub const fn offer(len: usize) -> Self {
        Self { lane: Lane::Offers, bytes: 256 + len as u64 }
    }
}

/// The sender's side of one lane.
pub struct Quota {
    granted: u64,
    used: u64,
    /// It has asked for room, and has had no answer.
    has_asked: bool,
}

impl Default for Quota {
    fn default() -> Self {
        Self { granted: INITIAL, used: 0, has_asked: false }
    }
}

impl Quota {
    /// Uses up so many `bytes` if there is room, and says whether there was.
    #[inline]
    pub fn try_use(&mut self, bytes: u64) -> bool {
        let fits = bytes <= self.granted - self.used;
        self.used += if fits { bytes } else { 0 };
        fits
    }

    pub fn ask(&mut self, Charge { lane, bytes }: Charge, pipeline: &mut Pipeline) {
        if !std::mem::replace(&mut self.has_asked, true) {
            pipeline.say(Message::NeedRoom { lane, used: self.used, bytes });
        }
    }

    pub fn has_asked(&self) -> bool {
        self.has_asked
    }

    /// Has the next [`ask`](Self::ask) go out, although the last has had no answer.
    pub fn forget_request(&mut self) {
        self.has_asked = false;
    }

    pub fn grant(&mut self, total: u64) {
        (self.granted, self.has_asked) = (self.granted.max(total), false);
    }
}

/// The receiver's side of one lane.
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
        Self { granted: INITIAL, used: 0, held, needed: 0, window, reserve }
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

/// The receiver's side of all the lanes from one peer.
pub struct Budget {
    /// What the lanes share.
    shared: u64,
    /// What each may hold even when the others have taken all of that.
    own: u64,
    accounts: [Account; 3],
}

impl Budget {
    /// Keeps all that is held within `limit` bytes and one message, if up to so many `events` may
    /// be ids by value.
    pub fn new(limit: u64, events: u32) -> Self {
        let (own, for_ids) = (limit / 256, (16 * u64::from(events)).min(limit / 2));
        let accounts = Lane::ALL.map(|_| Account::new(0));
        Self { shared: limit - for_ids - 2 * own, own, accounts }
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
    pub fn remove(&mut self, Charge { lane, bytes }: Charge) -> bool {
        self.accounts[lane as usize].held -= bytes;
        self.is_sender_waiting()
    }

    /// The sender has `used` so much of a lane, and has no room for its next so many `bytes`.
    pub fn note_need(&mut self, Charge { lane, bytes }: Charge, used: u64) {
        let account = &mut self.accounts[lane as usize];
        account.used = used;
        // If the room is on its way already, the sender needs nothing more.
        account.needed = if bytes > account.unused() { bytes } else { 0 };
        account.window = account.window.max(bytes.saturating_mul(4).min(MOST_WINDOW));
    }

    pub fn is_sender_waiting(&self) -> bool {
        self.accounts.iter().any(|account| account.needed > 0)
    }

    /// Grants room in each lane that is low, as far as the limit and the memory allow. `prepare`
    /// says whether the queue of a lane could grow by so many bytes' worth.
    pub fn grant(&mut self, pipeline: &mut Pipeline, mut prepare: impl FnMut(Lane, u64) -> bool) {
        for lane in Lane::ALL {
            let committed = self.accounts.iter().map(|it| it.held + it.unused()).sum::<u64>();
            let account = &mut self.accounts[lane as usize];
            let free = (self.shared + account.unused())
                .saturating_sub(committed)
                .max(self.own.saturating_sub(account.held));
            let choices = match account.needed {
                0 if account.is_low() && free >= account.window => [account.window; 2],
                needed @ 1.. if free > 0 => [needed.max(account.window.min(free)), needed],
                _ => continue,
            };
            let is_backed = |&room: &u64| prepare(lane, room) && account.reserve(room);
            if let Some(room) = choices.into_iter().find(is_backed) {
                (account.granted, account.needed) = (account.used.saturating_add(room), 0);
                pipeline.say(Message::Room { lane, total: account.granted });
            }
        }
    }

    /// Frees the memory that was set aside, so that what was granted can have it.
    #[cold]
    pub fn release_reserves(&mut self) {
        self.accounts.iter_mut().for_each(|account| account.reserve = Vec::new());
    }

    /// Begins afresh for a new connection. What is held from the old one still counts.
    pub fn reset(&mut self) {
        self.accounts.iter_mut().for_each(|account| *account = Account::new(account.held));
    }
}
