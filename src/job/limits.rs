//! The bounds that a program's configuration sets.

/// The values of `cap` that callers can observe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The longest completion id that is given by pointer.
    pub id_len: u32,
    /// The longest send whose data travels with its offer, unless none does.
    pub eager_len: Option<usize>,
    /// The longest put that is copied out during the call.
    pub packed_len: usize,
    /// The most live requests to one peer, and the most unprobed events held from one. At least 1.
    pub requests: u32,
    /// The most bytes held from one peer until the program asks for them, but for one message.
    pub unreceived: u64,
    /// How far past the latest request an id may lie and still be taken for unused.
    pub request_slots: u32,
}

impl Limits {
    /// Those of a program that asks for nothing.
    pub const USUAL: Self = Self {
        id_len: 8,
        eager_len: Some(1024),
        packed_len: 128,
        requests: 1 << 20,
        unreceived: 256 << 20,
        request_slots: 1024,
    };
    /// The most that [`id_len`](Self::id_len) may be.
    pub const LONGEST_ID: u32 = 16 << 10;
    /// The most that [`packed_len`](Self::packed_len) may be.
    pub const LONGEST_PACKED: usize = 8 << 10;
}
