//! Letting an MPI start after us under Slurm, which answers only a process's first `init`.
//!
//! MPI finds a socket of ours at `PMI_FD`. A thread answers its `init`, and passes all else on.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{DupFlags, Errno, dup3, fcntl_dupfd_cloexec, read, retry_on_intr};
use rustix::net::{SendFlags, send};

use crate::sys::fd::Fd;
use crate::sys::thread;

/// Longer than any line of the protocol.
const BUFFER: usize = 4096;

/// Puts the relay in the place of the descriptor `number`, which must be open and lead to the same
/// launcher as `launcher`.
pub fn install(number: RawFd, launcher: &Fd) -> io::Result<()> {
    let launcher = Fd::open(|| fcntl_dupfd_cloexec(launcher, 0))?;
    let (ours, theirs) = UnixStream::pair()?;
    let mpi = Fd::open(|| Ok(ours.into()))?;
    // The relay ends when either side hangs up, and the other side then sees that.
    thread::spawn(c"photon-pmi", move || _ = serve(&mpi, &launcher))?;
    // SAFETY: the descriptor is open, and stays so.
    let mut inherited = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
    Ok(dup3(theirs, &mut inherited, DupFlags::CLOEXEC)?)
}

fn serve(mpi: &Fd, launcher: &Fd) -> Result<(), Errno> {
    let mut buffer = [0; BUFFER];
    // Until MPI speaks, whatever the launcher sends is an answer to us.
    let greeting = String::from_utf8_lossy(receive(mpi, &mut buffer)?);
    // The launcher has settled on our version, and an MPI that wants another must fail.
    let code = if greeting.split_whitespace().any(|word| word == "pmi_version=1") { 0 } else { -1 };
    let answer = format!("cmd=response_to_init rc={code} pmi_version=1 pmi_subversion=1\n");
    send_all(mpi, answer.as_bytes())?;
    loop {
        let mut sockets = [mpi, launcher].map(|socket| PollFd::new(socket, PollFlags::IN));
        retry_on_intr(|| poll(&mut sockets, None))?;
        let is_from_mpi = !sockets[0].revents().is_empty();
        let (from, to) = if is_from_mpi { (mpi, launcher) } else { (launcher, mpi) };
        send_all(to, receive(from, &mut buffer)?)?;
    }
}

fn receive(socket: impl AsFd, buffer: &mut [u8]) -> Result<&[u8], Errno> {
    match retry_on_intr(|| read(&socket, &mut *buffer))? {
        0 => Err(Errno::PIPE),
        len => Ok(&buffer[..len]),
    }
}

fn send_all(socket: impl AsFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| send(&socket, bytes, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::os::fd::AsRawFd;
    use std::time::Duration;

    use super::*;

    /// MPI's end of the relay, and the launcher's.
    fn relayed() -> [UnixStream; 2] {
        let (inherited, launcher) = UnixStream::pair().unwrap();
        let ours = Fd::open(|| fcntl_dupfd_cloexec(&inherited, 0)).unwrap();
        install(inherited.as_raw_fd(), &ours).unwrap();
        [inherited, launcher]
    }

    fn pass(mut from: &UnixStream, line: &str, to: &UnixStream) -> String {
        let mut heard = String::new();
        from.write_all(line.as_bytes()).unwrap();
        to.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        BufReader::new(to).read_line(&mut heard).unwrap();
        heard
    }

    #[test]
    fn the_launcher_hears_everything_but_the_second_init() {
        let [mpi, launcher] = &relayed();
        assert!(pass(mpi, "cmd=init pmi_version=1 pmi_subversion=1\n", mpi).contains(" rc=0 "));
        assert_eq!(pass(mpi, "cmd=get_maxes\n", launcher), "cmd=get_maxes\n");
        assert_eq!(pass(launcher, "cmd=maxes\n", mpi), "cmd=maxes\n");
    }

    #[test]
    fn an_mpi_that_wants_another_version_is_refused() {
        let [mpi, _launcher] = &relayed();
        assert!(pass(mpi, "cmd=init pmi_version=2 pmi_subversion=0\n", mpi).contains(" rc=-1 "));
    }
}
