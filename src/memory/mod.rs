//! Registered memory: which ranges peers may touch, and the keys that name them.

pub mod accessible;
mod grant;
mod index;
mod pin;
mod pool;
mod rail_pins;
mod recent_pins;
mod region;
mod registry;
mod tree;

pub use grant::{Grant, Key, Remote};
pub use index::Extent;
pub use pin::{MemoryWindow, Permission, Pin, Pinner, Rights, warn_of_copying};
pub use pool::{CLASSES as POOL_CLASSES, Pool};
pub use recent_pins::RecentPins;
pub use region::{Region, Right};
pub use registry::{Exposure, KeyRecord, Registry};
