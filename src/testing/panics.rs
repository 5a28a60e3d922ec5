//! Makes a layer of the library panic, to show that a defect gives an error and nothing worse.

use std::cell::Cell;

/// Each has one [`panic_point`], at a moment when a post has already had its effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Abi,
    Job,
    Endpoint,
    Rma,
    Transport,
    Wireup,
}

thread_local! {
    static ARMED: Cell<Option<Layer>> = const { Cell::new(None) };
}

/// Makes this thread panic, once, at its next point in `layer`.
pub fn arm(layer: Layer) {
    ARMED.set(Some(layer));
}

/// Whether this thread has yet to reach the point that it has armed.
pub fn is_armed() -> bool {
    ARMED.get().is_some()
}

/// Panics if this thread has asked for that.
pub fn panic_point(layer: Layer) {
    if ARMED.get() == Some(layer) {
        ARMED.set(None);
        panic!("a panic injected in {layer:?}");
    }
}
