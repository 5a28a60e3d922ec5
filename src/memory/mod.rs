//! Registered memory: which ranges peers may touch, and the keys that name them.

pub mod accessible;
mod grant;
mod index;
mod lender;
mod pin;
mod pool;
mod registry;
mod tree;

pub use grant::{Grant, Key, Remote};
pub use index::Extent;
pub use lender::Lender;
pub use pin::{Loan, Permission, Pin, Pinner, Rights};
pub use pool::{CLASSES as POOL_CLASSES, Pool};
pub use registry::{Access, Exposure, KeyRecord, Registry};
