//! The types and constants of Photon 1.1, under their C names.
//!
//! The headers in `include/` are generated from these files, doc comments included: run
//! `make headers` after a change.

#![allow(non_camel_case_types)]

/// Turns the C enum it is applied to into an integer type and a constant for each value.
///
/// C may pass any integer as an enum, which a Rust enum could not hold. cbindgen reads the source
/// unexpanded, so the header still gets an enum.
macro_rules! open_enum {
    (
        $(#[doc = $doc:literal])*
        #[repr(C)]
        pub enum $name:ident {
            $($(#[doc = $value_doc:literal])* $value:ident = $number:literal,)*
        }
    ) => {
        $(#[doc = $doc])*
        pub type $name = std::ffi::c_int;
        $(
            #[doc = concat!("A [`", stringify!($name), "`].")]
            $(#[doc = $value_doc])*
            pub const $value: $name = $number;
        )*
    };
}

mod atomics;
mod buffer;
mod cid;
mod codes;
mod collectives;
mod comparison;
mod config;
mod counters;
mod endpoint;
mod io;
mod layout;
mod pieces;
mod pool;
mod status;

pub use atomics::*;
pub use buffer::*;
pub use cid::*;
pub use codes::*;
pub use collectives::*;
pub use comparison::*;
pub use config::*;
pub use counters::*;
pub use endpoint::*;
pub use io::*;
pub use pieces::*;
pub use pool::*;
pub use status::*;
