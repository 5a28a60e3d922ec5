//! See [`crate::fuzzing`].

use zerocopy::IntoBytes;

use super::Framer;
use super::frame::{Header, Kind};
use crate::fuzzing::{Input, Victim};
use crate::sys::stream::Stream;
use crate::transport::bench::Reports;
use crate::transport::{Local, Operation, Record};

pub fn frames(mut input: Input<'_>) {
    use Kind::*;
    let (victim, [ours, theirs]) = (Victim::new(), Stream::pair());
    let mut framer = Framer::for_a_stranger(&ours, victim.registry);
    let (remote, mut sink) = (victim.place(&mut input), Reports::default());
    // For answers to refer to.
    let put = Operation::Packed { data: [1][..].into(), to: remote, record: None };
    let _ = framer.submit(&put, &ours);
    let _ = framer.submit(
        &Operation::Transfer { local: Local::Get(victim.part(8)), remote, record: None },
        &ours,
    );
    while !input.is_spent() {
        let (data, body) = (input.piece(), input.piece());
        let len = [data.len(), data.len(), 8, input.number() as usize];
        let record = Record { kind: input.byte(), word: input.number(), body: body.into() };
        let header = Header::new(input.choose(&[Put, AwaitedPut, Get, Data, Verdict, Lost, Hurry]))
            .about(input.choose(&len), victim.place(&mut input))
            .with_record(Some(record));
        let (header, trailer) = match input.byte() % 4 {
            code @ 0..2 => (header.with_trailer(), vec![code]),
            _ => (header, Vec::new()),
        };
        let bytes = input.spoil([header.as_bytes(), body, data, &trailer].concat());
        for part in bytes.chunks(usize::from(input.byte()) + 16) {
            let _ = theirs.send(part);
            if input.byte() % 2 == 1 {
                framer.incoming.copy_ahead(&ours, &victim.registry);
            }
            if framer.poll(&ours, &mut sink).is_err() {
                return victim.check_guards();
            }
        }
    }
    assert!(sink.finished.len() <= 2);
    victim.check_guards();
}
