//! Keys for a provider whose peers name a place by its offset in a region, and not by its address.
//!
//! A program may hand out any part of a registration with the same 16-byte key, so that key must
//! say where the region starts.

/// Linux gives a process no higher address unless it asks for one.
const ADDRESS_BITS: u32 = 48;

/// cxi gives the keys below 100 to regions of a scarce kind.
const LEAST_KEY: u64 = 1 << 8;

/// The start of a region, below a serial number that tells the regions at one address apart. The
/// provider's own key is a hash of both, so that a wrong start finds no region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffsetKey(pub u64);

impl OffsetKey {
    /// There is none if `start` is too high. Only the low bits of `serial` count.
    pub fn new(start: u64, serial: u64) -> Option<Self> {
        (start >> ADDRESS_BITS == 0).then_some(Self(serial << ADDRESS_BITS | start))
    }

    /// The key to register the region with, where none may be above the `largest`, which is all
    /// ones.
    pub fn for_provider(self, largest: u64) -> u64 {
        let product = u128::from(self.0) * 0x9e37_79b9_7f4a_7c15;
        let hash = (product as u64 ^ (product >> u64::BITS) as u64) & largest;
        hash.max(LEAST_KEY)
    }

    /// The offset of `address`. For one that is outside the region, it is beyond the end of any, in
    /// as few bits as an adapter may have for it.
    pub fn offset_of(self, address: u64) -> u64 {
        address.wrapping_sub(self.0 % (1 << ADDRESS_BITS)).min(1 << ADDRESS_BITS)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const START: u64 = 0x7f12_3456_7008;

    #[test]
    fn an_address_outside_the_region_has_no_offset_within_it() {
        let key = OffsetKey::new(START, u64::MAX).unwrap();
        assert_eq!([START, START + (5 << 32)].map(|it| key.offset_of(it)), [0, 5 << 32]);
        assert_eq!([START - 1, START + (1 << 56)].map(|it| key.offset_of(it)), [1 << 48; 2]);
        assert_eq!(OffsetKey::new(1 << 48, 0), None);
    }

    #[test]
    fn each_bit_and_each_serial_number_changes_the_providers_key() {
        let key = OffsetKey::new(START, 0).unwrap();
        let flipped = (0..ADDRESS_BITS).map(|bit| OffsetKey(key.0 ^ 1 << bit));
        let all = flipped.chain((0..1000).flat_map(|serial| OffsetKey::new(START, serial)));
        let keys: HashSet<_> = all.map(|it| it.for_provider(u32::MAX.into())).collect();
        assert_eq!(keys.len(), 1048);
        assert!(keys.iter().all(|it| (100..1 << 32).contains(it)));
        assert_eq!(OffsetKey(0).for_provider(u32::MAX.into()), LEAST_KEY);
    }
}
