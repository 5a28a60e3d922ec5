//! The algorithms: what one member sends, receives and combines, and in what order.
//!
//! Short data takes a logarithmic number of rounds. Long data is cut up, so that no member sends
//! much more than the data's own length. The order of combining depends only on the arguments, and
//! where two members combine the same operands they put the same one first. So floating-point
//! results are the same on every member and in every run.

use std::iter;
use std::ops::Range;

/// From this many bytes on, bandwidth matters more than the number of rounds.
const LONG: usize = 64 << 10;

/// A gather is long only if each member has this much too.
const LONG_EACH: usize = 4 << 10;

/// A long scan is a pipeline of segments of about this length.
const SEGMENT: usize = 64 << 10;

/// A collective operation. A root is a position in the communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    Barrier,
    Broadcast { root: usize },
    Reduce { root: usize },
    Allreduce,
    Scan,
    Gather { root: usize },
    Allgather,
}

impl Pattern {
    /// Whether no member can finish it before all have begun it.
    pub fn synchronizes(self) -> bool {
        matches!(self, Self::Barrier | Self::Allreduce | Self::Allgather)
    }
}

/// What becomes of received bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    Replace,
    OursFirst,
    TheirsFirst,
}

/// One step, on a range of the member's working buffer.
#[derive(Clone, Debug)]
pub enum Step {
    Send { to: usize, bytes: Range<usize> },
    Receive { from: usize, bytes: Range<usize>, merge: Merge },
}

impl Step {
    /// The position of the member that it concerns.
    #[inline]
    pub fn partner(&self) -> usize {
        let (Self::Send { to: partner, .. } | Self::Receive { from: partner, .. }) = self;
        *partner
    }
}

/// One member's part in one collective.
#[derive(Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The length of the working buffer.
    pub len: usize,
    /// Where the member's input goes in it.
    pub input_at: usize,
    /// The result is the buffer from here to its end, and then from its start to here.
    pub result_at: usize,
    position: usize,
    size: usize,
}

fn powers_below(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|exponent| 1 << exponent)
}

impl Plan {
    /// Plans `pattern` for the member at `position` of `size`, each of which has `len` bytes of
    /// elements of `unit` bytes.
    pub fn make(
        &mut self,
        pattern: Pattern,
        (position, size): (usize, usize),
        len: usize,
        unit: usize,
    ) {
        self.steps.clear();
        (self.len, self.input_at, self.result_at, self.position, self.size) =
            (len, 0, 0, position, size);
        let count = len / unit;
        let edge = move |index: usize| (count / size * index + index.min(count % size)) * unit;
        let slice = move |index: usize| edge(index)..edge(index + 1);
        let whole = move |index: usize| index * len..(index + 1) * len;
        let (is_long, is_long_in_all) = (len >= LONG, len >= LONG_EACH && len * size >= LONG);
        match pattern {
            Pattern::Barrier => self.add_barrier(),
            Pattern::Broadcast { root } if is_long && size > 2 => {
                self.scatter(root, slice);
                self.circulate(0, slice, Merge::Replace, Some(root));
            }
            Pattern::Broadcast { root } => self.broadcast_down_tree(root),
            Pattern::Reduce { root } if is_long && size > 2 => {
                self.circulate(size - 1, slice, Merge::TheirsFirst, None);
                self.collect(root, slice, slice(position));
            }
            Pattern::Reduce { root } => self.climb_tree(root, |_, _| 0..len, Merge::OursFirst),
            Pattern::Allreduce if is_long => {
                self.circulate(size - 1, slice, Merge::TheirsFirst, None);
                self.circulate(0, slice, Merge::Replace, None);
            }
            Pattern::Allreduce => self.double_recursively(),
            Pattern::Scan if is_long => self.scan_along_chain(SEGMENT.next_multiple_of(unit)),
            Pattern::Scan => self.scan_by_doubling(),
            Pattern::Gather { root } if is_long_in_all => {
                if position == root {
                    (self.len, self.input_at) = (len * size, len * root);
                }
                self.collect(root, whole, 0..len);
            }
            Pattern::Gather { root } => {
                self.climb_tree(
                    root,
                    |first, count| first * len..(first + count) * len,
                    Merge::Replace,
                );
                (self.len, self.result_at) = (len * size, (size - root) % size * len);
            }
            Pattern::Allgather if is_long_in_all => {
                (self.len, self.input_at) = (len * size, len * position);
                self.circulate(0, whole, Merge::Replace, None);
            }
            Pattern::Allgather => {
                self.gather_by_doubling(len);
                (self.len, self.result_at) = (len * size, (size - position) % size * len);
            }
        }
    }

