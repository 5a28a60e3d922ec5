//! See [`crate::fuzzing`].

use zerocopy::IntoBytes;

use super::frame::{Frame, Header};
use super::incoming::Incoming;
use crate::error::Fault;
use crate::fuzzing::{Input, Victim};
use crate::transport::bench::Reports;

pub fn frames(mut input: Input<'_>) {
    let (victim, mut incoming, mut sink) = (Victim::new(), Incoming::default(), Reports::default());
    let mut take = |input: &mut Input<'_>, number: u16| -> Result<(), Fault> {
        let (payload, place) = (input.piece(), victim.place(input));
        let header = Header {
            number: (number ^ u16::from(input.byte() / 200)).into(),
            data_len: (payload.len() as u16).saturating_sub(input.byte().into()).into(),
            flags: input.byte(),
            word: input.number().into(),
            address: place.address.into(),
            key: [place.key.id.into(), place.key.token.into()],
            ..Header::default()
        };
        let bytes = input.spoil([header.as_bytes(), payload].concat());
        if input.byte() % 2 == 1 {
            incoming.copy_ahead([bytes[..].into()].into_iter(), victim.registry);
        }
        let frame = Frame::parse(bytes[..].into())?;
        if incoming.is_next(&frame, bytes[..].into())? {
            incoming.take(&frame, victim.registry, &mut sink)?;
        }
        while let Some(kept) = incoming.next_kept() {
            incoming.take(&Frame::parse(kept[..].into())?, victim.registry, &mut sink)?;
        }
        Ok(())
    };
    (0..u16::MAX).find(|&number| input.is_spent() || take(&mut input, number).is_err());
    victim.check_guards();
}
