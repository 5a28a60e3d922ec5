//! Passes a token round a ring of ranks by puts, and counts the ranks with an atomic.
//!
//! ```sh
//! make all build/programs/ring
//! build/bin/photon-run -n 4 build/programs/ring
//! ```

#![forbid(unsafe_code)]

use photon::{Event, Ids, Job, Region};

const LAPS: u64 = 100;

// Where each word lies in a rank's region.
const INBOX: usize = 0;
const OUTBOX: usize = 8;
const COUNTER: usize = 16;

fn read_word(region: &Region, offset: usize) -> photon::Result<u64> {
    let mut word = [0; 8];
    region.read(offset, &mut word)?;
    Ok(u64::from_ne_bytes(word))
}

fn main() -> photon::Result<()> {
    let job = Job::init()?;
    let (rank, size) = (job.rank(), job.size());
    let region = job.allocate(24)?;
    let regions = job.exchange(&region)?;
    let (next, previous) = (&regions[((rank + 1) % size) as usize], (rank + size - 1) % size);

    // Each rank adds 1 to the token. The outbox is free again once the token has come back.
    let pass = |token: u64, lap| {
        region.write(OUTBOX, &(token + 1).to_ne_bytes())?;
        job.put(&region, OUTBOX..OUTBOX + 8, next, INBOX as u64, Ids::remote(lap))
    };
    let receive = |lap| {
        assert_eq!(job.wait()?, Event::Remote { peer: previous, id: lap });
        read_word(&region, INBOX)
    };
    let mut token = 0;
    for lap in 0..LAPS {
        if rank == 0 {
            pass(token, lap)?;
            token = receive(lap)?;
        } else {
            pass(receive(lap)?, lap)?;
        }
    }

    job.fetch_add(&regions[0], COUNTER as u64, 1)?;
    job.barrier()?;
    if rank == 0 {
        assert_eq!(token, LAPS * u64::from(size));
        assert_eq!(read_word(&region, COUNTER)?, u64::from(size));
        println!("The token made {token} hops round a ring of {size}.");
    }
    job.finalize()
}