    /// The position so many after ours, round the ring.
    fn ahead(&self, distance: usize) -> usize {
        let position = self.position + distance;
        if position >= self.size { position - self.size } else { position }
    }

    fn behind(&self, distance: usize) -> usize {
        self.ahead(self.size - distance)
    }

    fn send(&mut self, to: usize, bytes: Range<usize>) {
        self.steps.push(Step::Send { to, bytes });
    }

    fn receive(&mut self, from: usize, bytes: Range<usize>, merge: Merge) {
        self.steps.push(Step::Receive { from, bytes, merge });
    }

    /// The members through which word of a failure spreads to all.
    pub fn neighbours((position, size): (usize, usize)) -> impl Iterator<Item = usize> {
        powers_below(size).flat_map(move |distance| {
            [(position + distance) % size, (position + size - distance) % size]
        })
    }

    /// A dissemination barrier.
    pub fn add_barrier(&mut self) {
        for distance in powers_below(self.size) {
            self.send(self.ahead(distance), 0..0);
            self.receive(self.behind(distance), 0..0, Merge::Replace);
        }
    }

    /// In a binomial tree: how far behind our parent is, unless we are the root, and how many
    /// members from us on are in our subtree.
    fn place_in_tree(&self, root: usize) -> (Option<usize>, usize) {
        let depth = self.behind(root);
        let parent = (depth > 0).then(|| 1 << depth.trailing_zeros());
        (parent, parent.unwrap_or(self.size).min(self.size - depth))
    }

    fn broadcast_down_tree(&mut self, root: usize) {
        let (parent, subtree) = self.place_in_tree(root);
        parent
            .into_iter()
            .for_each(|up| self.receive(self.behind(up), 0..self.len, Merge::Replace));
        powers_below(subtree).rev().for_each(|down| self.send(self.ahead(down), 0..self.len));
    }

    /// `bytes` gives the range for so many members, from so many after us.
    fn climb_tree(
        &mut self,
        root: usize,
        bytes: impl Fn(usize, usize) -> Range<usize>,
        merge: Merge,
    ) {
        let (parent, subtree) = self.place_in_tree(root);
        for down in powers_below(subtree) {
            self.receive(self.ahead(down), bytes(down, down.min(subtree - down)), merge);
        }
        parent.into_iter().for_each(|up| self.send(self.behind(up), bytes(0, subtree)));
    }

    /// The members beyond a power of two each have a partner within it act for them.
    fn double_recursively(&mut self) {
        let (core, position, all) = (1 << self.size.ilog2(), self.position, 0..self.len);
        if let Some(partner) = position.checked_sub(core) {
            self.send(partner, all.clone());
            return self.receive(partner, all, Merge::Replace);
        }
        let extra = Some(position + core).filter(|&extra| extra < self.size);
        extra.into_iter().for_each(|extra| self.receive(extra, all.clone(), Merge::OursFirst));
        for partner in powers_below(core).map(|bit| position ^ bit) {
            self.send(partner, all.clone());
            self.receive(
                partner,
                all.clone(),
                if position < partner { Merge::OursFirst } else { Merge::TheirsFirst },
            );
        }
        extra.into_iter().for_each(|extra| self.send(extra, all.clone()));
    }

