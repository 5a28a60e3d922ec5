//! What can be wrong with the description of a scattered or strided transfer.

/// Why pieces or strides are not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadPieces {
    /// The list is too long.
    #[error("there are more than 1048576 pieces")]
    TooMany,
    /// The product of the counts is too large.
    #[error("the counts of the strides give more than 67108864 blocks")]
    TooManyBlocks,
    /// There are too many strides.
    #[error("there are more than 32 dimensions")]
    Dimensions,
    /// The sum of the sizes is too large.
    #[error("the pieces have more than 1 TiB in all")]
    TooLong,
    /// An offset overflows.
    #[error("a piece lies outside the address space")]
    Overflow,
    /// The local key does not cover them.
    #[error("a local piece is outside the registration of its key, or that has been released")]
    OutsideKey,
    /// A negative stride leaves the buffer.
    #[error("a piece lies before the start of the {} buffer", end(*is_local))]
    BeforeStart {
        /// Which buffer.
        is_local: bool,
    },
    /// A buffer is too short.
    #[error("a piece ends at byte {reached} of the {} buffer, which has {len}", end(*is_local))]
    PastEnd {
        /// Which buffer.
        is_local: bool,
        /// Where the highest piece ends.
        reached: u64,
        /// The length of the buffer.
        len: u64,
    },
}

fn end(is_local: bool) -> &'static str {
    if is_local { "local" } else { "remote" }
}
