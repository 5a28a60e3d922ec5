//! Balanced trees of ranges, for finding those that contain another.
//!
//! They are AVL trees whose nodes are numbered places in one array, so they allocate nothing. Each
//! node sums up its subtree, which lets a search skip the subtrees that cannot improve its result.

use std::cmp::Reverse;
use std::ops::{Index, IndexMut};

use super::Extent;

/// The index that stands for no node, and so for an empty tree.
pub const NONE: u32 = u32::MAX;

/// One range in a tree.
#[derive(Clone, Copy)]
pub struct Node {
    pub extent: Extent,
    /// Greater in a newer node, and never the same in two.
    pub serial: u64,
    /// Whether a search for the [smallest](Preference::Smallest) may give it.
    pub is_held: bool,
    height: u8,
    children: [u32; 2],
    subtree: Summary,
}

/// The largest end, the largest serial and the smallest size among the nodes of a subtree.
#[derive(Clone, Copy)]
struct Summary {
    last_end: u64,
    last_serial: u64,
    /// Only nodes that are held count here.
    least_size: u64,
}

/// Which of several ranges a search gives.
#[derive(Clone, Copy)]
pub enum Preference {
    /// The one that starts last, and then ends first. So no other lies within it.
    Innermost,
    Smallest,
    Newest,
}

impl Preference {
    /// The least is best, and `u64::MAX` is never chosen. Among equals the innermost wins.
    fn cost(self, nodes: Summary) -> u64 {
        match self {
            Self::Innermost => 0,
            Self::Smallest => nodes.least_size,
            Self::Newest => !nodes.last_serial,
        }
    }
}

impl Node {
    /// A node that is not in any tree yet.
    pub fn new(extent: Extent, serial: u64) -> Self {
        let subtree = Summary { last_end: 0, last_serial: 0, least_size: 0 };
        Self { extent, serial, is_held: true, height: 0, children: [NONE; 2], subtree }
    }

    fn alone(&self) -> Summary {
        let least_size = if self.is_held { self.extent.size().min(u64::MAX - 1) } else { u64::MAX };
        Summary { last_end: self.extent.end, last_serial: self.serial, least_size }
    }

    fn order(&self) -> impl Ord + use<> {
        (self.extent.class(), self.extent.start, Reverse(self.extent.end), self.serial)
    }
}

/// Looks for the best node of one size class around a range.
pub struct Search<'a> {
    pub around: Extent,
    pub class: u32,
    pub preference: Preference,
    /// A filter on the nodes. It must reject few, since the search cannot skip them.
    pub allows: &'a dyn Fn(u32) -> bool,
    /// The cost of the best so far, and its number.
    pub best: (u64, u32),
}

/// An array of nodes. Each change takes the root of a tree, and gives its new root.
pub trait Forest: Index<u32, Output = Node> + IndexMut<u32> {
    fn attach(&mut self, root: u32, node: u32) -> u32 {
        if root == NONE {
            self[node].children = [NONE; 2];
            return update_summary(self, node);
        }
        let side = usize::from(self[node].order() > self[root].order());
        self[root].children[side] = self.attach(self[root].children[side], node);
        balance(self, root)
    }

    /// The tree must have the node.
    fn detach(&mut self, root: u32, node: u32) -> u32 {
        if root != node {
            let side = usize::from(self[node].order() > self[root].order());
            self[root].children[side] = self.detach(self[root].children[side], node);
            return balance(self, root);
        }
        let [left, right] = self[node].children;
        if right == NONE {
            return left;
        }
        let mut next = right;
        while self[next].children[0] != NONE {
            next = self[next].children[0];
        }
        self[next].children = [left, self.detach(right, next)];
        balance(self, next)
    }

    /// Improves the result of `search` with the nodes of one tree.
    fn search(&self, root: u32, search: &mut Search<'_>) {
        if least_cost(self, root, search) >= search.best.0 {
            return;
        }
        let (node, [left, right]) = (&self[root], self[root].children);
        let (class, start) = (node.extent.class(), node.extent.start);
        if (class, start) > (search.class, search.around.start) {
            return self.search(left, search);
        }
        if class < search.class {
            return self.search(right, search);
        }
        // Visit the more promising side first: a good result lets more of the other be skipped.
        let is_left_first = least_cost(self, left, search) < least_cost(self, right, search);
        if !is_left_first {
            self.search(right, search);
        }
        let cost = search.preference.cost(node.alone());
        if cost < search.best.0 && node.extent.contains(search.around) && (search.allows)(root) {
            search.best = (cost, root);
        }
        self.search(left, search);
        if is_left_first {
            self.search(right, search);
        }
    }
}

/// No node of the subtree that ends late enough has a lower cost than this.
fn least_cost(nodes: &(impl Forest + ?Sized), root: u32, search: &Search<'_>) -> u64 {
    if root == NONE || nodes[root].subtree.last_end < search.around.end {
        return u64::MAX;
    }
    search.preference.cost(nodes[root].subtree)
}

fn height(nodes: &(impl Forest + ?Sized), root: u32) -> u8 {
    if root == NONE { 0 } else { nodes[root].height }
}

/// Recomputes a node's height and summary from its children, and returns the node.
fn update_summary(nodes: &mut (impl Forest + ?Sized), root: u32) -> u32 {
    let (mut all, mut height) = (nodes[root].alone(), 0);
    for child in nodes[root].children.into_iter().filter(|&child| child != NONE) {
        let child = &nodes[child];
        all.last_end = all.last_end.max(child.subtree.last_end);
        all.last_serial = all.last_serial.max(child.subtree.last_serial);
        all.least_size = all.least_size.min(child.subtree.least_size);
        height = height.max(child.height);
    }
    let node = &mut nodes[root];
    (node.subtree, node.height) = (all, height + 1);
    root
}

/// Makes the child on one `side` the root.
fn rotate(nodes: &mut (impl Forest + ?Sized), root: u32, side: usize) -> u32 {
    let child = nodes[root].children[side];
    nodes[root].children[side] = nodes[child].children[1 - side];
    nodes[child].children[1 - side] = update_summary(nodes, root);
    update_summary(nodes, child)
}

/// It is kept apart so that the frames of the recursive calls stay small.
#[inline(never)]
fn balance(nodes: &mut (impl Forest + ?Sized), root: u32) -> u32 {
    let [left, right] = nodes[root].children.map(|child| height(nodes, child));
    if left.abs_diff(right) < 2 {
        return update_summary(nodes, root);
    }
    let side = usize::from(right > left);
    let child = nodes[root].children[side];
    let heights = nodes[child].children.map(|grandchild| height(nodes, grandchild));
    if heights[1 - side] > heights[side] {
        nodes[root].children[side] = rotate(nodes, child, 1 - side);
    }
    rotate(nodes, root, side)
}