    /// Bruck's allgather. The buffer has the members' blocks from our own on.
    fn gather_by_doubling(&mut self, block: usize) {
        for held in powers_below(self.size) {
            let len = held.min(self.size - held) * block;
            self.send(self.behind(held), 0..len);
            self.receive(self.ahead(held), held * block..held * block + len, Merge::Replace);
        }
    }

    fn scan_by_doubling(&mut self) {
        powers_below(self.size).for_each(|distance| {
            self.pass_on(distance, 0..self.len);
            self.take_prefix(distance, 0..self.len);
        });
    }

    fn scan_along_chain(&mut self, segment: usize) {
        for start in (0..self.len).step_by(segment) {
            let bytes = start..self.len.min(start + segment);
            self.take_prefix(1, bytes.clone());
            self.pass_on(1, bytes);
        }
    }

    fn pass_on(&mut self, distance: usize, bytes: Range<usize>) {
        if self.position + distance < self.size {
            self.send(self.position + distance, bytes);
        }
    }

    fn take_prefix(&mut self, distance: usize, bytes: Range<usize>) {
        if let Some(from) = self.position.checked_sub(distance) {
            self.receive(from, bytes, Merge::TheirsFirst);
        }
    }

    /// Passes blocks round the ring. Each member starts with the block that is `first` after its
    /// own, and then sends what it has just received. One that is `sated` has them all already.
    fn circulate(
        &mut self,
        first: usize,
        block: impl Fn(usize) -> Range<usize>,
        merge: Merge,
        sated: Option<usize>,
    ) {
        let (next, previous, size) = (self.ahead(1), self.behind(1), self.size);
        let earlier = |index: usize| (index + size - 1) % size;
        for index in
            iter::successors(Some(self.ahead(first)), |&index| Some(earlier(index))).take(size - 1)
        {
            if sated != Some(next) {
                self.send(next, block(index));
            }
            if sated != Some(self.position) {
                self.receive(previous, block(earlier(index)), merge);
            }
        }
    }

    fn scatter(&mut self, root: usize, block: impl Fn(usize) -> Range<usize>) {
        if self.position != root {
            return self.receive(root, block(self.position), Merge::Replace);
        }
        (1..self.size)
            .for_each(|distance| self.send(self.ahead(distance), block(self.ahead(distance))));
    }

    /// Each member sends `ours` straight to the root, where it is that member's block.
    fn collect(&mut self, root: usize, block: impl Fn(usize) -> Range<usize>, ours: Range<usize>) {
        if self.position != root {
            return self.send(root, ours);
        }
        (1..self.size).for_each(|distance| {
            self.receive(self.ahead(distance), block(self.ahead(distance)), Merge::Replace)
        });
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, VecDeque};

    use super::*;

    /// Each element is the list of the members and elements that went into it, in order.
    type Cell = Vec<(usize, usize)>;

