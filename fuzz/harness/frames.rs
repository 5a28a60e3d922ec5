//! Frames that are nearly right, and the memory that they aim at.

use super::input::Input;
use crate::memory::Remote;
use crate::sys::bytes::Destination;
use crate::transport::Header;

/// The length of each part of a [`Victim`].
pub const PART: usize = 256;

const GUARD: u8 = 0xa5;

/// Memory in parts. A peer may change the two that are named here, and none of those around them.
#[derive(Clone, Copy)]
pub struct Victim(Destination<'static>);

impl Victim {
    /// This thread's, filled afresh.
    pub fn new() -> Self {
        thread_local! {
            static OWN: Victim = Victim(vec![0; 5 * PART].leak().into());
        }
        let victim = OWN.with(|victim| *victim);
        victim.0.copy_from([GUARD; 5 * PART][..].into());
        victim
    }

    /// What the peer may write.
    pub fn writable(self) -> Destination<'static> {
        self.0.part(PART, PART)
    }

    /// Where our own gets go.
    pub fn output(self) -> Destination<'static> {
        self.0.part(3 * PART, PART)
    }

    /// A part that must not change.
    pub fn guard(self) -> Destination<'static> {
        self.0.part(2 * PART, PART)
    }

    pub fn check_guards(self) {
        let bytes = self.0.as_source().to_vec();
        let mut guards = bytes.chunks(PART).step_by(2).flatten();
        assert!(guards.all(|&byte| byte == GUARD), "the peer has changed a byte that it may not");
    }
}

/// The entries of a list of pieces, or of strides, which mostly stay within a part.
fn layout(input: &mut Input<'_>, is_list: bool) -> Vec<u8> {
    let mut end = 0_u64;
    let entries = (0..input.byte() % 4).flat_map(|_| match input.byte() {
        240.. => [input.number(), input.number()],
        size if is_list => {
            end += u64::from(size % 64) + 1;
            [input.number(), end]
        }
        count => [u64::from(count % 4) + 1, input.number().wrapping_sub(120)],
    });
    entries.flat_map(u64::to_le_bytes).collect()
}

/// A frame that mostly makes sense, and aims in or near one of the `places`.
pub fn frame(input: &mut Input<'_>, places: &[Remote]) -> (Header, Vec<u8>) {
    const PUT: u16 = 0;
    const MESSAGE: u16 = 1;
    const GET: u16 = 2;
    const ATOMIC: u16 = 3;
    const REPLY: u16 = 4;
    const LAYOUT: u16 = 8;
    const SCATTER: u16 = 9;
    const MORE: u16 = 1 << 4;
    const AWAITED: u16 = 1 << 5;
    const WITH_MESSAGE: u16 = 1 << 6;
    const FETCH: u16 = 1 << 7;
    let usual = [PUT, PUT | AWAITED, PUT | WITH_MESSAGE, MESSAGE, MESSAGE, GET, ATOMIC | FETCH];
    let of_pieces = [LAYOUT, LAYOUT, LAYOUT | MORE, SCATTER, SCATTER | MORE, REPLY, REPLY | MORE];
    let low = match input.byte() {
        ..144 => input.choose(&usual),
        144..216 => input.choose(&of_pieces),
        _ => input.byte().into(),
    };
    let code = match (low & 0xf, input.byte()) {
        (_, 224..) => input.byte(),
        (LAYOUT, _) => input.choose(&[0, 0, 0, 1, 1, 2, 3]),
        (REPLY, _) => 0,
        _ => input.byte() % 16,
    };
    let is_list = input.byte() < 128;
    let body = match input.byte() {
        ..224 if low & 0xf == LAYOUT => layout(input, is_list),
        ..160 => (0..input.byte() % 5).flat_map(|_| input.number().to_le_bytes()).collect(),
        160..248 => input.piece().to_vec(),
        _ => vec![input.byte(); usize::from(input.byte()) << 8],
    };
    let place = input.choose(places);
    let first = if input.byte() < 64 { body.len() as u64 } else { input.number() };
    let words = match (low & 0xf, input.byte()) {
        (_, 240..) => [first, input.number(), input.number()],
        (MESSAGE, _) => [first, body.len() as u64, 0],
        (SCATTER, _) => [first, input.number() % 16, 0],
        (LAYOUT, _) => {
            let block = if is_list { 0 } else { input.number() };
            [block, place.address.wrapping_add(input.number() / 4), place.key.fingerprint()]
        }
        _ => [first, place.address.wrapping_add(input.number()), place.key.fingerprint()],
    };
    let (tag, acknowledged) = (low | u16::from(code) << 8, input.number() as u16);
    (Header { tag, acknowledged, words }, body)
}
