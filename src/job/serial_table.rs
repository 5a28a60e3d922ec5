//! Values by serial number, each found with one look.

use std::collections::TryReserveError;

/// A value sits at its serial number modulo the table's length, so a new one is given the next
/// number whose place is free. The table is at most half full, which keeps that search short.
pub struct SerialTable<T> {
    /// Their count is 0 or a power of two.
    places: Vec<Option<(u32, T)>>,
    len: usize,
    /// How many serial numbers have been passed.
    issued: u64,
}

impl<T> Default for SerialTable<T> {
    fn default() -> Self {
        Self { places: Vec::new(), len: 0, issued: 0 }
    }
}

impl<T> SerialTable<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// How many serial numbers have been passed.
    #[inline(always)]
    pub fn issued(&self) -> u64 {
        self.issued
    }

    #[inline(always)]
    fn index(&self, serial: u32) -> usize {
        serial as usize & self.places.len().wrapping_sub(1)
    }

    /// Gives the serial number of `value`, which is never 0.
    #[inline(always)]
    pub fn add(&mut self, value: T) -> Result<u32, TryReserveError> {
        if 2 * self.len >= self.places.len() {
            self.grow()?;
        }
        loop {
            self.issued += 1;
            let (serial, index) = (self.issued as u32, self.index(self.issued as u32));
            if serial != 0
                && let place @ None = &mut self.places[index]
            {
                *place = Some((serial, value));
                self.len += 1;
                return Ok(serial);
            }
        }
    }

    /// Numbers that have different places have different ones in a table of twice the length too.
    #[cold]
    fn grow(&mut self) -> Result<(), TryReserveError> {
        let before = self.places.len();
        self.places.try_reserve_exact(before.max(4))?;
        self.places.resize_with(before + before.max(4), || None);
        for index in 0..before {
            if let Some((serial, _)) = self.places[index] {
                let new_index = self.index(serial);
                self.places.swap(index, new_index);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn get(&self, serial: u32) -> Option<&T> {
        let (found, value) = self.places.get(self.index(serial))?.as_ref()?;
        (*found == serial).then_some(value)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, serial: u32) -> Option<&mut T> {
        let index = self.index(serial);
        let (found, value) = self.places.get_mut(index)?.as_mut()?;
        (*found == serial).then_some(value)
    }

    #[inline(always)]
    pub fn remove(&mut self, serial: u32) {
        if self.get(serial).is_some() {
            let index = self.index(serial);
            self.places[index] = None;
            self.len -= 1;
        }
    }

    /// At `most` so many of the values. It looks at a bounded number of places, and so may find fewer
    /// in a large table that is nearly empty.
    pub fn sample(&self, most: usize) -> impl Iterator<Item = (u32, &T)> {
        let values = self.places.iter().take(1 << 14).flatten();
        values.take(most).map(|(serial, value)| (*serial, value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut T)> {
        self.places.iter_mut().flatten().map(|(serial, value)| (*serial, value))
    }

    /// Gives its memory back if it is empty and has more than so many places, and says whether so.
    pub fn trim(&mut self, keep: usize) -> bool {
        let is_oversized = self.len == 0 && self.places.len() > keep;
        if is_oversized {
            self.places = Vec::new();
        }
        is_oversized
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn it_agrees_with_a_map_as_its_numbers_wrap(steps in prop::collection::vec(0..60_usize, 0..300)) {
            let mut table = SerialTable { issued: (1 << 32) - 100, ..SerialTable::default() };
            let mut model = BTreeMap::new();
            for (value, step) in steps.into_iter().enumerate() {
                if let Some(&serial) = model.keys().nth(step) {
                    table.remove(serial);
                    model.remove(&serial);
                    prop_assert_eq!(table.get(serial), None);
                } else {
                    let serial = table.add(value).unwrap();
                    prop_assert!(serial != 0 && model.insert(serial, value).is_none());
                }
                prop_assert_eq!(table.len(), model.len());
                prop_assert!(model.iter().all(|(&serial, value)| table.get(serial) == Some(value)));
            }
        }
    }
}
