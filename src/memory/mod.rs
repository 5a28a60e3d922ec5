//! Registered memory: which ranges peers may touch, and the keys that name them.

mod grant;
mod index;
mod pin;
mod registry;

pub use grant::{Grant, Key, Remote};
pub use index::Extent;
pub use pin::{Pin, Pinner, Rights};
pub use registry::{Access, Exposure, KeyRecord, Registry};
