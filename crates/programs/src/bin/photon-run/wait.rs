//! Sleeping on descriptors. Every caller loops, so a wait that fails just counts as an early one.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Waits for input, or its end, on any of `files`, and says of each whether it has some.
pub fn for_input<'a>(
    files: impl Iterator<Item = BorrowedFd<'a>>,
    deadline: Option<Instant>,
) -> Vec<bool> {
    let watch = |file| PollFd::from_borrowed_fd(file, PollFlags::IN);
    let mut files: Vec<_> = files.map(watch).collect();
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let left = left.and_then(|left| Timespec::try_from(left).ok());
    let _ = poll(&mut files, left.as_ref());
    files.iter().map(|file| !file.revents().is_empty()).collect()
}

/// Waits until `file` can be written to.
pub fn for_room(file: BorrowedFd<'_>) {
    let _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None);
}