    /// Runs every member's plan for elements of `unit` bytes. Gives each one's result and the most
    /// bytes that any sent.
    fn simulate(
        pattern: Pattern,
        size: usize,
        count: usize,
        unit: usize,
    ) -> (Vec<Vec<Cell>>, usize) {
        let cells = |bytes: &Range<usize>| bytes.start / unit..bytes.end / unit;
        let start = |position| {
            let mut plan = Plan::default();
            plan.make(pattern, (position, size), count * unit, unit);
            let mut work = vec![Cell::new(); plan.len / unit];
            (0..count).for_each(|index| work[plan.input_at / unit + index].push((position, index)));
            (VecDeque::from(std::mem::take(&mut plan.steps)), work, plan.result_at / unit, 0)
        };
        let mut members = Vec::from_iter((0..size).map(start));
        let mut wires = BTreeMap::<_, VecDeque<Vec<Cell>>>::new();
        for _ in 0..members.iter().map(|(steps, ..)| steps.len()).sum() {
            for (position, (steps, work, _, sent)) in members.iter_mut().enumerate() {
                match steps.front() {
                    Some(Step::Send { to, bytes }) => {
                        wires
                            .entry((position, *to))
                            .or_default()
                            .push_back(work[cells(bytes)].to_vec());
                        *sent += bytes.len();
                    }
                    Some(Step::Receive { from, bytes, merge }) => {
                        let Some(theirs) = wires.entry((*from, position)).or_default().pop_front()
                        else {
                            continue;
                        };
                        assert_eq!(theirs.len(), cells(bytes).len());
                        for (ours, theirs) in work[cells(bytes)].iter_mut().zip(theirs) {
                            *ours = match merge {
                                Merge::Replace => theirs,
                                Merge::OursFirst => [&ours[..], &theirs].concat(),
                                Merge::TheirsFirst => [&theirs[..], ours].concat(),
                            };
                        }
                    }
                    None => continue,
                }
                steps.pop_front();
            }
        }
        assert!(
            members.iter().all(|(steps, ..)| steps.is_empty())
                && wires.values().all(VecDeque::is_empty)
        );
        let most_sent = members.iter().map(|&(.., sent)| sent).max().unwrap();
        let result =
            |(_, mut work, at, _): (_, Vec<Cell>, usize, _)| (work.rotate_left(at), work).1;
        (members.into_iter().map(result).collect(), most_sent)
    }

    fn sorted(cells: &[Cell]) -> Vec<Cell> {
        cells.iter().cloned().map(|mut cell| (cell.sort_unstable(), cell).1).collect()
    }

    #[test]
    fn every_algorithm_gives_each_member_its_result_at_every_size() {
        for (size, (count, unit)) in (1..=13)
            .flat_map(|size| [(0, 1), (3, 1), (5, LONG), (29, LONG / 4)].map(|it| (size, it)))
        {
            let run = |pattern| simulate(pattern, size, count, unit).0;
            let of = |members: Range<usize>| {
                Vec::from_iter(
                    (0..count)
                        .map(|index| Vec::from_iter(members.clone().map(|each| (each, index)))),
                )
            };
            let gathered = Vec::from_iter((0..size).flat_map(|each| of(each..each + 1)));
            let reduced = run(Pattern::Allreduce);
            assert!(
                reduced.iter().all(|each| *each == reduced[0]),
                "the order of combining differs"
            );
            assert_eq!(sorted(&reduced[0]), of(0..size));
            assert_eq!(run(Pattern::Scan), Vec::from_iter((1..=size).map(|end| of(0..end))));
            assert_eq!(run(Pattern::Allgather), vec![gathered.clone(); size]);
            for root in 0..size {
                assert_eq!(run(Pattern::Broadcast { root }), vec![of(root..root + 1); size]);
                assert_eq!(sorted(&run(Pattern::Reduce { root })[root]), of(0..size));
                assert_eq!(run(Pattern::Gather { root })[root], gathered);
            }
        }
    }

    #[test]
    fn short_data_takes_few_steps_and_long_data_little_more_than_its_length() {
        let patterns = [
            Pattern::Broadcast { root: 3 },
            Pattern::Reduce { root: 3 },
            Pattern::Allreduce,
            Pattern::Scan,
        ];
        for pattern in patterns {
            assert!(simulate(pattern, 12, 24, LONG).1 <= 2 * 24 * LONG, "{pattern:?}");
        }
        let (mut plan, size) = (Plan::default(), 1000);
        for pattern in patterns.into_iter().chain([
            Pattern::Barrier,
            Pattern::Gather { root: 3 },
            Pattern::Allgather,
        ]) {
            for position in 0..size {
                plan.make(pattern, (position, size), 8, 8);
                assert!(plan.steps.len() <= 20, "{pattern:?}");
            }
        }
    }
}
